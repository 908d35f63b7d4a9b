"""Limits, percentiles and intervals."""

import math
from dataclasses import replace

import numpy as np
import pytest
from made_up import limited, made_up_study, measured, with_trial
from scipy.stats.mstats import trimmed_mean_ci

from autotune import InputError
from autotune.core.gain import paired_gain
from autotune.core.objective import Axis, Slo
from autotune.core.outcome import Failure
from autotune.replay.metrics import Spread, Timing

TIMINGS = tuple(Timing(n, 0, 0, 0.1, n, 5, 10) for n in range(1, 11))


def test_the_interval_is_students_and_names_its_confidence():
    gain = paired_gain([1.1, 1.2, 1.3, 1.2])
    assert (gain.low, gain.ratio, gain.high) == pytest.approx((1.0747, 1.1979, 1.3353), abs=1e-3)
    assert (gain.confidence, paired_gain([1.1, 1.2], risk=0.005).confidence) == (0.95, 0.99)
    assert not paired_gain([5.0]).is_above(1)


def test_any_percentile_and_goodput_come_from_the_requests():
    result = replace(measured(100, 1, output_tokens=100), timings=TIMINGS)
    objective = limited("e2e.p30<=4s", latency="e2e.p90")
    assert result.latency(objective.latency) == pytest.approx(9.1)
    assert result.goodput(objective) == 40
    assert "e2e.p90 has too few samples" in objective.thin(10)[0]
    assert not objective.thin(30)


def test_a_dropped_request_counts_as_the_slowest():
    dropped = replace(TIMINGS[0], error="closed")
    result = replace(measured(100, 1, failed=1), timings=(dropped, *TIMINGS[1:]))
    assert result.latency(Axis("e2e", None)) == pytest.approx((54 + 10) / 10)


def test_what_was_not_measured_has_no_figure():
    result = measured(100, 1, tpot=Spread(None, None, None, None))
    assert result.figure(Axis("tpot", 95)) is None
    with pytest.raises(InputError, match="one token"):
        result.latency(Axis("tpot", 95))
    study = with_trial(made_up_study(), Failure("stopped", "pruned", "Slow.", partial=result))
    assert not study.measured
    with pytest.raises(ValueError, match="no figures"):
        _ = study.trials[0].result


@pytest.mark.parametrize("text", ["ttft<=2s", "ttft.p95", "ttft.p95>=2s", "speed.p5<=1s", "e2e.p101<=1s", "e2e.p5<=0"])
def test_a_bad_limit_is_refused(text):
    with pytest.raises(InputError, match="slo"):
        Slo.parse(text)


def test_limits_are_read_as_people_write_them():
    assert Slo.parse("TPOT.P99.9 < 50 ms") == Slo(Axis("tpot", 99.9), 0.05)


def test_a_trimmed_interval_is_not_moved_by_one_accident():
    steady = [1.17, 1.18, 1.19, 1.2, 1.21, 1.22, 1.23]
    assert paired_gain([*steady, 0.7], trim=1) == paired_gain([*steady, 1.1], trim=1)
    low, high = (math.exp(end) for end in trimmed_mean_ci(np.log([*steady, 0.7]), limits=(0.125, 0.125)))
    gain = paired_gain([*steady, 0.7], trim=1)
    assert (gain.low, gain.high) == pytest.approx((low, high))
