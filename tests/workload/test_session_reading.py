"""Which requests wait for which, and for how long."""

import gzip
import json
from contextlib import closing
from itertools import takewhile

import pytest

from autotune.errors import InputError
from autotune.workload import read_workload
from autotune.workload.recorder.journal import Call, Journal
from autotune.workload.summary import as_json

EPOCH = 1_700_000_000.0


def links(requests):
    return [(request.session, request.after, request.think_s) for request in requests]


def chat(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns]


def call(start, duration, *texts):
    row = {"recorded_at": EPOCH + start, "url": "/v1/chat/completions", "body": {"messages": chat(*texts)}}
    return row if duration is None else row | {"duration_s": duration}


def step(t, ids, **more):
    return {"t": t, "type": "n", "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids, "api_time": 2, **more}


def trace(*requests, **more):
    head = {"id": "t", "block_size": 64, "hash_id_scope": "local", "tool_tokens": 200, "system_tokens": 56}
    return {**head, "requests": list(requests), **more}


def shared_tokens(one, other):
    pairs = zip(one.prefix_blocks, other.prefix_blocks, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) * one.block_tokens


TWO_TURNS = trace(step(0, [1, 2, 3, 4]), step(9, [1, 2, 3, 4, 5], think_time=6.5))


def test_agent_traces_share_half_their_preamble_and_nothing_else(read):
    workload, requests = read([TWO_TURNS, TWO_TURNS])
    assert links(requests) == [(0, (), 0), (0, (0,), 6.5), (2, (), 0), (2, (2,), 6.5)]
    assert (workload.format, workload.timed, workload.session_count, workload.notices) == ("agent-trace", False, 2, [])
    assert (shared_tokens(*requests[:2]), shared_tokens(requests[0], requests[2])) == (256, 128)
    assert set(requests[1].prefix_blocks[2:]).isdisjoint(requests[3].prefix_blocks)
    _, requests = read([TWO_TURNS | {"hash_id_scope": "global"}] * 2)
    assert shared_tokens(requests[1], requests[3]) == 320
    workload, requests = read([TWO_TURNS], sessions=False)
    assert (workload.has_sessions, links(requests)) == (False, [(None, (), 0)] * 2)


@pytest.mark.parametrize("own_clock", [True, False])
def test_a_parent_waits_for_the_subagents_that_had_ended(read, own_clock):
    def subagent(spawned, *times):
        steps = [step(t + (0 if own_clock else spawned), [7]) for t in times]
        return {"t": spawned, "type": "subagent", "requests": steps}

    steps = [step(0, [1]), subagent(3, 0, 4), subagent(4, 0, 50), step(10, [1, 2], think_time=8)]
    _, requests = read([trace(*steps)])
    assert [(r.after, r.think_s) for r in requests] == [
        ((), 0),
        ((0,), 1),
        ((1,), 2),
        ((0,), 2),
        ((3,), 48),
        ((0, 2), 1),
    ]


def test_a_folder_of_traces(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(TWO_TURNS, indent=1))
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(json.dumps(TWO_TURNS).encode()))
    (tmp_path / "index.json").write_text('{"requests": 4}')
    (tmp_path / "LICENSE").write_text("Free to use.")
    workload = read_workload(tmp_path)
    assert (len(workload.sample(1, 0)), workload.session_count, list(workload.lines)) == (2, 2, [1, 1, 2, 2])
    assert [row.reason for row in workload.skipped] == ["'index.json' is not an agent trace"]
    (tmp_path / "c.json").write_text(json.dumps(trace({"t": 0})))
    with pytest.raises(InputError, match=r"c\.json: one of its `requests` has no `in`"):
        read_workload(tmp_path)


@pytest.mark.parametrize("name", ["session_id", "conversationId", "Thread ID", "chat_id"])
def test_session_ids_link_only_on_request(read, name):
    turns = [("a", 7), ("b", 2), ("a", 1), ("", 3), ("", 4)]
    rows = [{"text": "hi", name: session, "arrival": time} for session, time in turns]
    unlinked, _ = read(rows)
    assert (unlinked.has_sessions, "--sessions" in unlinked.notices[0]) == (False, True)
    assert unlinked.digest == read([{"text": "hi", "arrival": time} for _, time in turns])[0].digest
    assert read(rows, sessions=False)[0].notices == []
    workload, requests = read(rows, sessions=True)
    assert links(requests) == [(2, (2,), 6), (None, (), 0), (2, (), 0), (None, (), 0), (None, (), 0)]
    assert [request.arrival for request in requests] == [0, 1, 0, 2, 3]
    assert [request.index for request in workload.sample(4, 0)] == [2, 0, 1, 3, 4]
    assert ("answer time" in workload.notices[0], workload.digest != unlinked.digest) == (True, True)


@pytest.mark.parametrize(
    ("more", "fields", "think"),
    [
        ({"latency_ms": 1500}, (), 4.5),
        ({"end_time": EPOCH + 2}, (), 4),
        ({"think_time": 3}, (), 3),
        ({"took": 500}, ("duration=took:ms",), 5.5),
        ({"duration_s": 9}, (), 0),
    ],
)
def test_think_times(read, more, fields, think):
    rows = [{"text": "hi", "who": {"tab": 7}, "timestamp": EPOCH + time, **more} for time in (0, 6)]
    workload, requests = read(rows, fields=("session=who.tab", *fields))
    assert (links(requests), workload.notices, workload.timed) == ([(0, (), 0), (0, (0,), think)], [], False)


