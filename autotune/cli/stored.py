"""Opens a stored study for the commands that read one."""

import gc

from autotune.core.study import Study
from autotune.store.location import open_database
from autotune.store.store import Store, find_study


def spare_the_collector() -> None:
    """A large study is a million objects, which it would walk again and again as they are made."""
    gc.set_threshold(200_000)


def read_study(
    db: str,
    name: str | None,
    goal: str | None = None,
    latency: str | None = None,
    slo: list[str] | None = None,
) -> tuple[Study, Store]:
    spare_the_collector()
    store = find_study(open_database(db), name)
    study = store.load()
    return study.judged_by(study.spec.objective.changed(goal, latency, slo or None)), store
