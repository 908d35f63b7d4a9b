"""Makes the measurements that the verdict asks for, until it asks for none."""

import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.engine.live import SEQS
from autotune.replay.load import Load
from autotune.runner.outcome import Aborted
from autotune.store.records import Check
from autotune.study.bench import Bench
from autotune.study.clock import Clock

_FINALISTS = 5


def confirm(bench: Bench) -> None:
    record, clock = bench.record, Clock(bench.record)
    listener, deadline = bench.shop.listener, bench.shop.deadline

    def fits(checks: Sequence[Check], times: int = 1) -> bool:
        if checks[0].kind == "burst":
            cost = clock.burst_s() / 2 + (0 if bench.serves(checks[0].command) else clock.launch_s())
        else:
            cost = len({check.command.key for check in checks}) * clock.launch_s()
            cost += sum(clock.pass_s(check.load, check.command.number(SEQS)) for check in checks)
        return deadline is None or time.monotonic() + times * cost < deadline

    while bench.has_seat() and (verdict := record.verdict()) and len(verdict.rejected) < _FINALISTS:
        todo, extra, rounds = verdict.todo, verdict.second_look, verdict.contest.rounds
        # A second look counts only when it is whole, and must leave time for a burst.
        if extra and fits(extra, 2 * rounds - extra[0].round + 1):
            todo = extra
            if extra[0].round == rounds:
                listener.note(f"The gain is a close call, so it gets {rounds} more rounds.")
        if not todo:
            break
        if not fits(todo):
            listener.note("The budget cannot hold the rest of the confirmation.")
            break
        if todo[0].kind == "round":
            # Each round has launches of its own, so that the rounds are independent.
            bench.close()
        _measure(bench, todo, clock.burst_s())
    bench.close()


def _measure(bench: Bench, checks: Sequence[Check], burst_s: float) -> None:
    """Stores a round only when it is whole, since halves measured hours apart are no pair."""
    work = bench.shop.work
    assert work
    done = []
    for check in checks:
        try:
            if not bench.serves(check.command):
                bench.start(check, live=False)
            if check.kind == "burst":
                outcome = bench.measure(
                    check, work.burst(int(check.load)), Load("concurrency", check.load), limit_s=burst_s
                )
            else:
                outcome = bench.measure(check, work.confirmation, bench.record.load_of(check.load))
        except Aborted as abort:
            bench.lose(check, abort)
            return
        done.append(replace(check, outcome=outcome, launch=bench.number))
        if outcome.state != "complete":
            done = done[-1:]
            break
    bench.finish(*done)
