"""`autotune stop`"""

import contextlib
import os
import signal
import time

from autotune.cli import options as o
from autotune.cli.console import say
from autotune.errors import AutotuneError

_PATIENCE_S = 90


def stop(db: o.Db = "autotune.db", name: o.Name = None) -> None:
    """End a running study or job, and its engine. The same command resumes it."""
    from autotune.store.location import open_database
    from autotune.store.store import find_study, stores_in

    database = open_database(db)
    running = (each for each in stores_in(database, checks=True) if name in (None, each.name) and each.runner())
    store = next(running, None) or find_study(database, name)
    if not (runner := store.runner()):
        say(f"The study {store.name} is not running.")
        return
    if not store.runs_here():
        raise AutotuneError(f"The study {store.name} runs as another user, or on another host.", "Stop it there.")
    with contextlib.suppress(ProcessLookupError):
        os.kill(runner, signal.SIGTERM)
    deadline = time.monotonic() + _PATIENCE_S
    while store.runner() is not None:
        if time.monotonic() > deadline:
            raise AutotuneError(f"Process {runner} has not ended.", f"`kill -9 {runner}` ends it and its engine.")
        time.sleep(0.1)
    say(f"Stopped the study {store.name}. Run the same command to resume it.")
