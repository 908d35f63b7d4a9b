"""Predicts untried points with the engine model, corrected by its misses on the trials nearby."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt, Measurement
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.engine.rules import speculates
from autotune.planner.capacity import engine_kind
from autotune.planner.search.model import EngineModel, Place, place_of, predicted
from autotune.predict import Forecast
from autotune.replay.throughput import Floats
from autotune.runner.sizing import probed_sequences

# Past this median error on trials that it had not seen, the model ranks no better than Optuna alone.
_POOR = 0.25
_TESTS, _RECENT = 3, 5
# The model is fitted to the first three trials, and again whenever their number has doubled, unless it had them right.
_FIRST_FIT, _MOST_FITTED, _RIGHT = 3, 6, 0.04
# How far its misses differ from place to place before any is known: for throughput, and for a latency.
_FIRST_DOUBT, _FIRST_LATENCY_DOUBT, _LARGEST_MISS = 0.05, 0.1, 0.7
# Misses are alike within about this many doublings. In their variance: what all places share, and one trial's noise.
_REACH, _SHARED, _NOISE = 1.2, 4, 0.1
# How much a doubling of each of a place's sizes matters. Its cache only tells it apart. Drafting sets it far off.
_SCALES = (1, 0.25, 0.25, 1, 1e-3, 15, 0.4)
# Under a goal of throughput, half the latency is worth about 2% of it.
_LATENCY_WEIGHT = 0.03
_BEHIND = 10
# What missing a limit costs a merit: more than any place can make up for.
_INFEASIBLE = 100


@dataclass(frozen=True)
class Prospect:
    """Merits are logarithms, and the more the better."""

    trial: Attempt
    likely: float
    hope: float
    """With the benefit of the doubt."""
    settled: bool
    """Whether a trial that the engine would run in just the same way has been made."""

    @property
    def is_feasible(self) -> bool:
        return self.hope > -_INFEASIBLE / 2


def merit(study: Study, trial: Measurement) -> float:
    own = float(_weights(study) @ np.log([trial.result.throughput, study.latency(trial.result)]))
    if study.seeks_capacity:
        own -= math.log(trial.result.strain(study.spec.objective))
    return own if study.is_feasible(trial) else own - _INFEASIBLE


def wants_probes(study: Study, trial: Attempt) -> bool:
    """In a study that probes at all: whether the trial's launch can show a much larger batch than its kind has."""
    shown = max((probe.sequences for each in _probed(study, trial.command) for probe in each.probes), default=0)
    if speculates(trial.command):
        # Filler would be drafted unlike any text.
        return False
    return bool(study.probed) and probed_sequences(trial, study.spec.load_kind) > 2 * shown


