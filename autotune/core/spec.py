"""What defines a study."""

from dataclasses import dataclass, field
from typing import Literal

from autotune.core.objective import Objective
from autotune.core.recheck import Recheck
from autotune.core.traffic import TRAFFIC, Traffic
from autotune.core.warm_start import WarmStart
from autotune.engine.adapters import adapters_of
from autotune.engine.command import ServeCommand
from autotune.engine.devices import on_any_devices, visible_devices
from autotune.engine.space import Space
from autotune.manifest.service import Manifest
from autotune.replay.load import LoadKind
from autotune.workload import ReadOptions

DEFAULT_START_S = 2 * 3600

Ending = Literal["open", "finished", "budget", "trials", "interrupted", "error"]
"""`budget` and `trials` name the limit that left work undone. A run that is `open` and has no runner was killed."""


@dataclass(frozen=True)
class Retried:
    """How many of each there were at the last --retry. Their failures no longer count."""

    trials: int = 0
    checks: int = 0
    launches: int = 0


@dataclass(frozen=True)
class WorkloadFacts:
    path: str
    digest: str
    format: str
    requests: int
    span_s: float | None
    synthetic: bool
    longest_answer: int
    """0 if the workload has no output lengths."""
    sessions: int | None = None
    """None if every request stands alone."""
    reading: ReadOptions | None = None
    """None in format 1. Its texts are the prompt's, so they are empty here, and lie beside the logs."""
    models: dict[str, int] = field(default_factory=dict)
    """The requests that name each model or adapter."""
    largest_bound: int = 0
    """The largest `max_tokens` that a request has of its own."""
    all_bounded: bool = False
    """Whether every request is known to have one."""


@dataclass(frozen=True)
class Tally:
    rows: int = 0
    succeeded: int = 0
    failed: int = 0
    cut: int = 0
    """Of those that succeeded, the answers that ended at their bound."""


@dataclass(frozen=True)
class BatchJob:
    """Of `autotune run`, whose trials are stretches of the user's real job."""

    out: str
    url: str | None = None
    """Set if somebody else runs the server, whose command is then unknown."""
    limit: int | None = None
    tally: Tally = Tally()
    """As of the start or the end of its latest run."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Known before the first launch."""

    # Trials are comparable only while these stay the same: see `differences`.
    given: ServeCommand
    """The user's command, with only the variables that were written in it."""
    model_size: tuple[int, ...] = ()
    """For a local folder, whose contents can change under the same name: its bytes first, and its width last."""
    workload: WorkloadFacts
    engine_version: str
    hardware: str
    load_kind: LoadKind
    loads: tuple[int | float, ...] = ()
    own_load: int | None = None
    """The requests that the user keeps in flight today. The baseline is held to that, and the loads are searched."""
    space: Space = field(default_factory=dict)
    presets: tuple[str, ...] = ()
    checkpoints: tuple[str, ...] = ()
    drafters: tuple[str, ...] = ()
    allow_lossy: bool = False
    quality_check: str | None = None
    """A digest of the user's check, whose words may hold a secret."""
    requests: int | None = None
    output_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)
    """Of the hidden values that may be settings, by their variables."""

    # Settled when the study is created.
    baseline: ServeCommand
    """The nearest safe command, with every variable that it runs with."""
    changes: tuple[str, ...] = ()
    """Why the baseline is not the given command."""
    warm_start: WarmStart = WarmStart()  # noqa: RUF009 (it is frozen)
    recheck: Recheck | None = None
    """Set if this is no search, but a check of another study's recommendation."""
    job: BatchJob | None = None
    folder: str = ""
    unified: bool = False
    live_set_aside: bool = False
    """Whether real launches contradicted the live trials, which then no longer count."""
    estimator: str = "chunks"
    """How its trials' throughput was worked out. The store brings another up to date before anything is measured."""

    # A later run may change these.
    manifest: Manifest | None = None
    """The file that the command came from, which an export can patch."""
    objective: Objective
    floor: int
    stall_timeout: float
    start_timeout: float = DEFAULT_START_S
    rounds: int
    interim_analyses: bool = False
    trials: int | None = None
    budget_s: float | None = None
    retried: Retried = Retried()
    run: int = 0
    """How often the study has been resumed."""
    ending: Ending | None = None
    """Of the latest run. Formats 1 and 2 did not store it."""

    @property
    def traffic(self) -> Traffic:
        return TRAFFIC[self.load_kind](has_sessions=self.workload.sessions is not None)

    @property
    def url(self) -> str | None:
        return self.job.url if self.job else None

    @property
    def chooses_parameters(self) -> bool:
        """Whether the flags are left to autotune."""
        return not self.space and not self.presets

    def differences(self, other: "Spec") -> list[str]:
        mine, theirs = self._identity(), other._identity()
        changed = [name for name, each in self.fingerprints.items() if other.fingerprints.get(name, each) != each]
        return [what for what in mine if mine[what] != theirs[what]] + [f"the value of {name}" for name in changed]

    def _identity(self) -> dict[str, object]:
        given, resolved = on_any_devices(self.given), self.baseline.container
        models = self.workload.models
        flags = sorted((flag.name, flag.values) for flag in given.flags)
        return {
            "the workload": self.workload.digest,
            "the requests for each adapter": {name: models[name] for name in adapters_of(given) if name in models},
            "the model": (self.given.model, self.model_size[:1], self.model_size[-1:]),
            "the command": (flags, given.env, given.container, visible_devices(self.given)),
            "the engine version": self.engine_version,
            "the image": resolved and resolved.image_id,
            "the hardware": self.hardware,
            "the load levels": (self.load_kind, self.loads, self.own_load),
            "the tuned flags": (self.space, self.presets, self.allow_lossy),
            "the other checkpoints or drafters": (self.checkpoints, self.drafters),
            "the purpose": (self.recheck is None, self.job is None),
            "the job": self.job and (self.job.out, self.job.limit),
            "the check of quality": self.quality_check,
            "the sample": (self.requests, self.seed),
            "the output lengths": (self.output_tokens, self.max_tokens, self.temperature),
        }
