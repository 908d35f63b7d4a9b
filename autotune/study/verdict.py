"""The verdict, as a pure function of the trials and of the confirmation's measurements so far."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from autotune.engine.command import ServeCommand
from autotune.runner.outcome import PENDING, Outcome
from autotune.store.records import Check, Trial
from autotune.study.front import Field
from autotune.study.lessons import as_demanding, ruled_out
from autotune.study.rule import Rule, throughput
from autotune.study.stats import Gain, paired_gain

Metric = Literal["throughput", "latency"]
DEFAULT_ROUNDS = 4
BURST = 256
# The gap is a ratio of four measurements, two of them single ones, so noise alone often makes it 10%.
_LARGE_GAP = 1.25
# A claim may be false 2.5% of the time. Where a close call gets a second look, the two looks share that.
_RISK, _FIRST_RISK = 0.025, 0.02
_CLOSE_CALL = 1.05


@dataclass(frozen=True)
class Contest:
    """One finalist against the baseline, in a metric that is fixed before any round is measured."""

    finalist: Trial
    baseline: Trial | None
    """At the load that the rule picks for it. None if the finalist is the baseline, or that does not run."""
    bridge: Trial | None
    """The baseline at the finalist's load, if that differs: it separates the flags from the load."""
    metric: Metric
    rounds: int
    key: str

    def round(self, number: int) -> list[Check]:
        """What to measure, in order. Sides go first equally often, so that drift favours neither."""
        ours = sorted((side for side in (self.baseline, self.bridge) if side), key=lambda side: side.load)
        sides = [self.finalist, *ours] if number.bit_count() % 2 else [*ours, self.finalist]
        return [Check("round", side.command, side.load, PENDING, self.key, number) for side in sides]


@dataclass(frozen=True)
class Verdict:
    winner: Trial
    contest: Contest
    figures: tuple[Outcome, ...]
    """The winner's rounds, or else its trial."""
    against: tuple[Outcome, ...] = ()
    """The same for the baseline."""
    gain: Gain | None = None
    """Of the finalist over the baseline. Until all rounds are in, it is the search's and has no interval."""
    from_flags: Gain | None = None
    from_load: Gain | None = None
    why: Literal["best", "gain", "no gain", "load", "baseline unfit"] = "best"
    live_gap: float | None = None
    """A live finalist's gain in real launches over its gain in the search."""
    burst: Check | None = None
    todo: tuple[Check, ...] = ()
    """The measurements that the confirmation needs next."""
    second_look: tuple[Check, ...] = ()
    """The next of the rounds that would settle a close call. The verdict stands without them."""
    confirmed: bool = False
    rejected: tuple[str, ...] = ()
    """Why earlier finalists fell."""

    @property
    def claimed(self) -> bool:
        return self.why == "gain"

    @property
    def live_misled(self) -> bool:
        return self.live_gap is not None and not 1 / _LARGE_GAP < self.live_gap < _LARGE_GAP


