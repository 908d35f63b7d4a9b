"""The confirmation that a study is heading for, and the time that it needs."""

import math
from dataclasses import dataclass, replace

from autotune.core.confirmation import DEFAULT_ROUNDS, Confirmation
from autotune.core.measurement import Attempt, Measurement
from autotune.core.objective import NEAR_BEST
from autotune.core.study import Study
from autotune.engine.live import SEQS
from autotune.estimates.batch import most_sequences
from autotune.estimates.costs import BURST, Costs
from autotune.verdict.finalist import terms_for
from autotune.verdict.front import lead
from autotune.verdict.load_search import needs_long_replay
from autotune.verdict.standing import baseline_point

# Two rounds can prove almost nothing, unless the gain is large.
_FEWEST_ROUNDS = 3
# With this lead, each round is likely to show the gain that ends a confirmation early. Windows need less.
_LIKELY_LARGE, _LIKELY_CLEAR = 1.7, 1.17
# It takes about this many tests to find one highest load.
_TESTS = 3


@dataclass(frozen=True)
class Contest:
    sides: tuple[Attempt, ...]
    """The finalist is the last."""
    launches: int
    """In each round."""
    promise: float | None
    """The finalist's likely lead."""

    def round_s(self, study: Study, costs: Costs) -> float:
        passes_s = sum(costs.job_s(study, replace(side, purpose="round"), launch=False) for side in self.sides)
        return self.launches * costs.launch_s(study) + passes_s

    def seconds(self, study: Study, costs: Costs, rounds: int) -> float:
        finalist = Attempt(command=self.sides[-1].command, load=self.sides[-1].load)
        # With nothing to compare, one round is made.
        seconds = (rounds if len(self.sides) > 1 else 1) * self.round_s(study, costs)
        if self.launches > 1 and study.work and study.work.window_s:
            # The finalist's launch from the search usually serves the first.
            seconds -= costs.launch_s(study)
        seconds += costs.job_s(study, replace(finalist, purpose="burst", load=BURST), launch=False)
        if study.spec.objective.wants_max_load and study.fixed_load:
            test_s = costs.job_s(study, replace(finalist, purpose="headroom"), launch=False)
            seconds += min(len(self.sides), 2) * (_TESTS * test_s + costs.launch_s(study))
        elif study.fixed_load:
            faster = [load for load in study.loads if load > study.fixed_load]
            # Where speeds are searched, it is an even chance that a higher one is sustained, and needs its test.
            speeds, chance = (faster[:1], 0.5) if study.work and study.work.ladder else (faster[-1:], 1)
            if needs_long_replay(study):
                speeds, chance = speeds or [study.fixed_load], 1
            tests = (replace(finalist, purpose="headroom", load=speed) for speed in speeds)
            seconds += chance * sum(costs.job_s(study, test, launch=True) for test in tests)
        return seconds

    def likely_rounds(self, study: Study, most: int) -> int:
        enough = _LIKELY_CLEAR if study.work and study.work.window_s else _LIKELY_LARGE
        is_large = study.spec.interim_analyses and most == DEFAULT_ROUNDS and (self.promise or 1) > enough
        return 2 if is_large else most

    def rounds_within(self, study: Study, costs: Costs, seconds: float) -> int:
        """The most rounds that the options allow and that are likely to finish in this time. 0 if none are."""
        spec = study.spec
        choices = range(DEFAULT_ROUNDS, _FEWEST_ROUNDS - 1, -1) if spec.interim_analyses else [spec.rounds]
        if math.isinf(seconds):
            return choices[0]
        fitting = (n for n in choices if n and self.seconds(study, costs, self.likely_rounds(study, n)) <= seconds)
        return next(fitting, 0)


def contest_of(study: Study, terms: Confirmation) -> Contest:
    sides = tuple(study.trials[side] for side in terms.sides)
    promise = min((lead(study, sides[-1], study.trials[rival])[1] for rival in terms.rivals), default=None)
    return Contest(sides, len({side.command.key for side in sides}), promise)


def contest_for(study: Study, finalist: Measurement) -> Contest:
    return contest_of(study, terms_for(study, finalist, 1))


def foreseen_contest(study: Study, baseline: Attempt, finalist: Attempt, promise: float) -> Contest:
    if promise < 1 + NEAR_BEST:
        return Contest((baseline,), 1, None)
    if finalist.baseline:
        return Contest((baseline, finalist), 1, promise)
    has_room = baseline.load < most_sequences(study, baseline.command)
    control = [replace(baseline, load=finalist.load)] * (finalist.load > baseline.load and has_room)
    return Contest((baseline, *control, finalist), 2, promise)


def open_contest(study: Study, costs: Costs) -> Contest:
    """Before there is a finalist: with one that is like the baseline, and the promise of the largest batch."""
    load = study.fixed_load or (point.load if (point := baseline_point(study)) else max(study.loads, default=1))
    own, promise = Attempt(command=study.spec.baseline, load=load), None
    if study.work and SEQS in study.work.space:
        top = replace(own, load=study.fixed_load or study.loads[-1])
        promise = costs.rough_lead(
            study, replace(top, command=study.command_for({SEQS: study.work.space[SEQS][-1]})), top
        )
    return Contest((own, own), 2, promise)
