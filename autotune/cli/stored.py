"""Opens a stored study for the commands that read one."""

import gc

from autotune.store.location import open_database
from autotune.store.store import find_study
from autotune.study.record import Record


def read_study(
    db: str,
    name: str | None,
    goal: str | None = None,
    latency: str | None = None,
    slo: list[str] | None = None,
) -> Record:
    # A large study is a million objects, which the collector would walk again and again as they are made.
    gc.set_threshold(200_000)
    record = Record.load(find_study(open_database(db), name))
    return record.judged_by(record.spec.rule.changed(goal, latency, slo or None))
