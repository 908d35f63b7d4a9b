"""The Python API. It does what the `run`, `study`, `show`, `export` and `report` commands do."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from autotune.core import study as core
from autotune.core.measurement import Measurement
from autotune.core.objective import GoalName
from autotune.narration.job import JobNarrator
from autotune.narration.narrator import Narrator
from autotune.report import export, output
from autotune.report.summary import summary
from autotune.report.table import trials_csv
from autotune.report.text.lines import result_line
from autotune.store.database import DEFAULT_DB
from autotune.store.location import open_database
from autotune.store.store import Store, find_study
from autotune.study.options import Options

_log = logging.getLogger("autotune")


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One measurement. `metrics` is the object that `autotune show --json` prints."""

    number: int
    state: Literal["complete", "unsafe", "failed", "invalid", "stopped", "interrupted"]
    reason: str | None
    settings: dict[str, bool | int | float | str]
    load: float
    baseline: bool
    feasible: bool
    metrics: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    command: list[str]
    env: dict[str, str]
    load: float
    keep_baseline: bool
    confirmed: bool
    trial: int
    summary: str
    caveats: list[str]
    answer: Literal["use", "keep", "no answer yet"] = "use"


Public = TypeVar("Public", Trial, Verdict)


class Study:
    """A study as it was when it was read. Get one from `run_study` or `open_study`."""

    def __init__(self, study: core.Study, store: Store) -> None:
        self._study, self._store = study, store
        self._summary = summary(study, store)

    @property
    def name(self) -> str:
        return self._study.name

    @property
    def trials(self) -> list[Trial]:
        return [_public(Trial, trial) for trial in self._summary["trials"]]

    @property
    def front(self) -> list[Trial]:
        """From the lowest latency to the highest throughput."""
        trials = self.trials
        return [trials[number] for number in self._summary["front"]]

    @property
    def verdict(self) -> Verdict | None:
        return _public(Verdict, self._summary["verdict"]) if self._summary["verdict"] else None

    def choose(
        self,
        *,
        goal: GoalName | None = None,
        latency: str | None = None,
        slo: str | Sequence[str] | None = None,
        target_rate: float | None = None,
        price: float | None = None,
    ) -> "Study":
        """The same trials under another goal or other limits. It needs no engine, and stores nothing."""
        objective = self._study.spec.objective.changed(goal, latency, slo).priced(target_rate, price)
        return Study(self._study.judged_by(objective), self._store)

    def export(
        self,
        format: Literal["shell", "yaml", "json", "compose", "systemd", "patch"] = "shell",
        *,
        trial: int | None = None,
    ) -> str:
        chosen = export.recommend(self._study, trial)
        if format == "patch":
            return export.patch.render(export.patch.patch_of(self._study, chosen))
        return export.render(chosen, format)

    def report(self, path: str | Path = "autotune-report.html") -> Path:
        """Writes the offline HTML report, or by the path's ending `.csv` or `.md`, and returns the path."""
        return output.write(self._study, self._store, path)

    def to_csv(self) -> str:
        """The trials, one to a row."""
        return trials_csv(self._study)

    def to_dict(self) -> dict[str, Any]:
        """What `autotune show --json` prints."""
        return summary(self._study, self._store)


def run_study(options: Options) -> Study:
    """Runs a study, or resumes it. Progress goes to the `autotune` logger."""
    from autotune.study.run import open_run

    with open_run(options, _Logging()) as run:
        return Study(run.go(), run.store)


@dataclass(frozen=True, kw_only=True)
class JobResult:
    rows: int
    succeeded: int
    failed: int
    cut: int
    """Of those that succeeded, the answers that ended at their bound."""
    study: Study
    """What the job measured."""


def run_job(
    options: Options,
    out: str | Path,
    *,
    table: str | Path | None = None,
    url: str | None = None,
    limit: int | None = None,
    max_concurrency: int | None = None,
) -> JobResult:
    """Answers every row of the workload into `out`, or resumes that. Progress goes to the `autotune` logger."""
    from autotune.batch.run import JobOptions, open_job

    job = JobOptions(
        out=Path(out), table=Path(table) if table else None, url=url, limit=limit, max_concurrency=max_concurrency
    )
    with open_job(options, job, _JobLogging()) as opened:
        study = opened.go()
    assert study.spec.job
    return JobResult(**asdict(study.spec.job.tally), study=Study(study, opened.run.store))


def open_study(db: str | Path = DEFAULT_DB, name: str | None = None) -> Study:
    """The study with this name, or the latest. It may still be running."""
    store = find_study(open_database(db), name)
    return Study(store.load(), store)


def _public(kind: type[Public], values: dict[str, Any]) -> Public:
    return kind(**{field.name: values[field.name] for field in fields(kind)})


class _Logging(Narrator):
    def plan(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        _log.info("%s", "\n".join([title, *(f"  {label}: {text}" for label, text in rows)]))

    def note(self, text: str) -> None:
        _log.info("%s", text)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)

    def result(self, study: core.Study, measurement: Measurement) -> None:
        _log.info("%s", result_line(study, measurement))


class _JobLogging(JobNarrator, _Logging):
    def status(self, text: str) -> None:
        _log.debug("%s", text)
