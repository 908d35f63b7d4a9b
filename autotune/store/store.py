"""Reads and writes one study."""

import contextlib
import hashlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import sqlalchemy as sa

from autotune.core.confirmation import Confirmation
from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Measurement
from autotune.core.outcome import Failure
from autotune.core.spec import Spec
from autotune.core.study import Activity, Entry, Study
from autotune.core.work import Work
from autotune.errors import AutotuneError, InputError
from autotune.files import write_whole
from autotune.replay.metrics import Timing
from autotune.store import format1, format2, lock, tables
from autotune.store.database import Database
from autotune.store.format import FORMAT, Json, Rows, decode, encode, format_of
from autotune.store.optuna_copy import scrub_copy
from autotune.store.scrubbing import Scrubbing, holds_secrets
from autotune.store.timings import StoredTimings, TimingReader
from autotune.verdict.front import front

_READ_AT_ONCE = 200
_REMOVED = (
    "An earlier release stored values of the study %s that may be secret (%s), and they are now removed. "
    "Copies of the store still have them."
)
_log = logging.getLogger("autotune")


def study_specs(database: Database) -> dict[str, Spec]:
    """By name, the latest last."""
    return {name: _decoded_spec(Scrubbing(each).spec(each)) for name, each in _raw_specs(database).items()}


def _decoded_spec(spec: Json) -> Spec:
    upgrade = {1: format1.upgraded_spec, 2: format2.upgraded_spec}.get(format_of(spec), dict)
    return decode(Spec, upgrade(spec))


def _raw_specs(database: Database) -> dict[str, Json]:
    if not database.has_tables():
        return {}
    query = sa.select(tables.studies.c.name, tables.studies.c.spec).order_by(tables.studies.c.updated)
    with database.reading() as connection:
        return {row.name: row.spec for row in connection.execute(query)}


def stores_in(database: Database, *, checks: bool = False) -> list["Store"]:
    """The latest first. `checks` adds what `autotune check` has stored, which is no study to the user."""
    specs = reversed(_raw_specs(database).items())
    return [Store(database, name) for name, spec in specs if checks or not spec.get("recheck")]


def find_study(database: Database, name: str | None) -> "Store":
    """With no name, the latest that is running or has a trial."""
    if not (stores := stores_in(database)):
        raise InputError(f"There is no study in {database}.", "Run `autotune study` first.")
    if name is None:
        return next((each for each in stores if each.has_trials() or each.runner() is not None), stores[0])
    if recheck := _raw_specs(database).get(name, {}).get("recheck"):
        raise InputError(
            f"{name} is a check of the study {recheck['claim']['study']}.",
            "Name that study. `autotune list` shows what the check found.",
        )
    if name not in (names := [each.name for each in reversed(stores)]):
        raise InputError(f"{database} has no study named {name!r}.", f"It has: {', '.join(names)}.")
    return Store(database, name)


def remove_secrets(database: Database, *, if_idle: bool = False) -> None:
    """From every study in which an earlier release kept some. What cannot be done now is left for the next time."""
    stores = stores_in(database, checks=True)
    affected = [name for name, spec in _raw_specs(database).items() if holds_secrets(spec)]
    if not (affected or os.path.exists(_purge_marker(database))):  # noqa: PTH110 (Path raises without permission)
        return
    if if_idle and any(each.runner() is not None for each in stores):
        return
    with _warning_on_failure(database):
        database.require_writable()
        for store in (each for each in stores if each.name in affected and each.runner() is None):
            with _warning_on_failure(database), store.running():
                store._rewrite()
        with database.explained():
            if _purge_marker(database).is_file():
                database.purge()
                _purge_marker(database).unlink(missing_ok=True)


def _purge_marker(database: Database) -> Path:
    """Exists from before secrets are replaced until the files are purged, so that a kill between them is made good."""
    return database.files / "purge-due"


@contextlib.contextmanager
def _warning_on_failure(database: Database) -> Iterator[None]:
    try:
        yield
    except AutotuneError as error:
        _log.warning("%s may still hold secrets that an earlier release stored. %s", database, error.message)


