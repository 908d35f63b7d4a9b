"""The loads and the requests that the pilot chooses."""

from autotune.core.work import Pace
from autotune.replay.calls import Slot
from autotune.runner.sizing import Sizing


def test_a_tight_budget_narrows_the_loads_and_a_pass_still_fills_the_highest():
    slots = [Slot(0, 1, 100, 32)]
    roomy, tight = (Sizing(Pace(0.045, 0.003), slots, 30, budget) for budget in (10 * 3600, 420))
    assert roomy.concurrencies(300, None) == (16, 64, 256)
    assert max(loads := tight.concurrencies(300, None)) < 64
    assert tight.requests("concurrency", loads, 0, 1000) >= 2 * max(loads)
