"""A running server's side doors: health, metrics, models and the tokenizer."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from autotune.errors import InputError

_NAMES = {
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "num_requests_waiting_by_reason": "deferred",
    "kv_cache_usage_perc": "kv_use",
    "num_preemptions_total": "preemptions",
    "prompt_tokens_total": "prompt_tokens",
    "generation_tokens_total": "output_tokens",
    "prefix_cache_queries_total": "cache_queries",
    "prefix_cache_hits_total": "cache_hits",
    "spec_decode_num_drafts_total": "drafts",
    "spec_decode_num_accepted_tokens_per_pos_total": "accepted",
}
# The fields of a request that shape its prompt. The tokenizer's API takes the second kind only as the template's.
_PROMPT_KEYS = (
    *("model", "messages", "prompt", "tools", "chat_template", "chat_template_kwargs", "add_special_tokens"),
    *("add_generation_prompt", "continue_final_message", "mm_processor_kwargs", "media_io_kwargs"),
)
_TEMPLATE_KEYS = ("documents", "reasoning_effort")
_WANTED = tuple(f"vllm:{name}{after}" for name in _NAMES for after in "{ ")


@dataclass(frozen=True)
class Counters:
    running: float = 0
    waiting: float = 0
    deferred: float = 0
    kv_use: float = 0
    preemptions: float = 0
    prompt_tokens: float = 0
    output_tokens: float = 0
    cache_queries: float = 0
    cache_hits: float = 0
    drafts: float = 0
    accepted: tuple[float, ...] = ()
    """By the draft's position."""


def parse_metrics(text: str) -> Counters | None:
    """Sums over the server's engines, except KV use, which is that of the fullest."""
    # Most of the page is histograms, and parsing them would take time from the replay.
    lines = [line for line in text.splitlines() if line.startswith(_WANTED)]
    totals, accepted = dict[str, float](), dict[int, float]()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            name = _NAMES[sample.name.removeprefix("vllm:")]
            if name == "accepted":
                position = int(sample.labels.get("position", 0))
                accepted[position] = accepted.get(position, 0) + sample.value
                continue
            if name == "deferred" and sample.labels.get("reason") != name:
                continue
            before = totals.get(name, 0)
            totals[name] = max(before, sample.value) if name == "kv_use" else before + sample.value
    return Counters(**totals, accepted=tuple(accepted[at] for at in sorted(accepted))) if totals else None


class _StayPut(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the API key to another host."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}), _StayPut)


@dataclass(frozen=True)
class Endpoint:
    url: str
    """Ends in /v1."""
    model: str = ""
    api_key: str | None = field(default=None, repr=False)

    @classmethod
    def at(cls, url: str, option: str, *variables: str) -> "Endpoint":
        """The address that the user gave to `option`, with the key of the first of `variables` that is set."""
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError(
                f"{option} is not a plain address.", f"Write it like http://HOST:PORT, with any key in {variables[0]}."
            )
        key = next(filter(None, map(os.environ.get, variables)), None)
        if key and not (key.isascii() and key.isprintable()):
            raise InputError("The API key holds a character that HTTP cannot carry.", f"Check {variables[0]}.")
        return cls(url.rstrip("/").removesuffix("/v1") + "/v1", api_key=key)

    def fetch(self, path: str, body: object = None, timeout: float = 5) -> tuple[int, bytes]:
        """The status and content at a path from the server's root. Status 0 means no answer."""
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url.removesuffix("/v1") + path, data, headers)
        try:
            with _OPENER.open(request, timeout=timeout) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            error.close()
            return error.code, b""
        except (OSError, ValueError, http.client.HTTPException):
            return 0, b""

    def counters(self) -> Counters | None:
        status, content = self.fetch("/metrics", timeout=2)
        try:
            return parse_metrics(content.decode(errors="replace")) if status == 200 else None
        except ValueError:
            return None

    def models(self) -> list[dict[str, Any]]:
        listed = self._json("/v1/models").get("data")
        return [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []

    def models_among(self, wanted: Iterable[str]) -> list[dict[str, Any]]:
        """A server that loads adapters on demand lists one only after it was asked for it."""
        listed = [model.get("id") for model in self.models()]
        for name in wanted:
            if name not in listed:
                self.count_tokens({"model": name, "prompt": "time"})
        return self.models()

    def context(self) -> int | None:
        """An adapter has that of its base model."""
        models = self.models()
        names = [self.model, *(model.get("parent") for model in models if model.get("id") == self.model)]
        limits = (model.get("max_model_len") for model in models if model.get("id") in names)
        return next((limit for limit in limits if isinstance(limit, int)), None)

    def count_tokens(self, body: dict[str, Any]) -> int | None:
        """The prompt tokens of a request, or None if the server does not say."""
        shown = {key: value for key, value in body.items() if key in _PROMPT_KEYS}
        if variables := {key: body[key] for key in _TEMPLATE_KEYS if key in body}:
            shown["chat_template_kwargs"] = (body.get("chat_template_kwargs") or {}) | variables
        count = self._json("/tokenize", {"model": self.model, **shown}).get("count")
        return count if isinstance(count, int) else None

    def _json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            answer = json.loads(self.fetch(path, body, timeout=60)[1])
        except ValueError:
            return {}
        return answer if isinstance(answer, dict) else {}
