"""Ranks untried points with the engine model, and keeps track of how far that can be trusted."""

import math
import random
from collections.abc import Sequence
from statistics import median

from autotune.predict import Limits
from autotune.replay.load import Load, LoadKind
from autotune.store.records import Trial
from autotune.study.front import Field
from autotune.study.rule import throughput
from autotune.study.twin import Miss, Twin, predicted, predicted_throughput
from autotune.study.volume import Point, hypervolume

# Past this median error on trials that it had not seen, the model ranks no better than Optuna alone.
_POOR = 0.25
_RECENT = 5
_UNTESTED_ERROR = 0.15
_LEAST_ERROR = 0.02
# About two seconds of simulation for each decision.
_SIMULATED_REQUESTS = 250_000
_SHORTLIST_SHARE = 0.9


class Guide:
    def __init__(self, twin: Twin, kind: LoadKind) -> None:
        self._twin, self._kind = twin, kind
        self._fitted: list[Trial] = []
        self.errors: list[float] = []
        """For each trial, the error of the prediction that was made before the model saw it."""

    def learn(self, field: Field) -> None:
        trials = field.measured()
        if len(trials) > len(self._fitted):
            if self._twin.model:
                misses = map(self._twin.miss, trials[len(self._fitted) :])
                self.errors += [(abs(miss.throughput) + abs(miss.latency)) / 2 for miss in misses]
            self._twin.calibrate(trials)
            self._fitted = trials

    @property
    def error(self) -> float:
        return median(self.errors[-_RECENT:]) if len(self.errors) >= 3 else _UNTESTED_ERROR

    @property
    def trusted(self) -> bool:
        return self._twin.model is not None and self.error <= _POOR

    def duration_s(self, trial: Trial) -> float:
        return self._twin.forecast(*self._place(trial)).duration_s

    def shortlist(self, field: Field, candidates: Sequence[Trial]) -> list[Trial]:
        """The candidates that could add most to the front and to the goal, given the benefit of the doubt."""
        places = {id(trial): self._place(trial) for trial in candidates}
        distinct = list(dict.fromkeys(places.values()))
        most = max(32, _SIMULATED_REQUESTS // len(self._twin.slots))
        if len(distinct) > most:
            distinct = random.Random(len(field.trials)).sample(distinct, most)
        known = [(self._place(trial), self._twin.miss(trial)) for trial in self._fitted]
        # A trial that was stopped has no figures, but it settles the matter for others that behave like it.
        settled = {self._place(trial) for trial in field.trials if trial.outcome.state == "stopped"}
        hopes = {place: self._hope(field, place, known) for place in distinct}
        points = [(throughput(trial.outcome), field.latency(trial)) for trial in field.front()]
        worst = 2 * max(latency for _, latency in (*points, *(point for point, _ in hopes.values())))
        area = hypervolume(points, worst)

        def promise(place: tuple[Limits, Load]) -> float:
            point, excess = hopes[place]
            if excess > 0 or place in settled:
                return -1 - max(excess, 0)
            added = hypervolume([*points, point], worst) / area - 1 if area else point[0]
            # Among points that add nothing, those nearest to the front come first.
            behind = max((min(speed / point[0], point[1] / latency) for speed, latency in points if latency), default=1)
            return added + self._goal_gain(field, place[1], point) or -(1 - 1 / max(behind, 1))

        scores = {place: promise(place) for place in distinct}
        best = max(scores.values())
        bar = _SHORTLIST_SHARE * best if best > 0 else best
        return [trial for trial in candidates if scores.get(places[id(trial)], -math.inf) >= bar]

    def _place(self, trial: Trial) -> tuple[Limits, Load]:
        load = Load(self._kind, trial.load)
        return self._twin.limits(trial.command, load), load

    def _hope(
        self, field: Field, place: tuple[Limits, Load], known: Sequence[tuple[tuple[Limits, Load], Miss]]
    ) -> tuple[Point, float]:
        """An optimistic prediction, and its excess over the limits.

        It is corrected by the model's misses nearby, and is the more optimistic the less has been measured there.
        """
        forecast = self._twin.forecast(*place)
        weights = [math.exp(-(_doublings(place, other) ** 2)) for other, _ in known]
        total = 0.5 + sum(weights)
        faster = sum(weight * miss.throughput for weight, (_, miss) in zip(weights, known, strict=True)) / total
        slower = sum(weight * miss.latency for weight, (_, miss) in zip(weights, known, strict=True)) / total
        doubt = max(self.error, _LEAST_ERROR) * math.sqrt(0.5 / total)
        scale = math.exp(slower - doubt)
        point = (
            predicted_throughput(forecast) * math.exp(faster + doubt),
            predicted(forecast, field.rule.latency) * scale,
        )
        excesses = (
            predicted(forecast, each.axis) * math.exp(-2 * doubt) / each.seconds - 1 for each in field.rule.limits
        )
        return (point[0], max(point[1], 1e-9)), max(excesses, default=0)

    def _goal_gain(self, field: Field, load: Load, point: Point) -> float:
        if field.fixed_load not in (None, load.level) or not (best := field.choose(field.feasible())):
            return 0
        speed, latency = point[0] / throughput(best.outcome), field.latency(best) / point[1]
        gain = {"throughput": speed, "latency": latency, "knee": speed * latency}[field.rule.goal]
        return max(0, gain - 1)


def _doublings(first: tuple[Limits, Load], second: tuple[Limits, Load]) -> float:
    def position(limits: Limits, load: Load) -> list[float]:
        chunk = limits.long_prefill_token_threshold or limits.max_num_batched_tokens
        sizes = limits.max_num_seqs, limits.max_num_batched_tokens**0.5, chunk**0.5, load.level
        return [math.log2(size) for size in sizes]

    return math.dist(position(*first), position(*second))
