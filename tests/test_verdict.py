"""The choice of a point, and what the confirmation makes of it."""

from dataclasses import replace

import pytest
from made_up import add_trial, measured, memory_record

from autotune import InputError
from autotune.replay.metrics import Timing
from autotune.runner.outcome import Outcome
from autotune.study.rule import Axis, Limit, Rule
from autotune.study.stats import paired_gain
from autotune.study.words import explain

UNSAFE = Outcome("unsafe", "Memory ran out.")


def confirm(record, measure):
    """Makes every check that the verdict asks for, with `measure(check)` as its outcome."""
    while (verdict := record.verdict()) and verdict.todo:
        record.checks += [replace(check, outcome=measure(check)) for check in verdict.todo]
    return verdict


def wobble(check, size=0.01):
    return 1 + size * (-1) ** check.round * (1 if check.command.flags else -1)


def test_the_front_holds_only_feasible_trials_that_nothing_beats():
    record = memory_record(rule=Rule("throughput").changed(None, None, "e2e.p95<=5s"))
    for seqs, point in enumerate([(10, 1), (20, 2), (15, 3), (40, 9), (30, 4)], 1):
        add_trial(record, measured(*point), max_num_seqs=seqs)
    add_trial(record, UNSAFE, max_num_seqs=99)
    assert [trial.number for trial in record.field.front()] == [0, 1, 4]


@pytest.mark.parametrize(("goal", "chosen"), [("throughput", 2), ("latency", 0), ("knee", 1)])
def test_each_goal_picks_its_point(goal, chosen):
    record = memory_record(rule=Rule(goal))
    for seqs, point in enumerate([(10, 1), (60, 2), (98, 5), (100, 9)], 1):
        add_trial(record, measured(*point), max_num_seqs=seqs)
    assert record.verdict().winner.number == chosen


def test_timed_traffic_is_judged_at_the_recorded_speed_and_reports_headroom():
    record = memory_record(kind="speed", loads=(0.5, 1, 2, 4), rule=Rule("latency"))
    add_trial(record, measured(10, 3), 1)
    for load, latency, kept_up in [(0.5, 1, True), (1, 2, True), (2, 3, True), (4, 30, False)]:
        add_trial(record, measured(10 * load, latency, kept_up=kept_up), load, max_num_seqs=8)
    assert record.verdict().winner.load == 1
    assert "sustained is 2x the recorded speed" in " ".join(explain(record).details)


def test_a_tie_goes_to_fewer_changed_flags_and_then_to_more_headroom():
    record = memory_record()
    add_trial(record, measured(50, 2))
    add_trial(record, measured(100.5, 1), max_num_seqs=8, max_num_batched_tokens=512)
    add_trial(record, replace(measured(100.2, 1), lowest_memory=2**31), max_num_seqs=16)
    add_trial(record, replace(measured(100, 1), lowest_memory=2**33), max_num_seqs=8)
    assert record.verdict().winner.number == 3


def test_with_nothing_feasible_the_nearest_miss_is_shown():
    record = memory_record(rule=Rule("throughput").changed(None, None, "ttft.p95<=1s"))
    add_trial(record, measured(50, 4))
    add_trial(record, measured(20, 1.5), max_num_seqs=8)
    assert record.verdict() is None
    assert "nearest miss is trial 1" in explain(record).details[0]


def test_a_true_gain_is_claimed_from_the_rounds_alone_in_balanced_order():
    record = memory_record(rounds=4)
    add_trial(record, measured(100, 1))
    add_trial(record, measured(150, 1), max_num_seqs=8)
    verdict = confirm(record, lambda check: measured((120 if check.command.flags else 100) * wobble(check), 1))
    assert (verdict.claimed, verdict.confirmed, verdict.winner.number) == (True, True, 1)
    assert verdict.gain.low < 1.2 < verdict.gain.high < 1.3
    rounds = [check for check in record.checks if check.kind == "round"]
    assert [bool(check.command.flags) for check in rounds[::2]] == [False, True, True, False]


def test_a_lucky_trial_loses_to_the_baseline_which_must_then_take_the_burst():
    record = memory_record(rounds=4)
    add_trial(record, measured(100, 1))
    add_trial(record, measured(115, 1), max_num_seqs=8)
    verdict = confirm(record, lambda check: measured(100 * wobble(check), 1))
    assert (verdict.winner.baseline, verdict.claimed, verdict.confirmed) == (True, False, True)
    assert (record.checks[-1].kind, record.checks[-1].command.flags) == ("burst", ())
    assert explain(record).headline.startswith("Keep your command")


