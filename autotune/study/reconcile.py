"""Closes what a run left open."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from autotune.guard.guarded import boot_id, end_leftovers
from autotune.runner.launch import farewells
from autotune.runner.outcome import Outcome
from autotune.store.records import Check, Trial
from autotune.study.record import Record


def reconcile(record: Record, reason: str, nodes: Mapping[str, str] | None = None) -> list[Trial | Check]:
    """Returns what the open launches were attempting. `nodes` has the boot ids of the Ray nodes in use."""
    closed: list[Trial | Check] = []
    for entry in [launch for launch in record.launches if not launch.ended]:
        shutil.rmtree(record.store.log_path(entry.number).with_suffix(".live"), ignore_errors=True)
        attempt, outcome = entry.attempt, Outcome("interrupted", reason)
        booted = (nodes or {}).get(entry.node, entry.boot_id) if entry.node else boot_id()
        if entry.boot_id == boot_id():
            end_leftovers(entry.identity, farewells(entry.command, entry.identity))
        elif entry.boot_id != booted:
            stored: list[Trial | Check] = [*record.trials, *record.checks]
            served = [each for each in stored if each.launch == entry.number]
            attempt = attempt or (served[-1] if served else None)
            rebooted = "The machine rebooted during this launch, which may have frozen it; --retry tries it again."
            outcome = Outcome("unsafe", rebooted, at_start=bool(attempt and attempt.outcome.at_start))
        # An interrupted check says nothing, and is simply made again.
        worth_keeping = attempt and (isinstance(attempt, Trial) or outcome.state == "unsafe")
        results = [replace(attempt, outcome=outcome, launch=entry.number)] if attempt and worth_keeping else []
        record.add(*results, launch=replace(entry, attempt=None, ended=True, reason=outcome.reason))
        closed += [record.trials[-1] if isinstance(each, Trial) else each for each in results]
    return closed
