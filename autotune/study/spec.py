"""What defines a study. Both parts are stored, so a field that is added later needs a default."""

from dataclasses import dataclass, field

from autotune.engine.command import ServeCommand
from autotune.replay.answers import Answer
from autotune.replay.calls import Sampling, Slot
from autotune.replay.load import LoadKind
from autotune.study.pace import Pace
from autotune.study.rule import Rule
from autotune.study.space import Space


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


@dataclass(frozen=True, kw_only=True)
class Spec:
    """Known before the first launch."""

    # Trials are comparable only while these stay the same: see `differences`.
    given: ServeCommand
    """The user's command, with only the variables that were written in it."""
    model_size: tuple[int, ...] = ()
    """For a local folder, whose contents can change under the same name."""
    workload: WorkloadFacts
    engine_version: str
    hardware: str
    load_kind: LoadKind
    loads: tuple[int | float, ...] = ()
    space: Space = field(default_factory=dict)
    presets: tuple[str, ...] = ()
    allow_lossy: bool = False
    requests: int | None = None
    output_tokens: int | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int = 0

    # Settled when the study is created.
    baseline: ServeCommand
    """The nearest safe command, with every variable that it runs with."""
    changes: tuple[str, ...] = ()
    """Why the baseline is not the given command."""
    folder: str = ""
    unified: bool = False
    live_set_aside: bool = False
    """Whether real launches contradicted the live trials, which then no longer count."""

    # A later run may change these.
    rule: Rule
    floor: int
    stall_timeout: float
    rounds: int
    second_look: bool = False
    trials: int | None = None
    budget_s: float | None = None
    forgiven: tuple[int, int] = (0, 0)
    """How many trials and checks there were at the last --retry. Their failures no longer count."""

    def differences(self, other: "Spec") -> list[str]:
        mine, theirs = self._identity(), other._identity()
        return [what for what in mine if mine[what] != theirs[what]]

    def _identity(self) -> dict[str, object]:
        container, resolved = self.given.container, self.baseline.container
        flags = sorted((flag.name, flag.values) for flag in self.given.flags)
        return {
            "the workload": self.workload.digest,
            "the model": (self.given.model, self.model_size),
            "the command": (flags, self.given.env, container),
            "the engine version": self.engine_version,
            "the image": resolved and resolved.image_id,
            "the hardware": self.hardware,
            "the load levels": (self.load_kind, self.loads),
            "the tuned flags": (self.space, self.presets, self.allow_lossy),
            "the sample": (self.requests, self.seed),
            "the output lengths": (self.output_tokens, self.max_tokens, self.temperature),
        }


@dataclass(frozen=True)
class Reference:
    """The baseline's greedy answers, for the quality gate."""

    answers: tuple[Answer, ...]
    noise: float
    """Their distance from a second set."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Learnt from the first engine that starts, and then fixed, so that every trial does the same work."""

    slots: tuple[Slot, ...]
    held_out: tuple[Slot, ...]
    """For the confirmation. Empty if the workload has no requests to spare."""
    longest: tuple[Slot, ...]
    loads: tuple[int | float, ...]
    space: Space
    sampling: Sampling
    pace: Pace
    kv_tokens: int | None
    token_ratio: float = 1
    """Real prompt tokens for each one that is estimated without a tokenizer."""
    lengths: str
    """Where the output lengths came from."""
    warnings: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    """The flags of the presets that are not searched, each with the reason."""
    split_gpus: int = 0
    """If set, data parallelism takes whatever tensor parallelism leaves of this many GPUs."""
    reference: Reference | None = None
