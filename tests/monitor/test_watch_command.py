"""`autotune watch`, on a real Prometheus and on engines."""

import json
import shlex
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import emulator
import numpy as np
import pytest
import servers
from fake_vllm import EXECUTABLE
from harness import Project, free_port, serving
from traffic import Flow, flowing

from autotune.workload import ReadOptions, read_workload

END, DAY, HOUR = 1_780_000_020, 86_400, 3600
UNTIL = ("--until", "2026-05-28T20:27:00Z")


def history():
    """Two hours of two replicas, a day apart. Since then prompts have grown, hits have fallen and a queue has formed.

    In the later hours one replica restarts, and both have ten minutes of three times the traffic.
    """
    lines = []

    def add(name, labels, samples):
        text = ",".join(f'{key}="{value}"' for key, value in labels.items())
        lines.extend(f"vllm:{name}{{{text}}} {value} {when}" for when, value in samples)

    for day, is_late in ((END - DAY, False), (END, True)):
        times = np.arange(day - 2 * HOUR, day + 1, 30)
        for pod in ("a", "b"):
            steps = np.where(is_late & (times > day - 1800) & (times <= day - 1200), 90, 30)
            done = np.cumsum(steps)
            if is_late and pod == "b":
                done[150:] -= done[149]
            own = {"instance": f"{pod}:8000", "namespace": "chat"}
            labels, prompt = own | {"model_name": "m"}, 1500 if is_late else 700
            counters = {"request_success_total": 1, "prefix_cache_queries_total": prompt}
            counters |= {
                "prefix_cache_hits_total": prompt * (0.2 if is_late else 0.7),
                "request_prefill_time_seconds_count": 1,
            }
            for name, each in counters.items():
                add(name, labels, zip(times, done * each, strict=True))
            for name, mean in (("request_prompt_tokens", prompt), ("request_generation_tokens", 150)):
                for part, each in (("count", 1), ("sum", mean)):
                    add(f"{name}_{part}", labels, zip(times, done * each, strict=True))
                for edge in (100, 200, 500, 1000, 2000, "+Inf"):
                    add(f"{name}_bucket", labels | {"le": edge}, zip(times, done * (mean <= float(edge)), strict=True))
            levels = {"num_requests_running": 8, "num_requests_waiting": 4 * is_late, "kv_cache_usage_perc": 0.3}
            for name, level in levels.items():
                add(name, labels, ((when, level) for when in times))
            for active, stamp in (("sql", 1), ("", 0)) if is_late else ():
                adapters = {"max_lora": 2, "running_lora_adapters": active, "waiting_lora_adapters": active}
                add("lora_requests_info", own | adapters, ((when, when * stamp) for when in times))
    add("num_requests_running", {"instance": "c:8000", "model_name": "other"}, [(END - 60, 0)])
    return "\n".join([*lines, "# EOF\n"])


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    with servers.prometheus(tmp_path_factory.mktemp("prometheus"), history=history()) as url:
        yield url


@pytest.mark.parametrize("span", ["1h", pytest.param("2h", marks=pytest.mark.full)])
def test_what_changed_since_yesterday_and_its_workload(project, past, span):
    options = ("--selector", 'model_name="m"', "--for", span, "--against", "1d", "--out", "metrics.jsonl", "--json")
    found = json.loads(project.run("watch", "--prometheus", past, *UNTIL, *options).stdout)
    assert [each["cause"] for each in found["findings"]] == ["prefix cache misses", "the sequence limit"]
    assert {"prompt_tokens", "cache_hit_rate", "adapters"} <= set(found["changed"])
    assert "answer_tokens" not in found["changed"]
    seconds = int(span[0]) * HOUR
    assert found["traffic"]["requests_per_s"] == pytest.approx(2 * (seconds + 1200) / seconds, rel=0.02)
    assert (found["traffic"]["replicas"], found["earlier"]["requests_per_s"]) == (2, pytest.approx(2))

    workload = read_workload(project.folder / "metrics.jsonl", ReadOptions())
    assert len(workload) == pytest.approx(seconds + 1200, rel=0.02)
    assert (workload.sizes.mean(), workload.output_tokens.mean()) == pytest.approx((1500, 150), rel=0.01)
    assert workload.prefix_sharing() == pytest.approx(0.2, abs=0.03)
    assert np.bincount((workload.arrivals // 120).astype(int)).max() == pytest.approx(360, rel=0.05)
    assert workload.models["sql"] == pytest.approx(len(workload) / 2, rel=0.1)
    assert (workload.format, workload.synthetic) == ("approximate", True)
    assert [each for each in workload.notices if "is approximate" not in each] == []
    assert workload.notices


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--prometheus", "PAST", *UNTIL), "more than one model_name: m, other"),
        (("--prometheus", "PAST", *UNTIL, "--selector", "model_name=m"), "cannot read --selector"),
        (("--prometheus", "PAST"), "no metrics of vLLM in that range"),
        (("--prometheus", "PAST", "--until", "yesterday"), "which is no time"),
        (("--url", "PAST"), "Give it to --prometheus"),
        (("--url", "NOBODY"), "Nothing answers"),
        (("--url", "http://me:hunter2@127.0.0.1"), "not a plain address"),
        (("--url", "NOBODY", "--out", "work.jsonl"), "left alone"),
    ],
    ids=range(8),
)
def test_what_is_wrong_gets_its_cause_and_remedy(project, past, options, words, monkeypatch):
    from typer.testing import CliRunner

    from autotune.cli import app, background

    monkeypatch.chdir(project.folder)
    monkeypatch.setattr(background, "interrupt_on_signals", lambda: None)
    addresses = {"PAST": past, "NOBODY": f"http://127.0.0.1:{free_port()}"}
    error = CliRunner().invoke(app, ["watch", *(addresses.get(each, each) for each in options)]).exception
    assert words in f"{error.message} {error.remedy}"


