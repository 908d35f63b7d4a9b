"""The Python API. It does what the `study`, `show`, `export` and `report` commands do."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeVar

from autotune.report import export, output
from autotune.report.summary import summary
from autotune.report.table import trials_csv
from autotune.store.database import DEFAULT_DB
from autotune.store.location import open_database
from autotune.store.records import Check
from autotune.store.records import Trial as StoredTrial
from autotune.store.store import find_study
from autotune.study.listener import Listener
from autotune.study.options import Goal, Options
from autotune.study.record import Record
from autotune.study.words import result_line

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


Public = TypeVar("Public", Trial, Verdict)


class Study:
    """A study as it was when it was read. Get one from `run_study` or `open_study`."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._summary = summary(record)

    @property
    def name(self) -> str:
        return self._record.store.name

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
        self, *, goal: Goal | None = None, latency: str | None = None, slo: str | Sequence[str] | None = None
    ) -> "Study":
        """The same trials under another goal or other limits. It needs no engine, and stores nothing."""
        return Study(self._record.judged_by(self._record.spec.rule.changed(goal, latency, slo)))

    def export(
        self,
        format: Literal["shell", "yaml", "json", "compose", "systemd"] = "shell",
        *,
        trial: int | None = None,
    ) -> str:
        return export.render(export.recommend(self._record, trial), format)

    def report(self, path: str | Path = "autotune-report.html") -> Path:
        """Writes the offline HTML report, or the trials if the path ends in `.csv`, and returns the path."""
        return output.write(self._record, path)

    def to_csv(self) -> str:
        """The trials, one to a row."""
        return trials_csv(self._record)

    def to_dict(self) -> dict[str, Any]:
        """What `autotune show --json` prints."""
        return summary(self._record)


def run_study(options: Options) -> Study:
    """Runs a study, or resumes it. Progress goes to the `autotune` logger."""
    from autotune.study.run import open_run

    with open_run(options, _Logging()) as run:
        record = run.go()
    return Study(record)


def open_study(db: str | Path = DEFAULT_DB, name: str | None = None) -> Study:
    """The study with this name, or the latest. It may still be running."""
    return Study(Record.load(find_study(open_database(db), name)))


def _public(kind: type[Public], values: dict[str, Any]) -> Public:
    return kind(**{field.name: values[field.name] for field in fields(kind)})


class _Logging(Listener):
    def plan(self, title: str, rows: Sequence[tuple[str, str]]) -> None:
        _log.info("%s", "\n".join([title, *(f"  {label}: {text}" for label, text in rows)]))

    def note(self, text: str) -> None:
        _log.info("%s", text)

    def warn(self, text: str) -> None:
        _log.warning("%s", text)

    def result(self, record: Record, result: StoredTrial | Check) -> None:
        _log.info("%s", result_line(record, result))
