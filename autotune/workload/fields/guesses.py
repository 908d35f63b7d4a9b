"""The fields whose roles are plain enough to need no --field, and the best one to suggest where none is."""

from functools import lru_cache
from typing import Any

from autotune.workload.fields import names, paths
from autotune.workload.fields.roles import Source, Sources
from autotune.workload.formats.common import OUTPUT_NAMES
from autotune.workload.row import Row, fold

_CUSTOMARY_UNITS = {"thinktime": "s", "apitime": "s", "arrivedat": "s", "delay": "ms"}
"""As agent traces, Vidur and AIPerf define them."""
_LISTED_OUTPUTS = frozenset(map(fold, OUTPUT_NAMES))
_FEWEST_WORDS = 4
"""A text this long is no id or label."""


@lru_cache(maxsize=256)
def by_name(shape: tuple[str, ...], *, is_mapped: bool) -> Sources:
    """For each role but the content, the outermost field that is named for it beyond doubt."""
    found: Sources = {}
    if _LISTED_OUTPUTS.isdisjoint(map(fold, shape)) and (output := count_path(shape, "output_tokens")):
        found["output_tokens"] = Source(output, is_guess=True)
    # Elsewhere a `start_time` may belong to the text, as in a transcript.
    is_log = is_mapped or "output_tokens" in found or ("usage" in shape and _LISTED_OUTPUTS.isdisjoint(shape))
    for path in shape:
        role = names.role_of(path)
        unit = names.unit_of(path) or _CUSTOMARY_UNITS.get(fold(path))
        if (
            role in ("session", "end")
            or (role in ("think", "duration") and unit)
            or (role == "time" and is_log and names.is_arrival(path))
        ):
            found.setdefault(role, Source(path, unit, is_guess=True))
    return found


@lru_cache(maxsize=256)
def count_path(shape: tuple[str, ...], role: str) -> str | None:
    """The outermost field that counts the tokens of this role, unless it has a rival."""
    found = [path for path in shape if names.role_of(path) == role and names.is_plain_count(path)]
    outermost = [path for path in found if path.count(".") == found[0].count(".")]
    return outermost[0] if len(outermost) == 1 else None


def content(row: Row, shape: tuple[str, ...], *, or_lengths: bool) -> Sources:
    """The row's only chat. Or else its prompt's length, if there is no text that this would leave out."""
    candidates = prompts(row)
    chats = [(role, path) for role, path in candidates if role != "prompt"]
    if len(chats) == 1:
        return {chats[0][0]: Source(chats[0][1])}
    length = count_path(shape, "input_tokens")
    return {"input_tokens": Source(length)} if or_lengths and length and not candidates else {}


def prompts(row: Row, *, named_only: bool = False) -> list[tuple[str, str]]:
    """The roles and paths that may hold what is sent, best first: chats, texts named as prompts, other texts."""
    chats, named, others = [], [], []
    for path, value in paths.walk(row.fields, into_lists=False):
        parent, _, name = path.rpartition(".")
        if _is_chat(value):
            chats.append(("request", parent) if parent and fold(name) == "messages" else ("messages", path))
        elif names.is_prompt(name) and isinstance(value, list) and isinstance(value[0], str):
            named.append(("prompt", f"{path}.0"))
        elif isinstance(value, str) and names.is_prompt(name) and not value.strip().isdecimal():
            named.append(("prompt", path))
        elif isinstance(value, str) and len(value[:200].split()) >= _FEWEST_WORDS and not names.role_of(path):
            others.append((-len(value), path))
    return chats + named + ([] if named_only else [("prompt", path) for _, path in sorted(others)])


def _is_chat(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        return False
    return any(str(Row(turn).get("role", "from")).lower() in ("user", "human") for turn in value)


def remedy(row: Row) -> tuple[str, str] | None:
    """The role and path most likely to make a request of a row that has no known format."""
    if candidates := prompts(row):
        return candidates[0]
    values = dict(paths.walk(row.fields, into_lists=False))
    if length := next((path for path in values if names.role_of(path) == "input_tokens"), None):
        return "input_tokens", length
    texts = [path for path, value in values.items() if isinstance(value, str)]
    return ("prompt", max(texts, key=lambda path: len(values[path]))) if texts else None
