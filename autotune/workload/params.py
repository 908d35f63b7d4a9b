"""The fields of a request that change the engine's work. Only those named here are ever kept."""

import math
from typing import Any

from autotune.workload.jsontext import structure
from autotune.workload.row import Broken, Row, describe, fold, is_blank, quote

_FRACTIONS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "length_penalty",
)
_INTEGERS = ("top_k", "top_logprobs", "prompt_logprobs", "seed", "n")
_OBJECTS = (
    "response_format",
    "chat_template_kwargs",
    "structured_outputs",
    "logit_bias",
    "mm_processor_kwargs",
)
_OTHERS = (
    "tool_choice",
    "parallel_tool_calls",
    "stop",
    "stop_token_ids",
    "bad_words",
    "logprobs",
    "reasoning_effort",
    "thinking_token_budget",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "add_generation_prompt",
    "continue_final_message",
)
NAMES = ("tools", *_FRACTIONS, *_INTEGERS, *_OBJECTS, *_OTHERS)
BOUNDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_BY_FOLDED_NAME = {fold(name): name for name in NAMES}


def read_params(row: Row) -> dict[str, Any]:
    params = read_params(Row(structure(row, "extra_body", dict))) if "extrabody" in row.folded else {}
    for folded, value in row.folded.items():
        name = _BY_FOLDED_NAME.get(folded)
        if name is None or value is None or value == "":
            continue
        if name == "tools":
            value = [_tool(tool) for tool in structure(row, name, list)] or None
        elif name == "tool_choice":
            value = _tool_choice(value)
        elif name in _OBJECTS:
            value = structure(row, name, dict) or None
        elif name not in _OTHERS:
            value = None if is_blank(value) else _number(name, value)
        if value is not None:
            params[name] = value
    return params


def _tool(tool: object) -> dict[str, Any]:
    """Data sets and the Responses API list bare functions; the chat API wants each one wrapped."""
    if not isinstance(tool, dict):
        raise Broken(f"one of `tools` is {describe(tool)}, not an object")
    if "name" not in tool:
        return tool
    function = {name: tool[name] for name in ("name", "description", "parameters", "strict") if name in tool}
    if "input_schema" in tool:
        function.setdefault("parameters", tool["input_schema"])
    return {"type": "function", "function": function}


def _tool_choice(choice: Any) -> Any:
    """Anthropic's API has an object for each choice, and other words for two of them."""
    kind = choice.get("type") if isinstance(choice, dict) else None
    if kind == "tool":
        return {"type": "function", "function": {"name": choice.get("name")}}
    return "required" if kind == "any" else kind if kind in ("auto", "none") else choice


def _number(name: str, value: Any) -> float:
    if name in _INTEGERS and type(value) is int:
        return value
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (name in _INTEGERS and not number.is_integer()):
        raise Broken(
            f"`{name}` is {quote(value)}, not a {'whole ' if name in _INTEGERS else ''}number",
            "Correct it, or rename the field if it is not a sampling parameter.",
        )
    return int(number) if name in _INTEGERS else number
