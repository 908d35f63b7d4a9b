"""The settings to search: a finite list of values for each flag."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence

from autotune.engine.command import UNSET, Flag, Settings, Value, is_variable, parse_value, same, spelt, to_number
from autotune.engine.flags import Catalogue, problem_with
from autotune.engine.harmless import is_harmless_choice
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.rules import UNTUNABLE
from autotune.engine.spelling import flag_name
from autotune.errors import InputError

Space = dict[str, tuple[Value, ...]]

_EXAMPLE = "Write it like max-num-seqs=4,16,64 or max-num-batched-tokens=256..8192."
_RANGE_STEPS = 8


def parse_space(tune: Mapping[str, str | Sequence[Value]] | Sequence[str], catalogue: Catalogue | None) -> Space:
    """With no catalogue, the flags are not checked."""
    pairs = list(tune.items()) if isinstance(tune, Mapping) else [text.partition("=")[::2] for text in tune]
    space: Space = {}
    for written, given in pairs:
        name = written.strip() if is_variable(written.strip()) else flag_name(written.strip())
        if reason := UNTUNABLE.get(name.partition(".")[0]):
            raise InputError(f"{name} is never tuned: {reason}.", "Set it in the baseline command instead.")
        if not given:
            raise InputError(f"--tune {written} gives no values.", _EXAMPLE)
        if name in space:
            raise InputError(f"--tune names {name} twice.", "List all its values at once.")
        values = _values(given, name) if isinstance(given, str) else list(given)
        if not all(is_harmless_choice(name, str(value)) for value in values):
            raise InputError(
                f"--tune {name} may hold a secret, which would be stored.",
                "Tune numbers, switches or plain words, and set any other value in the baseline.",
            )
        if "." in name:
            values = [json.dumps(value) if isinstance(value, bool) else value for value in values]
        if is_variable(name):
            values = [int(value) if isinstance(value, bool) else value for value in values]
        elif catalogue is not None:
            for value in values:
                problem = problem_with(Flag.of(name, value), catalogue)
                if problem and not (value == UNSET and name.partition(".")[0] in catalogue):
                    raise problem
        unique = [value for at, value in enumerate(values) if not any(same(value, seen) for seen in values[:at])]
        space[name] = tuple(sorted(unique, key=lambda value: to_number(value) or 0) if is_ordered(unique) else unique)
    return space


def _values(text: str, name: str) -> list[Value]:
    if ends := re.fullmatch(r"\s*([\d.]*\d\w?)\s*\.\.\s*([\d.]*\d\w?)\s*", text):
        low, high = (to_number(parse_value(end)) for end in ends.groups())
        if low is None or high is None or low > high:
            raise InputError(f"--tune {name}={text} is not a range from a low number to a high one.", _EXAMPLE)
        return _spread(low, high)
    # Commas inside JSON values do not separate them.
    parts, depth = [""], 0
    for character in text:
        depth += (character in "{[") - (character in "}]")
        if character == "," and not depth:
            parts.append("")
        else:
            parts[-1] += character
    if not all(part.strip() for part in parts):
        raise InputError(f"--tune {name} has an empty value.", _EXAMPLE)
    switches = {"true": True, "false": False}
    return [switches.get(part.strip().lower(), parse_value(part.strip())) for part in parts]


def _spread(low: float, high: float) -> list[Value]:
    """Both ends and values between: doublings across a wide range, equal steps across a narrow one."""
    whole = isinstance(low, int) and isinstance(high, int)
    if whole and high - low <= _RANGE_STEPS:
        return list(range(int(low), int(high) + 1))
    if whole and high >= 4 * low:
        # From zero, only the top doublings differ in effect.
        first = low or high / 2**_RANGE_STEPS
        return [low, *(power for power in doublings(first, high) if low < power < high), high]
    steps = (low + (high - low) * step / _RANGE_STEPS for step in range(_RANGE_STEPS + 1))
    return [round(value) if whole else round(value, 6) for value in steps]


def doublings(low: float, high: float) -> list[int]:
    """The powers of two from the first at or above `low` to the first at or above `high`."""
    first, last = (math.ceil(math.log2(max(end, 1))) for end in (low, high))
    return [2**power for power in range(min(first, last), last + 1)]


def default_space(in_flight: tuple[float, float], prompt_tokens: float, kv_sequences: float | None) -> Space:
    """Batch limits that can matter at these loads: none far past what the KV cache or the client can fill."""
    most = min(in_flight[1], kv_sequences or math.inf, 1024)
    seqs = doublings(min(in_flight[0], most / 4), most)[-6:]
    tokens = doublings(max(128, min(prompt_tokens / 4, 1024)), min(max(512, most * prompt_tokens), 32768))[-6:]
    return {SEQS: tuple(seqs), TOKENS: tuple(tokens)}


def is_ordered(values: Sequence[Value]) -> bool:
    return all(to_number(value) is not None for value in values)


def size(space: Space) -> int:
    return math.prod(len(values) for values in space.values())


def every_setting(space: Space) -> Iterator[Settings]:
    """The least demanding first."""
    return (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))


def describe_space(space: Space) -> list[str]:
    return [
        f"{name} = "
        + ", ".join(json.dumps(value) if isinstance(value, bool) else str(spelt(name, value)) for value in values)
        for name, values in space.items()
    ]
