"""Passes against the fake engine, in this process."""

import contextlib
import json
import resource
import shlex
import time
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from fake_vllm import EXECUTABLE
from harness import free_port, serving, wait_for

from autotune.engine.endpoint import Endpoint
from autotune.errors import AutotuneError
from autotune.replay import client
from autotune.replay.calls import Sampling, Slot, cycle, make_calls, make_slots
from autotune.replay.client import Replay
from autotune.replay.load import Load, schedule
from autotune.replay.standalone import run_pass
from autotune.workload import Request

ONE = Load("concurrency", 1)


@contextlib.contextmanager
def fake(folder, *flags, **config):
    env = {"FAKE_VLLM_CONFIG": json.dumps({"events": str(folder / "events"), **config})}
    with serving(shlex.join([str(EXECUTABLE), "serve", "tiny", *flags]), folder / "log", env) as url:
        yield Endpoint(url, "tiny")


def received(folder):
    events = map(json.loads, (folder / "events").read_text().split("\n")[:-1])
    return [event for event in events if event["event"] == "request"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fake")


@pytest.fixture(scope="module")
def server(folder):
    with fake(folder, "--max-model-len", "4096") as endpoint:
        yield endpoint


def chats(count, text="Question {}", **fields):
    contents = (text.format(n) for n in range(count))
    return [
        Request(line=n + 1, index=n, messages=[{"role": "user", "content": content}], **fields)
        for n, content in enumerate(contents)
    ]


def calls_of(requests, tokens=8):
    return make_calls(requests, [Slot(each.index, each.line, 1, tokens, each.arrival) for each in requests], Sampling())


def run(endpoint, calls, load=ONE):
    with Replay(endpoint, calls, load) as replay:
        assert replay.wait(60)
    return replay.result()


def test_counts_equal_the_servers_counters(server):
    requests = [*chats(5), Request(line=6, index=5, prompt="Once upon a time")]
    result, engine, _, _ = run_pass(server, calls_of(requests, 50), Load("concurrency", 3), 60, None)
    metrics = result.metrics
    assert (metrics.completed, metrics.failed, metrics.peak_in_flight) == (6, 0, 3)
    assert (metrics.output_tokens, metrics.prompt_tokens) == (300, engine.prompt_tokens)
    assert engine.output_tokens == 300
    assert [timing.line for timing in result.timings] == [1, 2, 3, 4, 5, 6]


def test_chunks_are_not_counted_as_tokens(tmp_path):
    with fake(tmp_path, faults=[{"kind": "merge", "tokens": 5}]) as endpoint:
        assert run(endpoint, calls_of(chats(2), 20)).metrics.output_tokens == 40


@pytest.mark.parametrize("kind", ["reasoning", "tool_calls"])
def test_reasoning_and_tool_calls_are_output_and_the_role_is_not(tmp_path, kind):
    faults = [{"kind": kind}, {"kind": "early_role"}, {"kind": "stall", "seconds": 0.2}]
    with fake(tmp_path, step_s=0.01, faults=faults) as endpoint:
        (timing,) = run(endpoint, calls_of(chats(1), 40)).timings
    assert timing.ok
    assert 0.2 <= timing.ttft < timing.e2e


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("http_error", "HTTP 500: The request failed."),
        ("stream_error", "error in the stream: The stream broke."),
        ("drop", "the connection failed"),
        ("short", "4 of 8 tokens"),
        ("no_usage", "no usage"),
    ],
)
def test_a_broken_answer_fails_once_and_adds_nothing(tmp_path, kind, words):
    with fake(tmp_path, faults=[{"kind": kind, "after": 1}]) as endpoint:
        result = run(endpoint, calls_of(chats(2)))
    assert words in result.timings[1].error
    assert (result.metrics.completed, result.metrics.failed, result.metrics.output_tokens) == (1, 1, 8)
    assert result.metrics.e2e.p99 == result.timings[0].e2e
    assert len(received(tmp_path)) == 2


def test_a_server_that_is_gone_fails_the_requests():
    result = run(Endpoint(f"http://127.0.0.1:{free_port()}/v1", "tiny"), calls_of(chats(2)))
    assert [timing.error.startswith("the connection failed") for timing in result.timings] == [True, True]


