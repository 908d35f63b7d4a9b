"""Reads `--db`."""

import re
from pathlib import Path

from autotune.errors import InputError
from autotune.store.database import Database
from autotune.store.postgres import Postgres
from autotune.store.sqlite import Sqlite


def open_database(location: str | Path, *, create: bool = False) -> Database:
    text = str(location).removeprefix("sqlite:///")
    if re.match(r"postgres(ql)?(\+\w+)?://", text):
        return Postgres(text, create=create)
    # A keyword string of libpq's must not become the name of a file, password and all.
    if re.search(r"://|\0|^postgres(ql)?:|\b(password|dbname)=", text) or text in ("", ":memory:"):
        raise InputError(
            "--db is neither the path of an SQLite file nor a PostgreSQL URL.",
            "Write it like autotune.db or postgresql://USER@HOST/DATABASE.",
        )
    return Sqlite(text, create=create)
