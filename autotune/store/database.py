"""Opens a study file: checks that it is ours, creates it if asked to, and brings it up to date."""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from autotune.errors import AutotuneError, InputError

if TYPE_CHECKING:
    from optuna.storages import RDBStorage

DEFAULT_DB = "autotune.db"
REVISION = "0001"
_VERSION_TABLE = "autotune_alembic_version"
_OPTUNA_TABLES = {"studies", "trials", "version_info"}
# Before a study starts, a lock is reported at once. Later it is waited out, since a result is at stake.
_OPEN_TIMEOUT_S = 5
_WRITE_TIMEOUT_S = 120
_NETWORK_DISKS = ("nfs", "cifs", "smb", "fuse.sshfs", "lustre", "ceph")


class Database:
    def __init__(self, location: str | Path, *, create: bool = False) -> None:
        text = str(location).removeprefix("sqlite:///")
        if "://" in text or "\0" in text or text in ("", ":memory:"):
            raise InputError("--db is not the path of an SQLite file.", "Give a path, like autotune.db.")
        # Links are followed, so that every name for one file leads to the same locks.
        self.path = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111 (Path raises on an unknown user)
        if os.path.isdir(self.path):  # noqa: PTH112 (Path raises on a name that is too long)
            raise InputError(f"--db {self.path} is a folder.", f"Name a file, like {self.path / DEFAULT_DB}.")
        self.files = self.path.with_name(self.path.name + ".files")
        """Holds what is no table: the engine's logs and the locks."""
        self._engine = _connect(self.path, _WRITE_TIMEOUT_S)
        with self.explained():
            if not self.path.exists():
                if not create:
                    raise self._no_study()
                self._create()
            self._check(create)
            if create:
                self.files.mkdir(mode=0o700, exist_ok=True)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        """One consistent view, even while a study is writing."""
        with self.explained(), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextlib.contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self.explained(), self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def optuna_storage(self) -> "RDBStorage":
        with self.explained():
            return _optuna_storage(self.path)

    def on_network_disk(self) -> bool:
        mounts = [each for each in psutil.disk_partitions(all=True) if self.path.is_relative_to(each.mountpoint)]
        return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(_NETWORK_DISKS)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the errors of the disk and of SQLite, also those that Optuna wraps, into ours."""
        try:
            yield
        except OSError as error:
            raise self._explain(str(error.strerror)) from None
        except Exception as error:
            cause = error if isinstance(error, DBAPIError) else error.__cause__
            if not isinstance(cause, DBAPIError) or isinstance(error, AutotuneError):
                raise
            raise self._explain(str(cause.orig)) from None

    def _explain(self, cause: str) -> AutotuneError:
        if "locked" in cause:
            return InputError(
                f"The database {self.path} is locked by another program.",
                "Close that program and run the same command again, or choose another file with --db.",
            )
        if "not a database" in cause or "malformed" in cause or "no such" in cause.split(":")[0]:
            return self._foreign()
        if any(sign in cause for sign in ("is full", "No space", "quota", "I/O error", "too large")):
            return AutotuneError(
                f"Cannot write to {self.path}: the disk is full or failing ({cause}).",
                "Free some space, then run the same command to resume. Finished trials are kept.",
            )
        return InputError(
            f"Cannot use the database {self.path}: {cause}.",
            "Give --db the path of a file in a folder that exists and that you may write to.",
        )

    def _foreign(self) -> InputError:
        return InputError(
            f"{self.path} is not an autotune database, or is damaged. It was left as it is.",
            "Choose another file with --db.",
        )

    def _no_study(self) -> InputError:
        return InputError(
            f"There is no study in {self.path}.", "Run `autotune study` first, or name the file with --db."
        )

    def _create(self) -> None:
        """Builds the file aside, so that a kill never leaves half a schema under its name."""
        with tempfile.TemporaryDirectory(dir=self.path.parent, prefix=".autotune-") as folder:
            draft = Path(folder) / "draft.db"
            _optuna_storage(draft)
            _migrate(draft)
            try:
                os.link(draft, self.path)
            except OSError:  # Another run was quicker, or the disk has no hard links.
                if not self.path.exists():
                    draft.rename(self.path)

    def _check(self, create: bool) -> None:
        with _connect(self.path, _OPEN_TIMEOUT_S).begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if create else "BEGIN")
            tables = set(sa.inspect(connection).get_table_names())
            query = sa.select(sa.column("version_num", sa.String)).select_from(sa.table(_VERSION_TABLE))
            revision = connection.scalar(query) if _VERSION_TABLE in tables else None
        if revision == REVISION:
            return
        if revision is None and tables and not tables >= _OPTUNA_TABLES:
            raise self._foreign()
        if revision is None and not create:
            raise self._no_study()
        if revision is not None and str(revision) > REVISION:
            raise InputError(f"{self.path} was written by a newer autotune.", "Upgrade autotune to open it.")
        _optuna_storage(self.path)
        _migrate(self.path)


def _connect(path: Path, timeout: float) -> sa.Engine:
    # No connection outlives its use, so threads and forks share none. Transactions are begun by hand,
    # because the driver would leave reads and schema changes outside them.
    return sa.create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(path, timeout=timeout, isolation_level=None),
        poolclass=sa.NullPool,
    )


def _optuna_storage(path: Path) -> "RDBStorage":
    from optuna.storages import RDBStorage

    # The path stays out of the URL, where `?` and `%` would have meanings.
    options = {"creator": lambda: sqlite3.connect(path, timeout=_WRITE_TIMEOUT_S), "poolclass": sa.NullPool}
    try:
        return RDBStorage("sqlite://", engine_kwargs=options)
    except RuntimeError:
        raise InputError(
            f"Optuna's tables in {path} are from another version of Optuna.",
            f"Run `optuna storage upgrade --storage sqlite:///{path}`.",
        ) from None


def _migrate(path: Path) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _connect(path, _OPEN_TIMEOUT_S).begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
