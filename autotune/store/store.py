"""Reads and writes one study."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from pydantic import TypeAdapter

from autotune.errors import InputError
from autotune.replay.metrics import Timing
from autotune.store import lock, tables
from autotune.store.database import Database
from autotune.store.records import Check, LaunchRecord, Trial
from autotune.store.timings import Owner, StoredTimings, TimingReader

T = TypeVar("T")
Measured = TypeVar("Measured", Trial, Check)
Json = dict[str, Any]
_READ_AT_ONCE = 200


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def to_json(value: object) -> Json:
    dumped: Json = _adapter(type(value)).dump_python(value, mode="json")
    return dumped


def from_json(kind: type[T], value: Json) -> T:
    loaded: T = _adapter(kind).validate_python(value)
    return loaded


@dataclass(frozen=True)
class Contents:
    """Everything stored about a study. The study layer knows what `spec` and `setup` mean."""

    spec: Json
    setup: Json | None
    activity: str | None
    launches: list[LaunchRecord]
    trials: list[Trial]
    checks: list[Check]


def study_specs(database: Database) -> dict[str, Json]:
    """Each study's spec by its name, the latest last."""
    query = sa.select(tables.studies.c.name, tables.studies.c.spec).order_by(tables.studies.c.updated)
    with database.reading() as connection:
        return {row.name: row.spec for row in connection.execute(query)}


def find_study(database: Database, name: str | None) -> "Store":
    names = list(study_specs(database))
    if not names:
        raise InputError(f"There is no study in {database}.", "Run `autotune study` first.")
    if name is not None and name not in names:
        raise InputError(f"{database} has no study named {name!r}.", f"It has: {', '.join(names)}.")
    return Store(database, name or names[-1])


class Store:
    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self._stem = hashlib.sha256(name.encode()).hexdigest()[:12]
        self._id = sa.select(tables.studies.c.id).where(tables.studies.c.name == name).scalar_subquery()

    def file(self, suffix: str) -> Path:
        return self.database.files / f"{self._stem}-{suffix}"

    def log_path(self, launch: int) -> Path:
        return self.file(f"launch-{launch}.log")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Holds the right to write to this study."""
        with contextlib.ExitStack() as stack:
            with self.database.explained():
                stack.enter_context(lock.hold(self.file("lock"), self.name))
                stack.enter_context(self.database.claim(self.name))
            yield

    def runner(self) -> int | None:
        """The id of the process that runs the study now, on any host."""
        here = lock.holder(self.file("lock"))
        return self.database.claimant(self.name) if here is None else here

    def runs_here(self) -> bool:
        """Whether the runner's id means that process here, and not some other on this host."""
        return lock.is_open_in(self.file("lock"), self.runner() or 0)

    def save_spec(self, spec: object, *, engine_version: str, hardware: str, workload_hash: str) -> None:
        values = {"spec": to_json(spec), "updated": time.time()}
        with self.database.writing() as connection:
            if not self._update(connection, **values):
                provenance = {
                    "engine_version": engine_version,
                    "hardware": hardware,
                    "workload_hash": workload_hash,
                }
                connection.execute(tables.studies.insert().values(name=self.name, **values, **provenance))

    def save_setup(self, setup: object) -> None:
        with self.database.writing() as connection:
            self._update(connection, setup=to_json(setup))

    def save_activity(self, activity: str | None) -> None:
        with self.database.writing() as connection:
            self._update(connection, activity=activity)

    def save(
        self,
        *,
        launch: LaunchRecord | None = None,
        trial: Trial | None = None,
        checks: Iterable[tuple[int, Check]] = (),
        front: Sequence[int] | None = None,
    ) -> None:
        """Writes all that is given, or none of it. `checks` come with their numbers."""
        with self.database.writing() as connection:
            study = connection.scalar(sa.select(self._id))
            if launch:
                table = tables.launches
                connection.execute(table.delete().where(table.c.study_id == study, table.c.number == launch.number))
                row = {"boot_id": launch.boot_id, "ended": launch.ended, "record": to_json(launch)}
                connection.execute(table.insert().values(study_id=study, number=launch.number, **row))
            if trial:
                _insert(connection, tables.trials, study, trial.number, trial, state=trial.outcome.state)
            for number, check in checks:
                _insert(connection, tables.checks, study, number, check)
            if front is not None:
                connection.execute(tables.front.delete().where(tables.front.c.study_id == study))
                if front:
                    rows = [{"study_id": study, "trial": number} for number in front]
                    connection.execute(tables.front.insert(), rows)

    def contents(self) -> Contents:
        with self.database.reading() as connection:
            study = connection.execute(tables.studies.select().where(tables.studies.c.name == self.name)).one()
            launches, trials, checks = (
                connection.scalars(
                    sa.select(table.c.record).where(table.c.study_id == study.id).order_by(table.c.number)
                ).all()
                for table in (tables.launches, tables.trials, tables.checks)
            )
        reader = TimingReader(self.database, study.id)
        if small := len(trials) <= _READ_AT_ONCE:
            reader.read_all()

        def timings(*owner: *Owner) -> Sequence[Timing]:
            return tuple(reader.of(owner)) if small else StoredTimings(reader, owner)

        return Contents(
            study.spec,
            study.setup,
            study.activity,
            [from_json(LaunchRecord, record) for record in launches],
            [_timed(from_json(Trial, record), timings("trial", n)) for n, record in enumerate(trials)],
            [_timed(from_json(Check, record), timings("check", n)) for n, record in enumerate(checks)],
        )

    def _update(self, connection: sa.Connection, **values: object) -> bool:
        statement = tables.studies.update().where(tables.studies.c.name == self.name).values(**values)
        return bool(connection.execute(statement).rowcount)


def _timed(record: Measured, timings: Sequence[Timing]) -> Measured:
    return replace(record, outcome=replace(record.outcome, timings=timings))


def _insert(
    connection: sa.Connection,
    table: sa.Table,
    study: object,
    number: int,
    record: Measured,
    **columns: object,
) -> None:
    key = {"study_id": study, "number": number}
    connection.execute(table.insert().values(**key, record=to_json(_timed(record, ())), **columns))
    owner = "trial" if isinstance(record, Trial) else "check"
    # A server's error may hold a NUL, which PostgreSQL's text cannot.
    rows = [
        {
            **key,
            "owner": owner,
            "position": position,
            **asdict(timing),
            "error": timing.error and timing.error.replace("\0", ""),
        }
        for position, timing in enumerate(record.outcome.timings)
    ]
    if rows:
        connection.execute(tables.requests.insert(), rows)
