"""The replay client against a real vLLM."""

import pytest
from harness import REAL_MODEL

from autotune.engine.endpoint import Endpoint
from autotune.replay.calls import Sampling, make_calls, make_slots
from autotune.replay.load import Load
from autotune.replay.standalone import run_pass
from autotune.workload import Request

pytestmark = [pytest.mark.real, pytest.mark.full]

QUESTION = [{"role": "user", "content": "Is water wet? Answer in JSON."}]
SCHEMA = {
    "type": "object",
    "properties": {"wet": {"type": "boolean"}},
    "required": ["wet"],
    "additionalProperties": False,
}
SHAPED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}},
    "temperature": 0,
}


@pytest.fixture
def endpoint(real_server):
    return Endpoint(real_server, REAL_MODEL)


def run(endpoint, requests, tokens, in_flight=4):
    slots = make_slots(requests, endpoint, tokens)
    result, engine, _, _ = run_pass(
        endpoint, make_calls(requests, slots, Sampling()), Load("concurrency", in_flight), 300, None
    )
    assert [timing.error for timing in result.timings] == [None] * len(requests)
    return slots, result, engine


def test_counts_equal_the_servers_counters(endpoint):
    requests = [
        Request(line=1, index=0, messages=QUESTION),
        Request(line=2, index=1, messages=[{"role": "user", "content": "こんにちは"}], params={"stop": [" "]}),
        Request(line=3, index=2, prompt="Once upon a time"),
    ]
    slots, result, engine = run(endpoint, requests, 12)
    assert result.metrics.output_tokens == engine.output_tokens == 36
    assert result.metrics.prompt_tokens == engine.prompt_tokens == sum(slot.prompt_tokens for slot in slots)


def test_filler_has_the_exact_length_and_shares_only_within_a_pass(endpoint):
    rows = [(1, ()), (7, ()), (31, ()), (100, ()), (600, (1, 2)), (640, (1, 3))]
    requests = [
        Request(line=n, index=n, input_tokens=size, size=size, prefix_blocks=ids) for n, (size, ids) in enumerate(rows)
    ]
    _, result, engine = run(endpoint, requests, 1, in_flight=1)
    assert [timing.prompt_tokens for timing in result.timings] == [size for size, _ in rows]
    assert engine.cache_hit_rate * engine.prompt_tokens == pytest.approx(512, abs=48)
    assert run(endpoint, requests[4:5], 1)[2].cache_hit_rate == 0


def test_an_answer_with_a_grammar_ends_by_itself_and_can_be_capped(endpoint):
    requests = [Request(line=1, index=0, messages=QUESTION, params=SHAPED, max_tokens=20)]
    assert run(endpoint, requests, 20)[1].metrics.output_tokens < 20
    assert run(endpoint, requests, 3)[1].metrics.output_tokens == 3
