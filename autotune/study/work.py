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
_QUALITY_PROMPTS = 16


class Work:
    def __init__(self, workload: Workload, setup: Setup) -> None:
        self._sampling = setup.sampling
        self._requests = workload.fetch({slot.index for slot in (*setup.slots, *setup.held_out, *setup.longest)})
        self._setup = setup
        self.search = self._calls(setup.slots)
        self.confirmation = self._calls(setup.held_out or setup.slots)
        distinct = {call.slot.index: call for call in (*self.search, *self.confirmation)}
        self.quality = list(distinct.values())[:_QUALITY_PROMPTS]

    def burst(self, size: int) -> list[Call]:
        setup = self._setup
        distinct = {slot.index: slot for slot in (*setup.longest, *setup.slots, *setup.held_out)}
        return self._calls(cycle(list(distinct.values()), size))

    def warm_ups(self, load: Load) -> list[list[Call]]:
        """The longest prompt alone, then a small batch, so that first-use costs stay out of the trials."""
        batch = int(min(_WARM_UP_BATCH, load.level)) if load.kind == "concurrency" else _WARM_UP_BATCH
        passes = self._setup.longest[:1], self._setup.slots[:batch]
        return [self._calls([shortened(slot, _WARM_UP_TOKENS) for slot in slots]) for slots in passes]

    def _calls(self, slots: Sequence[Slot]) -> list[Call]:
        return make_calls(self._requests, slots, self._sampling)


def warm_up(launch: Launch, passes: Sequence[Sequence[Call]]) -> None:
    for calls in passes:
        must_complete(launch, calls, len(calls))


def must_complete(launch: Launch, calls: Sequence[Call], in_flight: int, limit_s: float | None = None) -> Outcome:
    """A pass that is no trial. If it fails, the trial fails without taking its figures."""
    outcome = launch.measure(calls, Load("concurrency", in_flight), limit_s)
    if outcome.state != "complete":
        raise Aborted(replace(outcome, metrics=None, engine=None, timings=(), at_start=in_flight == 1))
    return outcome