def test_turns_of_bare_lengths_extend_one_another(read):
    _, requests = read("session_id,input_tokens\na,100\nb,100\na,300\n", sessions=True)
    assert (shared_tokens(requests[0], requests[2]), shared_tokens(*requests[:2])) == (96, 0)


def test_a_recording_is_linked_by_its_prefixes(read):
    rows = [
        call(0, 1, "a"),
        call(0.5, 1, "b"),
        call(2, 1, "b"),
        call(3, 1, "a", "A", "more"),
        call(4, 5, "c"),
        call(8, 2, "c", "C", "too early"),
        call(9, 2, "a", "A", "more", "M", "again"),
    ]
    workload, requests = read(rows)
    alone = (None, (), 0)
    assert links(requests) == [(0, (), 0), alone, alone, (0, (0,), 2), alone, alone, (0, (3,), 5)]
    assert as_json(workload)["sessions"]["think_s"] == {"mean": 3.5, "p50": 2, "p95": 5, "max": 5}
    assert links(read(rows, time_unit="none")[1]) == links(requests)
    assert not read(rows, sessions=False)[0].has_sessions


def test_chats_that_open_alike_stay_apart(read):
    rows = [call(i, 0.5, "hi") for i in range(3)] + [call(5 + i, 0.5, "hi", "Hello", str(i)) for i in range(3)]
    assert list(read(rows)[0].sessions.turns[:3]) == [2, 2, 2]


def test_a_recording_without_durations_is_linked_only_on_request(read):
    rows = [call(0, None, "a"), call(3, None, "a", "A", "more")]
    workload, requests = read(rows)
    assert (workload.has_sessions, requests[1].arrival, "--sessions" in workload.notices[0]) == (False, 3, True)
    assert links(read(rows, sessions=True)[1]) == [(0, (), 0), (0, (0,), 3)]


def test_lengths_only_keeps_sharing_and_links_under_a_key_of_its_own(tmp_path):
    system = "Answer as a harbour pilot would. " * 40
    calls = [
        (chat("tides " * 20, system=system), 400),
        (chat("winds " * 200, system=system), 900),
        (chat("tides " * 20, "They turn at six.", "Why? " * 50, system=system), 500),
        (chat("tides " * 20, system="Other."), 40),
    ]

    def record(path):
        with closing(Journal(path, True, print)) as journal:
            for i, (messages, tokens) in enumerate(calls):
                journal.write(Call(EPOCH + 100 * i, "/v1/chat/completions", {"messages": messages}, tokens, 5))
        return read_workload(path).fetch(range(4))

    first, other, second, stranger = record(tmp_path / "a")
    assert [request.after for request in (first, other, second, stranger)] == [(), (), (0,), ()]
    assert [shared_tokens(first, request) for request in (other, second, stranger)] == [352, 400, 0]
    assert shared_tokens(first, record(tmp_path / "b")[0]) == 0
    lines = (tmp_path / "a").read_text().splitlines()
    assert (max(map(len, lines)) < 350, any("tides" in line for line in lines)) == (True, False)


def test_conversations_are_expanded_on_request(read):
    turns = chat("a", "A" * 40, "b", "B" * 80)
    sharegpt = [{"from": turn["role"], "value": turn["content"]} for turn in turns]
    for row in ({"messages": turns, "conversation_id": 1}, {"conversations": sharegpt}):
        workload, _ = read([row])
        assert (len(workload), "--sessions" in workload.notices[0]) == (1, True)
        workload, requests = read([row, {"text": "c"}], sessions=True)
        assert [(r.messages, r.output_tokens) for r in requests[:2]] == [(turns[:2], 10), (turns[:4], 20)]
        assert (links(requests), workload.notices) == ([(0, (), 0), (0, (0,), 0), (None, (), 0)], [])


def test_the_history_in_a_logged_call_is_not_sent_twice(read):
    histories = [chat("a"), chat("a", "A", "b")]
    for rows in (
        [{"messages": history, "session_id": "s"} for history in histories],
        [{"messages": history, "arrival": i} for i, history in enumerate(histories)],
    ):
        assert [(r.messages, r.session) for r in read(rows, sessions=True)[1]] == [(turns, 0) for turns in histories]


def test_turns_without_answers_get_made_up_ones(read):
    turns = [{"text": "a", "output_length": 50}, {"text": "b", "delay": 1500}, "c"]
    workload, requests = read([{"turns": turns}], sessions=True)
    assert [(r.output_tokens, r.think_s) for r in requests] == [(50, 0), (None, 1.5), (None, 0)]
    assert [len(message["content"].split()) for message in requests[2].messages] == [1, 50, 1, 200, 1]
    assert (requests[2].messages[:3], "made-up" in workload.notices[0]) == (requests[1].messages, True)


@pytest.mark.parametrize("timed", [False, True])
def test_a_sample_holds_whole_sessions(read, timed):
    turns = [(session, turn) for turn in range(4) for session in range(40) if turn <= session % 4]
    rows = [{"text": "x" * (s + 1), "session_id": s, "arrival": timed * (s + 50 * turn)} for s, turn in turns]
    workload, _ = read(rows, sessions=True)
    excluded = [turns.index((3, 2)), turns.index((7, 1))]
    sample = workload.sample(10, 1, exclude=excluded)
    drawn = [turns[request.index] for request in sample]
    sessions = list(dict.fromkeys(session for session, _ in drawn))
    assert (len(sessions), {3, 7} & set(sessions)) == (10, set())
    assert drawn == [(session, turn) for session in sessions for turn in range(session % 4 + 1)]
    assert [r.arrival for r in sample] == [session - sessions[0] if timed else None for session, _ in drawn]
    assert len(workload.sample(99, 0)) == len(workload)