@dataclass(frozen=True)
class Judge:
    field: Field
    checks: Sequence[Check]
    rounds: int
    second_look: bool = False
    """Whether a gain that is large but not significant gets as many rounds again."""
    mishaps: Sequence[Trial] = ()
    """The search's unsafe and failed trials. No burst repeats one."""

    def verdict(self) -> Verdict | None:
        pool = [trial for trial in self.field.feasible() if not self._barred(trial)]
        sturdy = [trial for trial in pool if not self.weakness(trial)]
        if self.rounds and self.field.eligible(sturdy):
            pool = sturdy
        rejected = self.failures()
        while finalist := self.field.choose(pool):
            contest = self._contest(finalist)
            rounds = self._measured(contest, finalist)[: contest.rounds]
            if len(rounds) < contest.rounds or self._within_limits(rounds):
                return replace(self._decide(contest, pool), rejected=tuple(rejected))
            rejected.append(f"Trial {finalist.number} missed the limits when it was measured again.")
            pool.remove(finalist)
        return None

    def weakness(self, trial: Trial) -> str | None:
        """Why the trial's settings are already known not to survive a full burst."""
        return ruled_out(trial.command, BURST, self.mishaps)

    def failures(self, command: ServeCommand | None = None) -> list[str]:
        numbers = {trial.command.key: trial.number for trial in reversed(self.field.trials)}
        return [
            f"The settings of trial {numbers.get(check.command.key)} failed "
            f"{'the burst' if check.kind == 'burst' else 'a confirmation round'}: {check.outcome.reason}"
            for check in self.checks
            if check.outcome.state != "complete" and (command is None or command.key == check.command.key)
        ]

    def _decide(self, contest: Contest, pool: Sequence[Trial]) -> Verdict:
        finalist, baseline, bridge = contest.finalist, contest.baseline, contest.bridge
        ours, theirs, between = (self._measured(contest, side) for side in (finalist, baseline, bridge))
        if not contest.rounds or len(ours) < contest.rounds:
            seen = Gain(self._ratio(contest.metric, finalist.outcome, baseline.outcome)) if baseline else None
            # The burst follows the first round, on its engine, so a finalist that cannot take it falls early.
            burst_now = ours and not self._burst(finalist.command)
            todo = [self._burst_of(finalist)] if burst_now else contest.round(len(ours)) if contest.rounds else []
            against = (baseline.outcome,) if baseline else ()
            return Verdict(finalist, contest, (finalist.outcome,), against, seen, todo=tuple(todo))
        made, twice = len(ours), self.second_look and contest.rounds > 1
        risk = _FIRST_RISK if twice else _RISK
        if twice and made == 2 * contest.rounds:
            risk = _RISK - _FIRST_RISK
        else:
            ours, theirs, between = (side[: contest.rounds] for side in (ours, theirs, between))
        verdict = Verdict(finalist, contest, ours, theirs, why="best" if finalist.baseline else "baseline unfit")
        if baseline:
            gain = self._gain(contest.metric, ours, theirs, risk)
            flags = self._gain(contest.metric, ours, between, risk) if bridge else None
            load = self._gain(contest.metric, between, theirs, risk) if bridge else None
            verdict = replace(verdict, gain=gain, from_flags=flags, from_load=load)
            if twice and made < 2 * contest.rounds and not gain.significant and gain.ratio > _CLOSE_CALL:
                verdict = replace(verdict, second_look=tuple(contest.round(made)))
            if finalist.live:
                searched = self._ratio(contest.metric, finalist.outcome, baseline.outcome)
                verdict = replace(verdict, live_gap=gain.ratio / searched)
            if gain.significant:
                only_load = flags and load and load.significant and not flags.significant
                if only_load and bridge and bridge in pool and self._within_limits(between):
                    verdict = replace(verdict, winner=bridge, figures=between, why="load")
                else:
                    verdict = replace(verdict, why="gain")
            elif baseline in pool and self._within_limits(theirs):
                verdict = replace(verdict, winner=baseline, figures=theirs, why="no gain")
        burst = self._burst(verdict.winner.command)
        return replace(
            verdict, burst=burst, confirmed=bool(burst), todo=() if burst else (self._burst_of(verdict.winner),)
        )

    def _contest(self, finalist: Trial) -> Contest:
        field = self.field
        ours = [trial for trial in field.measured() if trial.baseline and not self._barred(trial, "round")]
        baseline = bridge = None
        if not finalist.baseline:
            within = [trial for trial in ours if field.rule.excess(trial.outcome) <= 0]
            baseline = field.choose(within) or field.nearest_miss(ours)
        if baseline and baseline.load != finalist.load:
            bridge = next((trial for trial in ours if trial.load == finalist.load), None)
        metrics: list[Metric] = ["throughput", "latency"]
        metric = metrics[field.rule.goal == "latency"]
        if field.rule.goal == "knee" and baseline:
            metric = max(metrics, key=lambda each: self._ratio(each, finalist.outcome, baseline.outcome))
        # With nothing to compare, one round on fresh requests shows that the figures hold.
        rounds = self.rounds if baseline else min(self.rounds, 1)
        # More rounds make a new contest: adding them until a gain is significant would void the interval.
        parts = (
            [side.number if side else None for side in (finalist, baseline, bridge)],
            field.rule,
            rounds,
            self.second_look,
        )
        return Contest(finalist, baseline, bridge, metric, rounds, _digest(*parts))

    def _barred(self, trial: Trial, kind: str | None = None) -> bool:
        for check in self.checks:
            outcome = check.outcome
            if outcome.state == "complete" or kind not in (None, check.kind):
                continue
            alike = check.command.key == trial.command.key or (
                outcome.state == "unsafe" and as_demanding(trial.command, check.command)
            )
            if alike and (check.kind == "burst" or outcome.at_start or trial.load >= check.load):
                return True
        return False

    def _measured(self, contest: Contest, side: Trial | None) -> tuple[Outcome, ...]:
        return tuple(
            check.outcome
            for check in self.checks
            if side and check.contest == contest.key and check.outcome.state == "complete"
            if (check.command.key, check.load) == (side.command.key, side.load)
        )

    def _burst(self, command: ServeCommand) -> Check | None:
        bursts = (check for check in self.checks if check.kind == "burst" and check.command.key == command.key)
        return next((check for check in bursts if check.outcome.state == "complete"), None)

    def _burst_of(self, trial: Trial) -> Check:
        return Check("burst", trial.command, math.ceil(trial.load) if self.weakness(trial) else BURST, PENDING)

    def _within_limits(self, rounds: Sequence[Outcome]) -> bool:
        return not rounds or all(median(map(limit.excess, rounds)) <= 0 for limit in self.field.rule.limits)

    def _gain(self, metric: Metric, ours: Sequence[Outcome], theirs: Sequence[Outcome], risk: float) -> Gain:
        return paired_gain([self._ratio(metric, *pair) for pair in zip(ours, theirs, strict=True)], risk)

    def _ratio(self, metric: Metric, ours: Outcome, theirs: Outcome) -> float:
        if metric == "throughput":
            return max(throughput(ours), 1e-9) / max(throughput(theirs), 1e-9)
        latency = self.field.rule.latency
        return max(latency.of(theirs), 1e-9) / max(latency.of(ours), 1e-9)


def _digest(trials: Sequence[int | None], rule: Rule, rounds: int, second_look: bool) -> str:
    limits = sorted(f"{limit.axis}<={limit.seconds!r}" for limit in rule.limits)
    terms = f"{trials} {rule.goal} {rule.latency} {limits} {rounds}" + (" and a second look" if second_look else "")
    return hashlib.sha256(terms.encode()).hexdigest()[:16]
