"""The calls that launches are given, rebuilt from the workload file and the stored setup."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.replay.calls import Call, Slot, cycle, make_calls
from autotune.replay.load import Load
from autotune.runner.launch import Launch
from autotune.runner.outcome import Aborted, Outcome
from autotune.study.pace import shortened
from autotune.study.spec import Setup
from autotune.workload import Workload

_WARM_UP_TOKENS = 8
_WARM_UP_BATCH = 4


class Work:
    def __init__(self, workload: Workload, setup: Setup) -> None:
        self._sampling = setup.sampling
        self._requests = workload.fetch({slot.index for slot in (*setup.slots, *setup.held_out, *setup.longest)})
        self._setup = setup
        self.search = self._calls(setup.slots)
        self.confirmation = self._calls(setup.held_out or setup.slots)

    def burst(self, size: int) -> list[Call]:
        setup = self._setup
        distinct = {slot.index: slot for slot in (*setup.longest, *setup.slots, *setup.held_out)}
        return self._calls(cycle(list(distinct.values()), size))

    def warm_up(self, launch: Launch, load: Load, longest: bool = True) -> None:
        """The longest prompt alone, then a small batch, so that first-use costs stay out of the trials."""
        batch = int(min(_WARM_UP_BATCH, load.level)) if load.kind == "concurrency" else _WARM_UP_BATCH
        for slots in (self._setup.longest[:1], self._setup.slots[:batch])[not longest :]:
            must_complete(launch, self._calls([shortened(slot, _WARM_UP_TOKENS) for slot in slots]), len(slots))

    def _calls(self, slots: Sequence[Slot]) -> list[Call]:
        return make_calls(self._requests, slots, self._sampling)


def must_complete(launch: Launch, calls: Sequence[Call], in_flight: int, limit_s: float | None = None) -> Outcome:
    """A pass that is no trial. If it fails, the trial fails without taking its figures."""
    outcome = launch.measure(calls, Load("concurrency", in_flight), limit_s)
    if outcome.state != "complete":
        raise Aborted(replace(outcome, metrics=None, engine=None, timings=(), at_start=in_flight == 1))
    return outcome