class Store:
    def __init__(self, database: Database, name: str) -> None:
        self.database, self.name = database, name
        self._stem = hashlib.sha256(name.encode()).hexdigest()[:12]
        self._own = tables.studies.c.name == name
        self._id = sa.select(tables.studies.c.id).where(self._own).scalar_subquery()

    def file(self, suffix: str) -> Path:
        return self.database.files / f"{self._stem}-{suffix}"

    def log_path(self, launch: int) -> Path:
        return self.file(f"launch-{launch}.log")

    def logs(self) -> list[Path]:
        return sorted(self.database.files.glob(self.file("*.log").name))

    def read_log(self, path: Path) -> str:
        return self.scrubbing().text(path.read_text("utf-8", errors="replace"))

    def keep_text(self, name: str, text: str) -> None:
        """The database holds no prompt text. This folder is its owner's alone."""
        with self.database.explained():
            self._make_folder()
            write_whole(self.file(f"{name}.txt"), os.fsencode(text))

    def text(self, name: str) -> str | None:
        with contextlib.suppress(OSError):
            return os.fsdecode(self.file(f"{name}.txt").read_bytes())
        return None

    def scrubbing(self) -> Scrubbing:
        return Scrubbing(_raw_specs(self.database)[self.name])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Holds the right to write to this study. If nothing is written, nothing is left of that."""
        with contextlib.ExitStack() as stack:
            with self.database.explained():
                path = self.file("lock")
                made = [each for each in (path, self.database.files) if not each.exists()]
                self._make_folder()
                stack.enter_context(lock.hold(path, self.name))
                stack.callback(self._tidy, made)
                stack.enter_context(self.database.claim(self.name))
            yield

    def _tidy(self, made: list[Path]) -> None:
        with contextlib.suppress(OSError):
            # A study that has launched keeps its lock's file, which makes it quick to ask whether it runs.
            for path in () if self.logs() else made:
                (path.rmdir if path.is_dir() else path.unlink)()

    def _make_folder(self) -> None:
        self.database.files.mkdir(mode=0o700, parents=True, exist_ok=True)

    def runner(self) -> int | None:
        """The id of the process that runs the study now, on any host."""
        here = lock.holder(self.file("lock"))
        return self.database.claimant(self.name) if here is None else here

    def runs_here(self) -> bool:
        """Whether the runner's id means that process here, and not some other on this host."""
        return lock.is_open_in(self.file("lock"), self.runner() or 0)

    def exists(self) -> bool:
        return self.name in _raw_specs(self.database)

    def updated(self) -> float:
        """When its latest run began, in seconds since the epoch."""
        with self.database.reading() as connection:
            return float(connection.execute(sa.select(tables.studies.c.updated).where(self._own)).scalar_one())

    def has_trials(self) -> bool:
        with self.database.reading() as connection:
            return bool(connection.scalar(sa.select(sa.exists().where(tables.trials.c.study_id == self._id))))

    def create(self, spec: Spec) -> Study:
        origin = {"engine_version": spec.engine_version, "hardware": spec.hardware}
        row = {"name": self.name, "spec": encode(spec), "updated": time.time(), "workload_hash": spec.workload.digest}
        is_first = self.database.is_new
        with self.database.writing() as connection:
            connection.execute(tables.studies.insert().values(**row, **origin))
        with self.database.explained():
            self._make_folder()
        if not is_first:
            remove_secrets(self.database)
        return Study(self.name, spec, database=str(self.database))

    def delete(self) -> None:
        with self.database.writing() as connection:
            for table in reversed(tables.metadata.sorted_tables):
                connection.execute(table.delete().where(self._own if table is tables.studies else self._rows_of(table)))

    def load(self) -> Study:
        """It writes nothing, so a study of an older format can be read wherever it lies."""
        with self.database.reading() as connection:
            own = connection.execute(tables.studies.select().where(self._own)).one()
            version = format_of(own.spec)

            def records(table: sa.Table) -> list[Json]:
                query = sa.select(table.c.record).where(table.c.study_id == own.id).order_by(table.c.number)
                return list(connection.scalars(query))

            launches, trials, checks = map(records, (tables.launches, tables.trials, tables.checks))
            stored = Rows(
                own.spec, own.setup, launches, trials, checks, [] if version == 1 else records(tables.confirmations)
            )
        scrubbing = Scrubbing(own.spec)
        stored, reader = scrubbing.rows(stored), TimingReader(self.database, own.id, scrubbing.text)
        rows = format1.upgraded(stored) if version == 1 else format2.upgraded(stored) if version == 2 else stored
        if small := len(rows.trials) <= _READ_AT_ONCE:
            reader.read_all()

        def measurement(row: Json) -> Measurement:
            bare = decode(Measurement, row)
            owner = _owner(bare), bare.number
            return _timed(bare, tuple(reader.of(owner)) if small else StoredTimings(reader, owner))

        study = Study(
            self.name,
            decode(Spec, rows.spec),
            decode(Work, rows.work) if rows.work else None,
            tuple(decode(LaunchRecord, row) for row in rows.launches),
            tuple(map(measurement, rows.trials)),
            tuple(map(measurement, rows.checks)),
            tuple(decode(Confirmation, row) for row in rows.confirmations),
            own.activity and scrubbing.text(own.activity),
            str(self.database),
            rechecks=tuple(self._rechecks()),
        )
        if version == 1:
            return format1.with_verdicts(study, stored)
        return format2.with_conclusion(study, stored) if version == 2 else study

    def _rechecks(self) -> Iterator[Study]:
        for name, spec in _raw_specs(self.database).items():
            if (terms := spec.get("recheck")) and terms["claim"]["study"] == self.name:
                yield Store(self.database, name).load()

    def upgrade(self) -> Study:
        """Loads the study, and rewrites it in today's format. No study of the store keeps its secrets."""
        study = self._rewrite()
        remove_secrets(self.database)
        return study

    def _rewrite(self) -> Study:
        """In today's format and without secrets: all of it, or none."""
        study, scrubbing = self.load(), self.scrubbing()
        if not scrubbing.is_needed and format_of(_raw_specs(self.database)[self.name]) == FORMAT:
            return study
        with self.database.explained():
            # Where the rows had lost their secrets already, the free pages may not have.
            if scrubbing.is_needed or study.spec.baseline.secrets:
                self._make_folder()
                _purge_marker(self.database).touch()
            # The logs come first, since only the old rows say what to look for.
            for log in self.logs() if scrubbing.is_needed else ():
                write_whole(log, self.read_log(log).encode())
        with self.database.writing() as connection:
            if scrubbing.is_needed:
                self._scrub_errors(connection, scrubbing)
                scrub_copy(connection, self.name, scrubbing)
            # Not through `_put`, which would make this study the latest.
            connection.execute(tables.studies.update().where(self._own).values(spec=encode(study.spec)))
            for entry in filter(None, (Activity(study.activity), study.work, *study.launches, *study.confirmations)):
                self._put(connection, entry)
            self._update(connection, (*study.trials, *study.checks))
        if scrubbing.is_needed:
            _log.warning(_REMOVED, self.name, ", ".join(scrubbing.names))
        return study

    def _update(self, connection: sa.Connection, measurements: Sequence[Measurement]) -> None:
        for each in measurements:
            table = tables.trials if each.purpose == "trial" else tables.checks
            own = table.update().where(self._rows_of(table), table.c.number == each.number)
            connection.execute(own.values(record=encode(_timed(each, ()))))

    def _scrub_errors(self, connection: sa.Connection, scrubbing: Scrubbing) -> None:
        error, own = tables.requests.c.error, self._rows_of(tables.requests)
        for text in connection.scalars(sa.select(error).where(own, error.is_not(None)).distinct()).all():
            connection.execute(tables.requests.update().where(own, error == text).values(error=scrubbing.text(text)))

    def append(self, study: Study, entries: Sequence[Entry]) -> Study:
        """Writes all of the entries, or none."""
        if not entries:
            return study
        is_outdated = format1.is_outdated(study, entries)
        after = (format1.restated(study) if is_outdated else study).with_entries(entries)
        added = (*after.trials[len(study.trials) :], *after.checks[len(study.checks) :])
        with self.database.writing() as connection:
            for entry in (*(each for each in entries if not isinstance(each, Measurement)), *added):
                self._put(connection, entry)
            if is_outdated:
                self._put(connection, after.spec)
                self._update(connection, after.trials)
            if after.spec is not study.spec or after.trials is not study.trials:
                connection.execute(tables.front.delete().where(self._rows_of(tables.front)))
                if points := [{"trial": trial.number} for trial in front(after)]:
                    connection.execute(tables.front.insert().values(study_id=self._id), points)
        return after

    def _put(self, connection: sa.Connection, entry: Entry) -> None:
        own = tables.studies.update().where(self._own)
        match entry:
            case Spec():
                connection.execute(own.values(spec=encode(entry), updated=time.time()))
            case Work():
                connection.execute(own.values(setup=encode(entry)))
            case Activity():
                connection.execute(own.values(activity=entry.text))
            case LaunchRecord():
                self._replace(connection, tables.launches, entry, boot_id=entry.boot_id, ended=entry.ended)
            case Confirmation():
                self._replace(connection, tables.confirmations, entry)
            case Measurement():
                self._insert(connection, entry)

    def _replace(
        self, connection: sa.Connection, table: sa.Table, entry: LaunchRecord | Confirmation, **columns: object
    ) -> None:
        connection.execute(table.delete().where(self._rows_of(table), table.c.number == entry.number))
        connection.execute(
            table.insert().values(study_id=self._id, number=entry.number, record=encode(entry), **columns)
        )

    def _insert(self, connection: sa.Connection, measurement: Measurement) -> None:
        key = {"study_id": connection.scalar(sa.select(self._id)), "number": measurement.number}
        row = {**key, "record": encode(_timed(measurement, ()))}
        if measurement.purpose == "trial":
            connection.execute(tables.trials.insert().values(**row, state=measurement.state))
        else:
            connection.execute(tables.checks.insert().values(**row))
        # A server's error may hold a NUL, which PostgreSQL's text cannot.
        rows = [
            {**key, "owner": _owner(measurement), "position": position, **asdict(timing)}
            | {"error": timing.error and timing.error.replace("\0", "")}
            for position, timing in enumerate(measurement.observed.timings if measurement.observed else ())
        ]
        if rows:
            connection.execute(tables.requests.insert(), rows)

    def _rows_of(self, table: sa.Table) -> sa.ColumnElement[bool]:
        return table.c.study_id == self._id


def _owner(measurement: Measurement) -> str:
    return "trial" if measurement.purpose == "trial" else "check"


def _timed(measurement: Measurement, timings: Sequence[Timing]) -> Measurement:
    outcome = measurement.outcome
    if isinstance(outcome, Failure):
        partial = outcome.partial and replace(outcome.partial, timings=timings)
        return replace(measurement, outcome=replace(outcome, partial=partial))
    return replace(measurement, outcome=replace(outcome, timings=timings))