def test_neither_the_pool_nor_the_soft_file_limit_caps_the_streams(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with fake(tmp_path, faults=[{"kind": "stall"}]) as endpoint:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        try:
            with Replay(endpoint, calls_of(chats(400)), Load("concurrency", 400)) as replay:
                wait_for(lambda: len(received(tmp_path)) == 400, 30)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert received(tmp_path)[-1]["in_flight"] == replay.result().metrics.peak_in_flight == 400


def test_a_hard_file_limit_that_is_too_low_is_explained(server, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100, 100))
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)
    with pytest.raises(AutotuneError, match="open files"):
        run(server, calls_of(chats(1)), Load("concurrency", 100))


def test_unfinished_requests_are_cut_off_with_their_tokens_counted(server):
    calls = calls_of(chats(1), 2) + calls_of(chats(1), 4000)
    replay = Replay(server, calls, ONE)
    assert (replay.elapsed, replay.finished()) == (0, [])
    with replay:
        wait_for(lambda: replay.reads > 20)
        (first,) = replay.finished()
        assert first.e2e <= replay.elapsed
    metrics = replay.result().metrics
    assert (metrics.completed, metrics.cut_off, metrics.failed) == (1, 1, 0)
    assert 10 < metrics.output_tokens < 4000
    assert wait_for(lambda: not server.counters().running, 5)


def test_a_stall_is_seen_although_health_is_good(tmp_path):
    with fake(tmp_path, faults=[{"kind": "stall"}]) as endpoint:
        result, _, _, problems = run_pass(endpoint, calls_of(chats(1)), ONE, 0.3, None)
        assert endpoint.fetch("/health")[0] == 200
    assert "stalled" in problems[0]
    assert result.metrics.cut_off == 1


