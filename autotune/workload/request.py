"""The plain values that leave the workload layer."""

from dataclasses import dataclass, field
from typing import Any

BLOCK_TOKENS = 512
"""Tokens behind each id in `Request.prefix_blocks`, as Mooncake's traces define them."""

Message = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Request:
    """One request. It has exactly one of `messages`, `prompt` and `input_tokens`."""

    line: int
    """Its line in the file, or its row number where the file has no lines."""
    index: int
    """Its position among the workload's requests."""
    messages: list[Message] | None = None
    prompt: str | list[int] | None = None
    """Raw text or token ids, for /v1/completions."""
    input_tokens: int | None = None
    """The prompt's length, where the text is not known."""
    prefix_blocks: tuple[int, ...] = ()
    """Requests whose ids begin alike share those blocks of their prompts."""
    output_tokens: int | None = None
    """The length of the answer that it got."""
    max_tokens: int | None = None
    """The bound that its sender put on the answer."""
    arrival: float | None = None
    """Seconds after the first request."""
    params: dict[str, Any] = field(default_factory=dict)
    """Every other field of its body that is the engine's business: tools, sampling, `n`, `cache_salt` and so on."""
    model: str | None = None
    """The model or LoRA adapter that its row names."""
    size: int = 0
    """Prompt tokens: `input_tokens`, or else an estimate made without a tokenizer. At most `truncate_prompt_tokens`."""
    block_tokens: int = BLOCK_TOKENS
    """Tokens behind each of `prefix_blocks`."""
    session: int | None = None
    """The index of its session's first request. None for a lone request."""
    after: tuple[int, ...] = ()
    """The indices of the turns of its session whose answers it waits for."""
    think_s: float = 0
    """Its pause after the last of those, or after its session's start if there are none."""


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file where its content does not."""

    template: str | None = None
    encoding: str | None = None
    time_unit: str | None = None
    format: str | None = None
    fields: tuple[str, ...] = ()
    """Each is ROLE=PATH."""
    sessions: bool | None = None
    """Whether turns are linked into sessions. None leaves that to the file."""
    system: str | None = None
    extra_body: str | None = None
    """A JSON object of fields for every request."""
    with_failed: bool = False
    """Whether a log's failed calls are requests too."""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A row that did not become a request."""

    line: int
    reason: str


@dataclass(frozen=True, slots=True)
class FileRow:
    number: int
    """Its place among the rows, from 1."""
    line: int
    fields: dict[str, Any]
    request: Request | None
    problem: str
    """Why it has no request."""
