"""Measurements and gains in a few words."""

from collections.abc import Sequence
from statistics import geometric_mean

from autotune.core.gain import Gain
from autotune.core.measurement import Measurement
from autotune.core.objective import Axis, Metric
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.command import describe_settings
from autotune.units import format_duration
from autotune.verdict.edge import holds


def settings_of(study: Study, measurement: Measurement) -> str:
    settings = measurement.settings if measurement.purpose == "trial" else study.changes(measurement.command)
    return "baseline" if measurement.baseline else describe_settings(settings)


def point(study: Study, results: Sequence[Result]) -> tuple[float, float]:
    """Throughput and latency over the results. Geometric means, so that they agree with a gain's ratio."""
    return geometric_mean(each.throughput for each in results), geometric_mean(map(study.latency, results))


def figures(study: Study, results: Sequence[Result]) -> str:
    objective, parts = study.spec.objective, [f"{point(study, results)[0]:,.1f} tokens/s"]
    for axis in dict.fromkeys([objective.latency, *(slo.axis for slo in objective.slos)]):
        if seen := [each.latency(axis) for each in results if each.figure(axis) is not None]:
            projected = "projected " * any(each.projects(axis) for each in results)
            parts.append(f"{projected}{axis} {format_duration(geometric_mean(seen))}")
    return ", ".join(parts)


def axis_name(study: Study, axis: Axis | None = None, in_words: bool = False) -> str:
    """By default the front's latency."""
    axis = axis or study.spec.objective.latency
    return "projected " * study.projects(axis) + (axis.words if in_words else str(axis))


def result_line(study: Study, measurement: Measurement) -> str:
    failure, settings = measurement.failure, settings_of(study, measurement)
    ending = failure and f"{failure.state}. {failure.reason}"
    if measurement.purpose == "burst":
        return f"Burst of {measurement.load} at once, {settings}: {ending or 'survived'}"
    title = f"Trial {measurement.number}" if measurement.purpose == "trial" else measurement.title
    load = "" if failure and failure.at_start else f", {study.load_of(measurement.load)}"
    every = (*_edge_marks(study, measurement), *drift_marks(study, measurement), *marks(measurement))
    remarks = "".join(f" ({mark})" for mark in every)
    return f"{title}, {settings}{load}: {ending or figures(study, [measurement.result]) + remarks}"


def _edge_marks(study: Study, measurement: Measurement) -> list[str]:
    if measurement.purpose == "headroom":
        return ["sustained" if holds(study, measurement) else "not sustained with room to spare"]
    over = not measurement.failure and measurement.result.strain(study.spec.objective) > 1
    return ["over the limits"] * over


def drift_marks(study: Study, measurement: Measurement) -> list[str]:
    if not (result := measurement.observed) or not result.drift:
        return []
    return [f"drift {result.drift.net:.1%}{', too much' if result.drift.net > study.spec.objective.max_drift else ''}"]


def marks(measurement: Measurement) -> list[str]:
    """What qualifies a measurement."""
    return ["live"] * measurement.live + (result_marks(measurement.observed) if measurement.observed else [])


def result_marks(result: Result) -> list[str]:
    found = {
        "client-limited": result.metrics.client_limited,
        "buffered": result.metrics.buffered,
        "fell behind": result.metrics.kept_up is False,
        "throttled": result.gpu and result.gpu.throttled,
        "GPU shared": result.gpu and result.gpu.shared,
        "machine shared": result.machine_shared,
        "paused": result.paused_s,
        "compiled kernels": result.compiled,
        "dropped requests": result.metrics.failed and result.metrics.completed,
    }
    return [mark for mark, applies in found.items() if applies]


def metric_name(study: Study, metric: Metric) -> str:
    return "throughput" if metric == "throughput" else axis_name(study, in_words=True)


def percent(ratio: float, metric: Metric) -> str:
    """For latency a gain is a fall."""
    share = (ratio if metric == "throughput" else 1 / ratio) - 1
    return f"{share:+.1%}" if abs(share) < 0.0995 or share < -0.99 else f"{share:+,.0%}"


def change(gain: Gain, metric: Metric) -> str:
    """Like `+18% (95% interval +12% to +25%)`."""
    if gain.low is None or gain.high is None:
        return percent(gain.ratio, metric)
    low, high = (percent(end, metric) for end in sorted((gain.low, gain.high), reverse=metric == "latency"))
    return f"{percent(gain.ratio, metric)} ({100 * gain.confidence:g}% interval {low} to {high})"
