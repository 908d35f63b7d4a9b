"""The questions of the quality gate, from the study's own requests."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from autotune.replay.answers import Part, Question, text_in
from autotune.replay.calls import Call, is_structured
from autotune.replay.drift import BEGINNING
from autotune.runner.calls import Calls

_BEGINNINGS, _LONG_ANSWERS, _LONG_PROMPTS, _REPEATS, _STRUCTURED = 8, 4, 3, 2, 4
_LONG_ANSWER, _STRUCTURED_ANSWER = 192, 1024
# A hybrid model's cache has blocks of up to 2,096 tokens, and beside a drafter a hit needs two.
_LONG_PROMPT = 4608
# Joined texts are not counted, so they stay well within the context.
_ROOMY = 0.85
# A chat template adds at most about this many tokens, which joined texts do not each get.
_TEMPLATE_TOKENS = 64


def exam(calls: Calls) -> list[Question]:
    """The repeats are the last."""
    work, sample = calls.work, calls.distinct(100)

    def questions(among: Sequence[Call], part: Part, tokens: int) -> list[Question]:
        rooms = ((work.sampling.context or 10**9) - call.slot.prompt_tokens for call in among)
        scored = part != "structured output"
        return [Question(call, part, min(tokens, room), scored) for call, room in zip(among, rooms, strict=True)]

    first = sample[: _BEGINNINGS + _LONG_ANSWERS]
    by_answer = sorted(first, key=lambda call: -(call.slot.output_tokens or 0))
    long_prompts = _long_prompts(calls, sample)
    return [
        *questions(by_answer[_LONG_ANSWERS:] or by_answer, "beginnings", BEGINNING),
        *questions(by_answer[:_LONG_ANSWERS], "long answers", _LONG_ANSWER),
        *questions(long_prompts, "long prompts", BEGINNING),
        *questions(
            [call for call in sample if is_structured(call.body)][:_STRUCTURED], "structured output", _STRUCTURED_ANSWER
        ),
        *questions(long_prompts[:_REPEATS], "a repeated prefix", BEGINNING),
    ]


def _long_prompts(calls: Calls, sample: Sequence[Call]) -> list[Call]:
    """The longest first. Where the workload has too few that are long enough, some are made of its own texts."""
    longest, room = calls.of(calls.work.longest[:_LONG_PROMPTS]), _ROOMY * (calls.work.sampling.context or 10**9)
    own = [call for call in longest if call.slot.prompt_tokens >= min(_LONG_PROMPT, room)]
    made = (_joined([*sample[at:], *sample[:at]], room) for at in range(_REPEATS - len(own)))
    return [*own, *made, *longest[len(own) :]][:_LONG_PROMPTS]


def _joined(calls: Sequence[Call], room: float) -> Call:
    """It ends in its first text again, so its answer depends on the far end of the context."""
    first = calls[0]
    alike = [call for call in calls if _has_ids(call) == _has_ids(first)]
    parts, least, most = list[Call](), 0, first.slot.prompt_tokens
    for call in itertools.cycle(alike):
        if least >= _LONG_PROMPT or most + call.slot.prompt_tokens >= room:
            break
        parts.append(call)
        most += call.slot.prompt_tokens + 1
        least += max(1, len(text_in(call.body).split()), call.slot.prompt_tokens - _TEMPLATE_TOKENS)
    slot, text = replace(first.slot, prompt_tokens=most), "\n\n".join(text_in(each.body) for each in (*parts, first))
    if _has_ids(first):
        return Call(slot, {"prompt": [token for call in (*parts, first) for token in call.body["prompt"]]}, exact=False)
    body = {"messages": [{"role": "user", "content": text}]} if "messages" in first.body else {"prompt": text}
    return Call(slot, body, exact=False)


def _has_ids(call: Call) -> bool:
    return isinstance(call.body.get("prompt"), list)
