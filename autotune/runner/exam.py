"""The questions of the quality gate, from the study's own requests."""

from collections.abc import Sequence
from dataclasses import replace

from autotune.replay.answers import Part, Question, text_of
from autotune.replay.calls import Call, is_structured
from autotune.replay.drift import BEGINNING
from autotune.runner.calls import Calls

_BEGINNINGS, _LONG_ANSWERS, _LONG_PROMPTS, _REPEATS, _STRUCTURED = 8, 4, 3, 2, 4
_LONG_ANSWER, _STRUCTURED_ANSWER = 192, 1024
# A workload with no prompt this long has some made for it, of its own texts.
_LONG_PROMPT = 1200
# The exam of a study that was stored with only beginnings.
_ONLY_BEGINNINGS = 16


def exam(calls: Calls) -> list[Question]:
    work, sample = calls.work, calls.distinct(100)

    def questions(among: Sequence[Call], part: Part, tokens: int) -> list[Question]:
        rooms = ((work.sampling.context or 10**9) - call.slot.prompt_tokens for call in among)
        scored = part != "structured output"
        return [Question(call, part, min(tokens, room), scored) for call, room in zip(among, rooms, strict=True)]

    if work.reference and not work.reference.parses:
        return questions(sample[:_ONLY_BEGINNINGS], "beginnings", BEGINNING)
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
    longest = calls.of(calls.work.longest[:_LONG_PROMPTS])
    # Joined texts are not counted, so they stay well within the context.
    wanted = min(_LONG_PROMPT, int(0.6 * (calls.work.sampling.context or 10**9)))
    if longest[0].slot.prompt_tokens >= wanted / 2:
        return longest
    return [_joined([*sample[at:], *sample[:at]], wanted) for at in range(min(_LONG_PROMPTS, len(sample)))]


def _joined(calls: Sequence[Call], tokens: int) -> Call:
    texts, size = list[str](), 0
    while size + (call := calls[len(texts) % len(calls)]).slot.prompt_tokens <= tokens or not texts:
        texts.append(text_of(call))
        size += max(call.slot.prompt_tokens, 1)
    # The question is the first text again, so its answer depends on the far end of the context.
    text = "\n\n".join([*texts[:-1], texts[0]])
    body = {"messages": [{"role": "user", "content": text}]} if "messages" in calls[0].body else {"prompt": text}
    return Call(replace(calls[0].slot, prompt_tokens=size + calls[0].slot.prompt_tokens), body, exact=False)
