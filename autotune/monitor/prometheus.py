"""Reads vLLM's metrics of a past range from Prometheus."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from autotune.engine.endpoint import Endpoint
from autotune.errors import InputError
from autotune.monitor.series import ADAPTERS, CACHE_CONFIG, LEVELS, PREFIX, RUNNING, TOTALS, Replica, Series, short_name

# Prometheus refuses more than 11,000 points a series.
_MOST_LEVELS, _MOST_TOTALS = 10_000, 300
_USUAL_INTERVAL_S = 15
_IDENTITY = ("cluster", "namespace", "pod", "instance")
_TIMEOUT_S = 120


@dataclass(frozen=True)
class Prometheus:
    endpoint: Endpoint
    selector: str = ""

    def replicas(self, start: float, end: float) -> list[Replica]:
        """Empty if it has nothing of that range."""
        levels = list(self._series(LEVELS, self.selector, start, end, _MOST_LEVELS))
        found: dict[str, list[Series]] = defaultdict(list)
        for each in levels:
            found[_replica_of(each)].append(each)
        if not (running := [each for each in levels if each.name == RUNNING]):
            return []
        _require_one_service(running)
        # The infos have no label for the model, which the selector may ask for.
        instances = json.dumps("|".join({_literally(each.labels.get("instance", "")) for each in running}))
        for names, selector, most in (
            (TOTALS, self.selector, _MOST_TOTALS),
            ([CACHE_CONFIG], f"instance=~{instances}", _MOST_TOTALS),
            ([ADAPTERS], f"instance=~{instances}", _MOST_LEVELS),
        ):
            for each in self._series(names, selector, start, end, most):
                found.get(_replica_of(each), []).append(each)
        return [Replica(name, series) for name, series in sorted(found.items())]

    def _series(self, names: Sequence[str], selector: str, start: float, end: float, most: int) -> Iterator[Series]:
        """A short range comes sample by sample. Steps of whole minutes each hold the same number of scrapes."""
        matchers = [f'__name__=~"{PREFIX}({"|".join(names)})"', selector.strip().removeprefix("{").removesuffix("}")]
        query, seconds = "{" + ",".join(filter(None, matchers)) + "}", math.ceil(end - start)
        if seconds <= most * _USUAL_INTERVAL_S:
            results = self._ask("query", query=f"{query}[{seconds}s]", time=end)
        else:
            results = self._ask(
                "query_range", query=query, start=start, end=end, step=60 * math.ceil(seconds / most / 60)
            )
        for labels, samples in results:
            if finite := [(time, value) for time, value in samples if math.isfinite(value)]:
                yield Series(short_name(labels["__name__"]), labels, *map(list, zip(*finite, strict=True)))

    def _ask(self, route: str, **parameters: object) -> list[tuple[dict[str, str], list[tuple[float, float]]]]:
        status, content = self.endpoint.fetch(f"/api/v1/{route}?{urlencode(parameters)}", timeout=_TIMEOUT_S)
        try:
            results: list[Any] = json.loads(content)["data"]["result"]
            return [
                (each["metric"], [(float(time), float(value)) for time, value in each["values"]]) for each in results
            ]
        except (ValueError, LookupError, TypeError):
            raise self._problem(status) from None

    def _problem(self, status: int) -> InputError:
        address = self.endpoint.url.removesuffix("/v1")
        if not status:
            return InputError(f"Nothing answers at {address}.", "Check --prometheus, or your `kubectl port-forward`.")
        if status in (401, 403):
            return InputError(f"{address} refuses the request (HTTP {status}).", "Export a token as PROMETHEUS_TOKEN.")
        if status == 400 and self.selector:
            return InputError("Prometheus cannot read --selector.", """Write it like 'namespace="chat",app="llm"'.""")
        if status in (422, 503):
            return InputError(f"{address} gave up on the query (HTTP {status}).", "Shorten --for, or add a --selector.")
        return InputError(
            f"{address} does not answer as a Prometheus does (HTTP {status}).",
            "Give the address before /api/v1/query. A vLLM's own address goes to --url.",
        )


def _literally(text: str) -> str:
    return rf"\Q{text}\E"


def _replica_of(series: Series) -> str:
    return "/".join(series.labels[name] for name in _IDENTITY if name in series.labels) or "the server"


def _require_one_service(running: Sequence[Series]) -> None:
    """Two jobs that scrape one replica would count its requests twice."""
    jobs = defaultdict(set)
    for each in running:
        jobs[_replica_of(each)].add(each.labels.get("job", ""))
    kinds = {name: {each.labels.get(name, "") for each in running} for name in ("model_name", "namespace")}
    for name, values in (kinds | {"job": max(jobs.values(), key=len)}).items():
        if len(values) > 1:
            first, *_ = listed = sorted(values)
            raise InputError(
                f"The metrics have more than one {name}: {', '.join(listed[:8])}.",
                f"Choose one, as with --selector '{name}={json.dumps(first)}'.",
            )