def test_a_close_call_gets_a_second_look_that_counts_only_when_whole():
    record = memory_record(rounds=4)
    record.spec = replace(record.spec, second_look=True)
    add_trial(record, measured(100, 1))
    add_trial(record, measured(130, 1), max_num_seqs=8)

    def measure(check):
        return measured((120 if check.command.flags else 100) * wobble(check, 0.06), 1)

    verdict = confirm(record, measure)
    for number in range(4, 8):
        assert (verdict.claimed, verdict.confirmed, verdict.second_look[0].round) == (False, True, number)
        record.checks += [replace(check, outcome=measure(check)) for check in verdict.second_look]
        verdict = record.verdict()
    assert (verdict.claimed, len(verdict.figures), verdict.second_look) == (True, 8, ())


def test_a_gain_that_comes_from_the_load_alone_keeps_the_flags():
    record = memory_record(rounds=4, loads=(4, 16))
    add_trial(record, measured(100, 1), 4)
    add_trial(record, measured(101, 3), 16)
    add_trial(record, measured(130, 3), 16, max_num_seqs=8)
    verdict = confirm(record, lambda check: measured((130 if check.load == 16 else 100) * wobble(check), 1))
    assert (verdict.winner.baseline, verdict.winner.load) == (True, 16)
    assert verdict.from_load.significant
    assert not verdict.from_flags.significant


def test_a_finalist_that_fails_the_burst_takes_more_demanding_settings_with_it():
    record = memory_record(rounds=2)
    add_trial(record, measured(100, 1))
    for seqs, speed in [(64, 300), (128, 250), (16, 200)]:
        add_trial(record, measured(speed, 1), max_num_seqs=seqs)

    def measure(check):
        seqs = check.command.get("max-num-seqs")
        return UNSAFE if check.kind == "burst" and seqs == 64 else measured(200 if seqs else 100 + check.round, 1)

    verdict = confirm(record, measure)
    assert (verdict.winner.settings, verdict.confirmed) == ({"max-num-seqs": 16}, True)
    assert "trial 1 failed the burst" in verdict.rejected[0]
    assert all(check.command.get("max-num-seqs") != 128 for check in record.checks)


def test_no_burst_repeats_what_the_search_found_unsafe():
    record = memory_record(rounds=2, loads=(8, 64))
    add_trial(record, measured(200, 1), 8)
    add_trial(record, UNSAFE, 64)
    verdict = confirm(record, lambda _: measured(200, 1))
    assert (verdict.confirmed, verdict.burst.load) == (True, 8)
    assert "Never send more" in " ".join(explain(record).caveats)

    add_trial(record, measured(190, 1), 8, max_num_seqs=8)
    verdict = confirm(record, lambda check: measured(200 + check.round, 1))
    assert (verdict.winner.settings, verdict.burst.load) == ({"max-num-seqs": 8}, 256)


def test_a_finalist_that_misses_the_limits_when_measured_again_falls():
    record = memory_record(rounds=2, rule=Rule("throughput").changed(None, None, "e2e.p95<=2s"))
    add_trial(record, measured(100, 1))
    add_trial(record, measured(300, 1.9), max_num_seqs=64)
    verdict = confirm(record, lambda check: measured(300, 2.5) if check.command.flags else measured(100, 1))
    assert (verdict.winner.baseline, verdict.confirmed) == (True, True)
    assert "missed the limits" in verdict.rejected[0]


def test_other_limits_or_more_rounds_are_unconfirmed_again():
    record = memory_record(rounds=2)
    add_trial(record, measured(100, 1))
    add_trial(record, measured(200, 1), max_num_seqs=8)
    assert confirm(record, lambda check: measured(200 if check.command.flags else 100 + check.round, 1)).confirmed
    assert not record.judged_by(record.spec.rule.changed(None, None, "ttft.p50<=9s")).verdict().confirmed
    record.spec = replace(record.spec, rounds=3)
    assert record.verdict().todo[0].round == 0


def test_the_interval_is_students():
    gain = paired_gain([1.1, 1.2, 1.3, 1.2])
    assert (gain.low, gain.ratio, gain.high) == pytest.approx((1.0747, 1.1979, 1.3353), abs=1e-3)
    assert not paired_gain([5.0]).significant


def test_any_percentile_and_goodput_come_from_the_requests():
    timings = tuple(Timing(n, 0, 0, 0.1, n, 5, 10) for n in range(1, 11))
    outcome = replace(measured(100, 1, output_tokens=100), timings=timings)
    rule = Rule("throughput").changed(None, "e2e.p90", ["e2e.p30<=4s"])
    assert rule.latency.of(outcome) == pytest.approx(9.1)
    assert rule.goodput(outcome) == 40
    assert "e2e.p90 has too few samples" in rule.thin(10)[0]
    assert not rule.thin(30)


@pytest.mark.parametrize("text", ["ttft<=2s", "ttft.p95", "ttft.p95>=2s", "speed.p5<=1s", "e2e.p101<=1s", "e2e.p5<=0"])
def test_a_bad_limit_is_refused(text):
    with pytest.raises(InputError, match="slo"):
        Limit.parse(text)


def test_limits_are_read_as_people_write_them():
    assert Limit.parse("TPOT.P99.9 < 50 ms") == Limit(Axis("tpot", 99.9), 0.05)