def test_a_first_token_may_take_longer_than_the_stall_timeout(tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.replay.watch._INTERVAL_S", 0.05)
    with fake(tmp_path, faults=[{"kind": "slow_prefill", "seconds": 1.5}]) as endpoint:
        result, _, _, _ = run_pass(endpoint, calls_of(chats(1)), ONE, 0.8, None)
    assert result.metrics.completed == 1
    assert result.metrics.ttft.p50 >= 1.5


def test_a_full_kv_cache_is_recorded_and_fails_nothing(tmp_path):
    with fake(tmp_path, "--max-model-len", "256", kv_tokens=400) as endpoint:
        result, engine, _, _ = run_pass(endpoint, calls_of(chats(6), 150), Load("concurrency", 6), 60, None)
    assert result.metrics.completed == 6
    assert engine.preemptions > 0


def test_arrivals_do_not_wait_for_answers(tmp_path):
    requests = [replace(each, arrival=10 + each.index / 5) for each in chats(4)]
    with (
        fake(tmp_path, faults=[{"kind": "stall"}]) as endpoint,
        Replay(endpoint, calls_of(requests), Load("speed", 2)) as replay,
    ):
        wait_for(lambda: len(received(tmp_path)) == 4)
        assert replay.elapsed >= 0.3
    assert [timing.due for timing in replay.result().timings] == pytest.approx([0, 0.1, 0.2, 0.3])


def test_a_slow_client_shows_in_latency_and_lag_and_is_named(server, monkeypatch):
    post = client.Client.post

    def slow_post(*arguments, **keywords):
        time.sleep(0.1)
        return post(*arguments, **keywords)

    monkeypatch.setattr(client.Client, "post", slow_post)
    result, _, _, problems = run_pass(server, calls_of(chats(4, arrival=0)), Load("speed", 1), 60, None)
    assert all(0.1 * timing.line <= timing.lag < timing.ttft for timing in result.timings)
    assert any("client was the bottleneck" in problem for problem in problems)


def test_poisson_arrivals_are_the_same_in_every_pass():
    calls = calls_of(chats(2001))
    dues = schedule([None] * len(calls), Load("rate", 50))
    gaps = [later - earlier for earlier, later in pairwise(dues)]
    assert dues == schedule([None] * len(calls), Load("rate", 50))
    assert (dues[0], dues[-1]) == pytest.approx((0, 40))
    assert sum(gap > 1 / 50 for gap in gaps) / 2000 == pytest.approx(0.368, abs=0.03)
    assert schedule([None], Load("rate", 50)) == [0]


def cache_hits(server, calls):
    before = server.counters().cache_hits
    run(server, calls)
    return server.counters().cache_hits - before


def test_prefixes_are_shared_within_a_pass_and_not_between_passes(server):
    calls = calls_of(chats(2, "long shared start " * 50 + "{}"))
    first = cache_hits(server, calls)
    assert first >= 150
    assert cache_hits(server, calls) == first
    assert cache_hits(server, calls[:1]) == 0


def test_a_request_that_is_sent_again_in_one_pass_is_not_cached(server):
    requests = chats(1, "long text " * 50)
    assert cache_hits(server, make_calls(requests, cycle(make_slots(requests, server, 2), 3), Sampling())) == 0


def test_filler_has_the_exact_length(server):
    lengths = [1, 2, 30, 31, 32, 511, 513, 3000]
    requests = [Request(line=n, index=n, input_tokens=size, size=size) for n, size in enumerate(lengths)]
    result = run(server, make_calls(requests, make_slots(requests, server, 1), Sampling()))
    assert [timing.prompt_tokens for timing in result.timings] == lengths
    assert result.metrics.tpot.p50 is None


@pytest.mark.parametrize(("blocks", "shared"), [((1, 2, 9), 1024), ((1, 8, 9), 512), ((7, 8, 9), 0), ((), 0)])
def test_filler_shares_the_blocks_that_the_trace_names(server, blocks, shared):
    requests = [
        Request(line=n, index=n, input_tokens=1400, size=1400, prefix_blocks=ids)
        for n, ids in enumerate([(1, 2, 3), blocks])
    ]
    hits = cache_hits(server, make_calls(requests, make_slots(requests, server, 1), Sampling()))
    assert shared <= hits <= shared + 32  # The chat template is shared too.


def test_tools_images_and_parameters_reach_the_server(server, folder):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        {"role": "system", "content": "簡潔に\u2028答えて"},
        {"role": "user", "content": [{"type": "text", "text": "What is this?"}, image]},
    ]
    kept = {"tools": [{"type": "function", "function": {"name": "look"}}], "temperature": 0.3, "top_k": 5, "seed": 1}
    request = Request(line=1, index=0, messages=messages, params=kept | {"stop": ["."], "min_tokens": 99})
    assert run(server, calls_of([request])).metrics.completed == 1
    body = received(folder)[-1]["body"]
    assert body.items() >= (kept | {"messages": messages, "max_tokens": 8, "ignore_eos": True}).items()
    assert not body.keys() & {"stop", "min_tokens"}


def test_proxy_variables_are_ignored(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    result, engine, _, _ = run_pass(server, calls_of(chats(1)), ONE, 60, None)
    assert result.metrics.output_tokens == engine.output_tokens == 8


def test_the_key_is_sent(tmp_path):
    with fake(tmp_path, "--api-key", "right-key") as endpoint:
        right, wrong = (run(replace(endpoint, api_key=key), calls_of(chats(1))) for key in ("right-key", "wrong-key"))
    assert right.timings[0].ok
    assert wrong.timings[0].error == "HTTP 401: Unauthorized"


@pytest.mark.parametrize(
    ("params", "harmony", "forced"),
    [
        ({}, False, True),
        ({"response_format": {"type": "text"}}, False, True),
        ({"tools": [{"type": "function"}], "tool_choice": "none"}, False, True),
        ({"response_format": {"type": "json_object"}}, False, False),
        ({"structured_outputs": {"choice": ["a", "b"]}}, False, False),
        ({"tools": [{"type": "function"}]}, False, False),
        ({}, True, False),
    ],
)
def test_an_answer_is_forced_to_its_length_only_where_vllm_can(params, harmony, forced):
    requests = [
        Request(index=0, line=1, messages=[{"role": "user", "content": "Hi"}], params=params, output_tokens=9, size=1)
    ]
    no_tokenizer = SimpleNamespace(count_tokens=lambda _: None, context=lambda: None, models=list)
    (call,) = make_calls(requests, make_slots(requests, no_tokenizer, None, harmony=harmony), Sampling(max_tokens=50))
    assert (call.exact, "ignore_eos" in call.body, call.body["max_tokens"]) == (forced, forced, 9 if forced else 50)
