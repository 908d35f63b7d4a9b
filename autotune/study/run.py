"""The life of a study: open it, search, confirm."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from autotune.engine.secrets import complete_secrets
from autotune.errors import AutotuneError
from autotune.store.store import study_specs
from autotune.study.baseline import make_safe, require_own_share
from autotune.study.bench import Bench, OutOfTime, Shop
from autotune.study.confirm import confirm
from autotune.study.explore import Explorer
from autotune.study.intake import Intake, take_in
from autotune.study.listener import Listener
from autotune.study.mirror import Mirror
from autotune.study.options import Options
from autotune.study.reconcile import reconcile
from autotune.study.record import Record
from autotune.study.words import live_gap
from autotune.units import count


@contextlib.contextmanager
def open_run(options: Options, listener: Listener) -> Iterator["Run"]:
    """Checks the input, takes the study's lock and shows the plan. Nothing is launched until `Run.go`."""
    with take_in(options, listener) as intake, intake.store.running():
        yield Run(intake, _open_record(intake, listener), listener)


def _open_record(intake: Intake, listener: Listener) -> Record:
    store, spec = intake.store, intake.spec
    if store.name not in study_specs(store.database):
        baseline, changes = make_safe(spec.baseline, intake.accountant(), intake.found.installation.flags)
        record = Record(store, spec)
        record.save_spec(replace(spec, baseline=baseline, changes=tuple(changes)))
        return record
    record = Record.load(store)
    listener.note(f"Resuming the study {store.name} after {count(record.measured, 'trial')}.")
    nodes = {each.host: each.boot_id for each in intake.placement.seats.values()}
    for closed in reconcile(record, "autotune was killed during this trial.", nodes):
        listener.result(record, closed)
    stored = record.spec
    if record.setup is None and not record.trials:
        baseline, changes = make_safe(spec.baseline, intake.accountant(), intake.found.installation.flags)
        stored = replace(stored, baseline=baseline, changes=tuple(changes))
    record.save_spec(
        replace(
            spec,
            baseline=replace(stored.baseline, executable=spec.baseline.executable),
            changes=stored.changes,
            live_set_aside=stored.live_set_aside,
            forgiven=(len(record.trials), len(record.checks)) if intake.options.retry else stored.forgiven,
        )
    )
    return record


class Run:
    def __init__(self, intake: Intake, record: Record, listener: Listener) -> None:
        self.record, self._listener = record, listener
        self._confirm_only = intake.options.confirm_only
        secrets = complete_secrets(record.spec.baseline, intake.secrets)
        self._shop = shop = Shop(record, listener, intake.placement, intake.accountant(), secrets)
        require_own_share(record.spec.baseline, shop.accountant)
        self._benches = [Bench(shop, seat) for seat in intake.placement.seats]
        self._explorer = Explorer(intake, shop)

    def go(self) -> Record:
        """Returns the study as stored. Whatever ends it, no engine is left and no finished trial is lost."""
        spec, store = self.record.spec, self.record.store
        mirror = Mirror(store)
        if spec.budget_s and not self._confirm_only:
            self._shop.deadline = time.monotonic() + spec.budget_s - self.record.spent_s
        reason = "The run was interrupted."
        try:
            self._search_and_confirm(mirror)
            if self._live_misled():
                self._search_and_confirm(mirror)
        except OutOfTime:
            reason = "The time budget ran out."
            self._listener.note(f"{reason} Run the same command with a larger --budget to go on.")
        finally:
            self._shop.placement.give_back([bench.seat for bench in self._benches])
            with contextlib.suppress(AutotuneError):
                # An interruption may have come between a write and its echo in memory.
                self.record = Record.load(store)
                reconcile(self.record, reason)
                store.save_activity(None)
                mirror.update(self.record)
        return self.record

    def _search_and_confirm(self, mirror: Mirror) -> None:
        if not self._confirm_only:
            self._explorer.explore(self._benches, lambda: mirror.update(self.record))
        # The two sides of a round must share their GPUs, and have no neighbour.
        bench, *others = sorted(self._benches, key=lambda each: not each.seat.alive)
        self._shop.placement.give_back([each.seat for each in others])
        self._benches = [bench]
        if self._explorer.confirming and self.record.setup:
            with bench.in_use():
                confirm(bench)
        if not bench.seat.alive:
            raise AutotuneError(
                "No node is left that is like the study's.", "Bring one back, and run the same command to resume."
            )

    def _live_misled(self) -> bool:
        """Sets the live trials aside if real launches contradict them, and no gain was proven all the same."""
        record, verdict = self.record, self.record.verdict()
        if not verdict or verdict.claimed or not verdict.live_misled or self._confirm_only:
            return False
        self._listener.warn(f"{live_gap(verdict)} The live trials are set aside, and the search goes on without them.")
        record.save_spec(replace(record.spec, live_set_aside=True))
        return True