class Surrogate:
    """Each model is a function of the study alone, so a resumed study trusts it as an unbroken one would.

    A model serves the commands that differ from `command` only in their batch limits and their drafting.
    """

    def __init__(self) -> None:
        self._models: dict[object, EngineModel] = {}

    def knows(self, study: Study, command: ServeCommand) -> bool:
        """It knows no think times, and no cache that forgets."""
        return bool(study.work and not study.has_sessions and (_trials(study, command) or _probed(study, command)))

    def is_trusted(self, study: Study, command: ServeCommand) -> bool:
        return len(errors := self._errors(study, command)) < _TESTS or median(errors) <= _POOR

    def can_judge(self, study: Study, command: ServeCommand) -> bool:
        """Whether it knows the parts of a step well enough to pass a drafter over unseen."""
        return bool(_probed(study, command)) and not study.has_sessions and self.is_trusted(study, command)

    def is_tested(self, study: Study, command: ServeCommand) -> bool:
        """Whether it has predicted trials that it had not seen. Probes are so unlike trials that one tells."""
        return len(self._errors(study, command)) >= (1 if _probed(study, command) else _TESTS)

    def prospects(self, study: Study, candidates: Sequence[Attempt], rival: Measurement | None) -> list[Prospect]:
        """The doubt is about the difference from `rival`, so it is small near that."""
        command, slos = candidates[0].command, study.spec.objective.slos
        trials = _trials(study, command)
        model = self._model(study, command, len(trials))

        def survey(among: Sequence[Attempt]) -> tuple[Floats, Floats]:
            places = [place_of(study, each) for each in among]
            rows = [(_position(place, model.forecast(*place)), _figures(study, model, place)) for place in places]
            return np.array([row[0] for row in rows]).reshape(-1, len(_SCALES)), np.array([row[1] for row in rows])

        known, theirs = survey(trials)
        unknown, figures = survey(candidates)
        misses = np.array([_measured(study, each) for each in trials]) - theirs if trials else figures[:0]
        misses = np.nan_to_num(misses).clip(-_LARGEST_MISS, _LARGEST_MISS)
        anchor = known[trials.index(rival)] if rival in trials else None
        corrections, doubts = _corrected(known, misses, unknown, anchor)
        figures = figures + corrections

        weights = _weights(study)
        likely, doubt = figures[:, :2] @ weights, doubts[:, :2] @ np.abs(weights)
        over = np.nan_to_num(figures[:, 2:] - np.log([slo.seconds for slo in slos]), nan=-1)
        if study.seeks_capacity:
            tightest = over.argmax(axis=1)[:, None]
            likely, doubt = likely - over.max(axis=1), np.take_along_axis(doubts[:, 2:], tightest, axis=1)[:, 0]

        def shortfall(excess: Floats) -> Floats:
            worst = excess.max(axis=1, initial=-1)
            return np.where(worst > 0, _INFEASIBLE * (1 + worst), 0)

        # A trial that was stopped settles the matter too.
        ran = [each for each in study.counted if each.state in ("complete", "stopped") and each.launch is not None]
        settled = {
            tuple(row) for row in survey([each for each in ran if engine_kind(each.command) == engine_kind(command)])[0]
        }
        return [
            Prospect(trial, float(low), float(high), tuple(position) in settled)
            for trial, low, high, position in zip(
                candidates,
                likely - shortfall(over),
                likely + doubt - shortfall(over - 2 * doubts[:, 2:]),
                unknown,
                strict=True,
            )
        ]

    def _errors(self, study: Study, command: ServeCommand) -> list[float]:
        """On the latest trials, each predicted by a model that had not seen it."""
        trials = _trials(study, command)
        unseen = range(0 if _probed(study, command) else _FIRST_FIT, len(trials))[-_RECENT:]
        misses = (self._model(study, command, at).miss(study, trials[at]) for at in unseen)
        return [(abs(miss.throughput) + abs(miss.latency)) / 2 for miss in misses]

    def _model(self, study: Study, command: ServeCommand, seen: int) -> EngineModel:
        """The latest of those that are fitted to the probes, and to no more than the first `seen` trials."""
        probed = _probed(study, command)
        size = _FIRST_FIT << ((seen // _FIRST_FIT).bit_length() - 1) if seen >= _FIRST_FIT else 0 if probed else seen
        trials = _trials(study, command)[:size]
        fitted = trials[:: math.ceil(size / _MOST_FITTED) or 1]
        key = (*(each.number for each in probed), *((each.number, place_of(study, each)) for each in fitted))
        if key not in self._models:
            start = self._model(study, command, size // 2) if size > _FIRST_FIT or (size and probed) else None
            if start and probed and all(abs(start.miss(study, each).throughput) < _RIGHT for each in trials):
                self._models[key] = start
            else:
                self._models[key] = EngineModel(study, fitted, probed, start)
        return self._models[key]


def _trials(study: Study, command: ServeCommand) -> list[Measurement]:
    """A window that fell behind shows only the start of a backlog, so its latency is no long job's."""
    own = engine_kind(command)
    kin = (trial for trial in study.measured if engine_kind(trial.command) == own)
    return [trial for trial in kin if not (trial.result.window and trial.result.metrics.kept_up is False)]


def _probed(study: Study, command: ServeCommand) -> list[LaunchRecord]:
    """The first launch, and each later one that has shown a larger batch."""
    own, largest, launches = engine_kind(command), 0, []
    for launch in study.probed:
        batch = max(probe.sequences for probe in launch.probes)
        if batch > largest and engine_kind(launch.command) == own:
            largest = batch
            launches.append(launch)
    return launches


def _weights(study: Study) -> Floats:
    """Of the logarithms of throughput and latency."""
    weights = {"throughput": (1, -_LATENCY_WEIGHT), "latency": (0, -1), "knee": (1, -1)}
    # Capacity goes by the limits. At one load, only a server that falls behind has less throughput.
    weights["capacity"] = (_BEHIND, 0)
    return np.array(weights[study.spec.objective.goal], float)


def _figures(study: Study, model: EngineModel, place: Place) -> Floats:
    """The logarithms of throughput, latency and each limit's figure."""
    forecast = model.forecast(*place)
    limited = (predicted(forecast, slo.axis) or math.nan for slo in study.spec.objective.slos)
    return np.log([forecast.long_job_tokens_per_s, model.latency(forecast), *limited])


def _measured(study: Study, trial: Measurement) -> Floats:
    limited = (trial.result.figure(slo.axis) or math.nan for slo in study.spec.objective.slos)
    return np.log([trial.result.throughput, study.latency(trial.result), *limited])


def _position(place: Place, forecast: Forecast) -> Floats:
    """In doublings of what the engine would reach, so that a limit which never binds makes no difference."""
    limits, load = place
    chunk = min(limits.long_prefill_token_threshold or math.inf, forecast.largest_step)
    cache = limits.kv_tokens if limits.kv_tokens and forecast.peak_kv_use > 0.9 else None
    queue = load.level**0.1 if load.kind == "concurrency" else load.level
    drafts = 1 + limits.drafting.drafts
    return (
        np.log2([forecast.peak_running, forecast.largest_step, chunk, queue, cache or 1, min(drafts, 1.1), drafts])
        * _SCALES
    )


def _corrected(known: Floats, misses: Floats, unknown: Floats, anchor: Floats | None) -> tuple[Floats, Floats]:
    """A Gaussian process over the misses: their likely size at the unknown places, and its standard deviation."""

    def alike(first: Floats, second: Floats) -> Floats:
        distances = ((first[:, None] - second[None]) ** 2).sum(axis=2)
        return np.asarray(_SHARED + np.exp(-distances / (2 * _REACH**2)))

    first_doubts = np.array([_FIRST_DOUBT, *[_FIRST_LATENCY_DOUBT] * (misses.shape[1] - 1)])
    scatter = ((misses - misses.mean(axis=0)) ** 2).sum(axis=0) if len(misses) else 0
    sizes = np.sqrt((first_doubts**2 + scatter) / max(len(misses), 1))
    inverse, links = np.linalg.inv(alike(known, known) + _NOISE * np.eye(len(known))), alike(unknown, known)
    variance, differences = np.ones(len(unknown)) + (_SHARED if len(known) else 0), links
    if anchor is not None:
        variance = 2 * (1 + _SHARED - alike(unknown, anchor[None])[:, 0])
        differences = links - alike(anchor[None], known)
    variance = variance - ((differences @ inverse) * differences).sum(axis=1)
    return links @ inverse @ misses, np.sqrt(variance.clip(0))[:, None] * sizes
