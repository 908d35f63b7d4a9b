"""`autotune list`"""

from dataclasses import asdict

from autotune.cli import options as o
from autotune.cli.console import print_json, say

_STYLES = {"confirmed": "green", "stands": "green", "running": "cyan", "fallen": "red", "unreadable": "red"}


def list_studies(db: o.Db = "autotune.db", json: o.Json = False) -> None:
    """List the studies and checks in a store, the latest first."""
    from autotune.cli.stored import spare_the_collector
    from autotune.report.listing import listed
    from autotune.store.location import open_database
    from autotune.store.store import stores_in

    spare_the_collector()
    database = open_database(db)
    entries = sorted(map(listed, stores_in(database, checks=True)), key=lambda entry: entry.date, reverse=True)
    if json:
        print_json([asdict(entry) for entry in entries])
        return
    if not entries:
        say(f"There is no study in {database}.")
    for at, entry in enumerate(entries):
        if at:
            say()
        say(f"{entry.name}: {entry.state}", f"bold {_STYLES.get(entry.state, 'yellow')}")
        engine = f"  {entry.model} on vLLM {entry.engine_version}" * bool(entry.model)
        say(f"  {entry.date[:16].replace('T', ' ')}{engine}", "dim")
        say(f"  {entry.summary}")