def test_the_token_is_sent_and_never_shown(project):
    seen = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_error(401, seen[-1])

    project.env["PROMETHEUS_TOKEN"] = token = "prom-0123456789"
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        said = project.run("watch", "--prometheus", f"http://127.0.0.1:{server.server_port}", status=2).stderr
    assert (seen, token in said, "PROMETHEUS_TOKEN" in said) == ([f"Bearer {token}"], False, True)


def test_watch_sends_no_load_and_a_replay_is_explained_alike(project):
    project.fake(step_s=0.01)
    command = shlex.join([str(EXECUTABLE), "serve", "./tiny", "--max-num-seqs", "2"])
    with serving(command, project.folder / "log", project.env, project.folder) as url:
        assert "cannot tell" in project.run("watch", "--url", url, "--for", "1s").stdout
        assert not project.events("request")
        said = project.run("replay", "--url", url, "--workload", "work.jsonl", "--output-tokens", 14).stdout
    assert "What limits it: the sequence limit" in said


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.full)])
def test_a_signal_ends_a_watch_with_its_answer(project, number):
    is_scraped = threading.Semaphore(0)

    class Idle(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"vllm:num_requests_running 0\n")
            is_scraped.release()

    with HTTPServer(("127.0.0.1", 0), Idle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        watching = project.start("watch", "--url", f"http://127.0.0.1:{server.server_port}", "--for", "1h", "--json")
        assert all(is_scraped.acquire(timeout=60) for _ in range(2))
        watching.send_signal(number)
        said = watching.communicate()[0]
        server.shutdown()
    assert (watching.returncode, json.loads(said)["limiter"]) == (0, "cannot tell")


@pytest.mark.real
@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", [emulator.LATEST, emulator.OLDER])
def test_prometheus_scraping_the_emulator(tmp_path, version):
    project = Project(tmp_path)
    emulator.weightless_model(tmp_path / "model", emulator.MODELS["dense"])
    command = f"{emulator.emulated_vllm(version)} serve model --host 127.0.0.1 --max-num-seqs 8"
    with (
        serving(command, tmp_path / "log", emulator.environment(tmp_path, step_s=0.03), tmp_path) as url,
        servers.prometheus(tmp_path, [url]) as prometheus,
    ):
        with flowing([url], [Flow(3)]):
            time.sleep(20)
        with flowing([url], [Flow(10, 300)], seed=1):
            live = json.loads(project.run("watch", "--url", url, "--for", "15s", "--json").stdout)
            options = ("--for", "12s", "--against", "18s", "--selector", 'namespace="chat"', "--out", "made.jsonl")
            past = json.loads(project.run("watch", "--prometheus", prometheus, *options, "--json").stdout)
        assert live["limiter"] == past["limiter"] == "the sequence limit"
        assert {"prompt_tokens", "queue_s", "ttft_p95"} <= set(past["changed"])
        assert "is approximate" in project.run("replay", "--url", url, "--workload", "made.jsonl").stderr
