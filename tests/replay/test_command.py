"""`autotune replay`"""

import json
import shlex
import sys

import pytest
from fake_vllm import EXECUTABLE
from harness import free_port, serving

from autotune.cli import main

KEY = "sk-right-key"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    command = shlex.join([str(EXECUTABLE), "serve", "tiny", "--max-model-len", "4096", "--api-key", KEY])
    with serving(command, tmp_path_factory.mktemp("fake") / "log") as url:
        yield url


@pytest.fixture
def replay(project, url, monkeypatch, capfd):
    """Runs the command in this process, and returns its status, output and errors."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setattr("autotune.cli.background.interrupt_on_signals", lambda: None)

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["autotune", "replay", "--url", url, "--workload", "work.jsonl", *options])
        with pytest.raises(SystemExit) as ended:
            sys.exit(main())
        return ended.value.code or 0, *capfd.readouterr()

    return run


def test_json_is_alone_on_stdout(project, url):
    project.env["VLLM_API_KEY"] = KEY
    options = ("--requests", "10", "--output-tokens", "5", "--json")
    done = project.run("replay", "--url", url, "--workload", "work.jsonl", *options)
    metrics = json.loads(done.stdout)
    assert (metrics["completed"], metrics["failed"], metrics["output_tokens"]) == (10, 0, 50)
    assert all(metrics[name]["p50"] <= metrics[name]["p99"] for name in ("ttft", "tpot", "e2e"))
    assert KEY not in done.stdout + done.stderr


def test_rows_too_long_are_named_and_the_rest_is_measured(project, replay):
    project.write_workload([{"text": "Hello"}, {"text": "word " * 5000}])
    status, out, err = replay("--output-tokens", "1")
    assert status == 0
    assert "1 completed, 0 failed" in out
    assert "line 2" in err
    project.write_workload([{"text": "word " * 5000}])
    status, _, err = replay()
    assert (status, "too long" in err) == (2, True)


def test_a_timed_workload_runs_at_its_speed(project, replay):
    project.write_workload(
        {"timestamp": n * 1000, "input_length": 50, "output_length": 2, "hash_ids": [n]} for n in range(4)
    )
    metrics = json.loads(replay("--speed", "10", "--json")[1])
    assert (metrics["prompt_tokens"], metrics["output_tokens"]) == (200, 8)
    assert metrics["duration_s"] >= 0.3


def test_a_duration_cuts_off_without_failing(replay):
    status, out, _ = replay("--requests", "2", "--output-tokens", "4000", "--duration", "0.5s", "--json")
    assert (status, json.loads(out)["cut_off"]) == (0, 2)


def test_a_missed_limit_at_any_load_gives_status_1(replay):
    options = ("--requests", "4", "--output-tokens", "4", "--concurrency", "1,2", "--slo", "ttft.p95<=1h")
    status, out, _ = replay(*options)
    assert (status, out.count("Met: ttft.p95 <= 60 min"), "At 2 in flight" in out) == (0, 2, True)
    status, out, _ = replay(*options, "--slo", "e2e.p50<=1ms", "--json")
    seen = [(each["load"], [limit["met"] for limit in each["limits"]]) for each in json.loads(out)]
    assert (status, seen) == (1, [(1, [True, False]), (2, [True, False])])


@pytest.mark.parametrize(
    "options", ["--output-tokens 1 --slo tpot.p95<=1h", "--output-tokens 4000 --slo e2e.p95<=0.1s"]
)
def test_what_was_not_measured_meets_no_limit(replay, options):
    status, out, _ = replay("--requests", "2", "--duration", "0.5s", *options.split())
    assert (status, "Missed:" in out) == (1, True)


def test_failed_requests_give_status_1(replay, tmp_path):
    config = {"FAKE_VLLM_CONFIG": json.dumps({"faults": [{"kind": "stream_error"}]})}
    with serving(shlex.join([str(EXECUTABLE), "serve", "tiny"]), tmp_path / "log", config) as broken:
        status, _, err = replay("--url", broken, "--requests", "3")
    assert status == 1
    assert "3 requests failed" in err
    assert "rivers" not in err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--url 127.0.0.1", "not a plain address"),
        ("--url http://127.0.0.1:port/v1", "not a plain address"),
        ("--url http://me:hunter2@127.0.0.1:{port}/v1", "not a plain address"),
        ("--url http://:hunter2@127.0.0.1:{port}/v1", "not a plain address"),
        ("--url http://127.0.0.1:{port}/v1?key=hunter2", "not a plain address"),
        ("--url http://127.0.0.1:{port}/v1", "Nothing answers"),
        ("--workload missing.jsonl", "missing.jsonl"),
        ("--model other", "It serves: tiny"),
        ("--concurrency 0", "cannot be 0"),
        ("--concurrency 1.5", "whole numbers"),
        ("--concurrency many", "not a list of numbers"),
        ("--slo fast", "not a limit"),
        ("--concurrency 2 --rate 3", "two ways"),
        ("--rate nan", "cannot be nan"),
        ("--speed 2", "arrival times"),
        ("--requests 0", "--requests"),
        ("--duration soon", "--duration"),
        ("--temperature nan", "--temperature"),
        ("--temperature -1", "--temperature"),
    ],
)
def test_bad_input_is_explained(replay, options, words):
    status, out, err = replay(*options.format(port=free_port()).split())
    assert (status, out) == (2, "")
    assert words in err
    assert "hunter2" not in err


@pytest.mark.parametrize("key", ["sk-wrong-key", "sk-wrong\nkey", "sk-wrong-鍵"])
def test_a_wrong_key_is_explained_and_not_shown(replay, monkeypatch, key):
    monkeypatch.setenv("VLLM_API_KEY", key)
    status, _, err = replay()
    assert (status, "VLLM_API_KEY" in err, "sk-wrong" in err) == (2, True, False)
