"""Reads a server's own /metrics."""

import math
import re
import time

from prometheus_client.parser import text_string_to_metric_families

from autotune.engine.endpoint import Endpoint
from autotune.errors import InputError
from autotune.monitor.series import INFOS, LEVELS, PREFIX, RUNNING, TOTALS, Replica, Series, short_name

_WANTED = re.compile(rf"^{PREFIX}(?:{'|'.join((*LEVELS, *TOTALS, *INFOS))})[{{ ].*", re.MULTILINE)


class Scraper:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._address = endpoint, endpoint.url.removesuffix("/v1")
        self._series: dict[tuple[str, frozenset[tuple[str, str]]], Series] = {}

    @property
    def replica(self) -> Replica:
        return Replica(self._address, list(self._series.values()))

    def scrape(self) -> InputError | None:
        """Returns why it got nothing, if it did not."""
        status, content = self._endpoint.fetch("/metrics")
        now, page = time.time(), content.decode(errors="replace")
        try:
            families = list(text_string_to_metric_families("\n".join(_WANTED.findall(page))))
        except ValueError:
            families = []
        samples = [each for family in families for each in family.samples if math.isfinite(each.value)]
        if not any(short_name(each.name) == RUNNING for each in samples):
            return self._problem(status, page)
        for each in samples:
            name = short_name(each.name)
            series = self._series.setdefault((name, frozenset(each.labels.items())), Series(name, each.labels))
            series.times.append(now)
            series.values.append(float(each.value))
        return None

    def keep_only(self, seconds: float) -> None:
        self._series = {key: each.since(time.time() - seconds) for key, each in self._series.items()}

    def _problem(self, status: int, page: str) -> InputError:
        if not status:
            return InputError(f"Nothing answers at {self._address}.", "Check --url, or your `kubectl port-forward`.")
        if status in (401, 403):
            return InputError(
                f"{self._address} refuses the request (HTTP {status}).", "Export its key as VLLM_API_KEY."
            )
        if "prometheus_build_info" in page:
            return InputError(f"{self._address} is a Prometheus, and no vLLM.", "Give it to --prometheus.")
        return InputError(
            f"{self._address}/metrics has no metrics of a vLLM engine (HTTP {status}).",
            "Name the engine's own port, and not a router's. It must not have --disable-log-stats.",
        )
