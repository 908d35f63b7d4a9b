"""Whole studies on the fake engine: what is launched, what it is sent, and what is made of its faults."""

import json
import sqlite3

import optuna
import pytest
from fake_vllm import EXECUTABLE

import autotune
from autotune.guard.guarded import available_memory
from autotune.units import GIB, MIB


@pytest.fixture
def study(project, monkeypatch):
    """Runs a small study through the Python API."""
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("FAKE_VLLM_CONFIG", project.env["FAKE_VLLM_CONFIG"])

    def run(serve="", **options):
        defaults = {"workload": "work.jsonl", "vllm": EXECUTABLE, "requests": 8, "output_tokens": 6, "confirm": 0}
        defaults |= {"concurrency": 4, "tune": ["max-num-seqs=2,4"], "command": f"vllm serve ./tiny {serve}"}
        result = autotune.run_study(autotune.Options(**defaults | options))
        assert not project.living_engines()
        return result

    return run


def launched(project, flag="max-num-seqs"):
    return [event["flags"][flag] for event in project.events("launch")]


def passes(project, size):
    """The bodies of each pass of this size. A pass is known by its cache salt, which ends in the lap."""
    by_salt = {}
    for event in project.events("request"):
        by_salt.setdefault(event["body"].get("cache_salt", "").partition("-")[0], []).append(event["body"])
    return [bodies for bodies in by_salt.values() if len(bodies) == size]


def work(bodies):
    return sorted((json.dumps(body["messages"]), body["max_tokens"]) for body in bodies)


def states(result):
    return {(trial.settings.get("max-num-seqs"), trial.load): trial.state for trial in result.trials}


def test_the_main_job_from_the_command_line(project):
    serve = ("--host", "0.0.0.0", "--port", "8123", "--max_num_seqs=1", "--limit-mm-per-prompt.image", "0")
    done = project.study(
        "--tune", "max-num-seqs=8", "--concurrency", "1,4", "--confirm", "3", "--output-tokens", "30", serve=serve
    )
    for words in ("Time", "Trial 0, baseline, 1 in flight", "Front", "Use --max-num-seqs 8: throughput +", "Confirmed"):
        assert words in done.stdout
    assert "\x1b" not in done.stdout
    shown = project.show()
    assert [(trial["settings"]["max-num-seqs"], trial["load"]) for trial in shown["trials"]] == [
        (1, 1),
        (1, 4),
        (8, 1),
        (8, 4),
    ]
    assert {trial["metrics"]["output_tokens"] for trial in shown["trials"]} == {8 * 30}
    verdict = shown["verdict"]
    assert (verdict["load"], verdict["keep_baseline"], verdict["confirmed"]) == (4, False, True)
    assert verdict["command"][1:9] == ["serve", "./tiny", *serve[:4], *serve[5:]]

    launches = project.events("launch")
    assert {event["flags"]["host"] for event in launches} == {"127.0.0.1"}
    assert 8123 not in launched(project, "port")

    def flags(argv):
        """Without the two that a trial changes."""
        pairs = {at + step for at, word in enumerate(argv) if word in ("--host", "--port") for step in (0, 1)}
        return [word for at, word in enumerate(argv) if at not in pairs][argv.index("serve") :]

    confirming = [event["argv"] for event in launches[-6:] if event["flags"]["max-num-seqs"] == 8]
    assert [flags(argv) for argv in confirming] == [flags(verdict["command"])] * 3
    searched, confirmed = work(passes(project, 8)[0]), work(passes(project, 8)[-1])
    assert not set(searched) & set(confirmed)
    # The engine answers while the burst is still arriving, so how many it holds at once depends on the machine.
    assert len(passes(project, 256)) == 1
    assert max(event["in_flight"] for event in project.events("request")) > 8

    assert (
        "Resuming"
        in project.study(
            "--tune", "max-num-seqs=8", "--concurrency", "1,4", "--confirm", "3", "--output-tokens", "30", serve=serve
        ).stdout
    )
    assert len(project.events("launch")) == len(launches)
    assert not project.show("--slo", "e2e.p90<=1h")["verdict"]["confirmed"]


def test_a_pilot_fixes_the_lengths_for_every_trial(project, study):
    result = study(output_tokens=None, max_tokens=30, temperature=0, template="Sum up: {text}", relaunch=True)
    pilot, *trials = passes(project, 8)
    assert {(body["max_tokens"], body.get("ignore_eos"), body["temperature"]) for body in pilot} == {(30, None, 0)}
    assert len(trials) == 3
    assert work(trials[0]) == work(trials[1]) == work(trials[2])
    assert len({body["max_tokens"] for body in trials[0]}) > 1
    assert all(body["ignore_eos"] and body["messages"][0]["content"].startswith("Sum up: ") for body in trials[0])
    assert len({trial.metrics["output_tokens"] for trial in result.trials}) == 1
    stored = (project.folder / "autotune.db").read_bytes()
    assert b"rivers" not in stored
    assert b"Sum up" not in stored


def test_nothing_needs_configuring(project, study):
    project.write_workload(
        {"model": "./tiny", "messages": [{"role": "user", "content": f"Say {n}"}]} for n in range(12)
    )
    result = study(
        command=None, tune=None, concurrency=None, requests=None, output_tokens=None, trials=4, unified_memory=True
    )
    assert [trial.state for trial in result.trials] == ["complete"] * 4
    assert result.trials[-1].settings.keys() == {"max-num-seqs", "max-num-batched-tokens"}
    assert "--gpu-memory-utilization" in result.verdict.command


def test_timed_traffic_is_replayed_on_its_schedule(project, study):
    project.write_workload(
        {"timestamp": 25 * n, "input_length": 60 + n, "output_length": 5, "hash_ids": [n]} for n in range(40)
    )
    result = study(concurrency=None, speed="1,2", requests=20, output_tokens=None, tune=["max-num-seqs=2"])
    assert (result.to_dict()["goal"], result.verdict.load) == ("latency", 1)
    assert all(trial.metrics["duration_s"] > 19 * 0.025 / trial.load for trial in result.trials)


def test_rows_that_are_too_long_are_reported_and_left_out(project, study, caplog):
    project.write_workload({"text": "word " * (500 if n == 6 else 5) + str(n)} for n in range(9))
    result = study("--max-model-len 128", trials=1)
    assert "too long for the context of 128 tokens, and left out: 1 (line 7)" in caplog.text
    assert result.trials[0].metrics["completed"] == 8


def test_one_launch_serves_many_settings_and_they_are_obeyed(project, study):
    result = study("--async-scheduling", tune=["max-num-seqs=1,2,8"], concurrency=8, requests=16)
    assert len(launched(project)) == 1
    trials = {trial["settings"].get("max-num-seqs"): trial for trial in result.to_dict()["trials"]}
    assert {seqs: trial["mode"] for seqs, trial in trials.items()} == {
        None: "launched",
        1: "live",
        2: "live",
        8: "live",
    }
    assert trials[1]["metrics"]["duration_s"] > 16 * 6 * 0.002
    assert "never launched" in result.export("yaml", trial=trials[2]["number"])
    assert "scheduler-cls" not in result.export() + result.export("json")


def test_settings_above_the_baseline_take_one_more_launch(project, study):
    project.fake(version="0.17.0")
    result = study("--max-num-seqs 1", tune=["max-num-seqs=2,4,8"])
    assert launched(project) == [1, 8]
    assert set(states(result).values()) == {"complete"}


@pytest.mark.parametrize("mode", ["ignored", "broken", "disobeyed"])
def test_a_failed_handshake_falls_back_to_real_launches(project, study, caplog, mode):
    caplog.set_level("INFO", "autotune")
    project.fake(faults=[{"kind": "subclass", "mode": mode}])
    result = study(tune=["max-num-seqs=1,2"])
    assert "Each setting gets a real launch, because" in caplog.text
    assert [(trial["state"], trial["mode"]) for trial in result.to_dict()["trials"]] == [("complete", "launched")] * 3
    assert sorted(launched(project)[-2:]) == [1, 2]


@pytest.mark.full
def test_live_trials_that_real_launches_contradict_are_set_aside(project, study, caplog):
    project.fake(step_s=0.02, faults=[{"kind": "subclass", "mode": "flattered"}])
    result = study(tune=["max-num-seqs=4"], confirm=2)
    assert "Real launches contradict the trials" in caplog.text
    assert [(trial["mode"], trial["feasible"]) for trial in result.to_dict()["trials"][1:]] == [
        ("live", False),
        ("launched", True),
    ]


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        (
            {"kind": "exit", "log": "ValueError: No available memory for the cache blocks."},
            "failed",
            "No memory is left",
        ),
        pytest.param({"kind": "hang"}, "failed", "hung at start-up", marks=pytest.mark.full),
        ({"kind": "stall", "after": 6}, "failed", "stalled"),
        (
            {"kind": "crash", "after": 6, "log": "torch.OutOfMemoryError: CUDA out of memory."},
            "unsafe",
            "out of memory",
        ),
        ({"kind": "stream_error", "after": 6}, "failed", "error in the stream"),
        ({"kind": "short", "after": 6}, "failed", "came back short"),
    ],
    ids=lambda value: value["kind"] if isinstance(value, dict) else "",
)
def test_a_fault_costs_one_trial_and_reaches_optuna_as_a_constraint(project, study, fault, state, words):
    project.fake(faults=[fault | {"when": {"max-num-seqs": 4}}])
    result = study(relaunch=True, stall_timeout="1s")
    assert states(result) == {(None, 4): "complete", (2, 4): "complete", (4, 4): state}
    bad = next(trial for trial in result.trials if trial.state == state)
    assert words in bad.reason
    copy = optuna.load_study(study_name=result.name, storage="sqlite:///autotune.db")
    assert copy.trials[bad.number].values is None
    assert max(copy.trials[bad.number].constraints.values()) > 0
    assert {trial.number for trial in copy.best_trials} == {trial.number for trial in result.front}


@pytest.mark.full
def test_a_long_prefill_is_no_stall(project, study):
    project.fake(faults=[{"kind": "slow_prefill", "seconds": 5, "after": 7}])
    assert study(trials=1, stall_timeout="3s").trials[0].state == "complete"


def test_a_baseline_that_cannot_start_teaches_a_bound(project, study):
    log = "ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (5)."
    project.fake(faults=[{"kind": "exit", "log": log, "when": {"max-num-seqs": {"min": 6}}}])
    result = study(tune=["max-num-seqs=2,4,8,16"], confirm=2)
    assert (launched(project)[1], [trial.state for trial in result.trials].count("failed")) == (5, 1)
    assert not {8, 16} & set(launched(project))
    assert result.verdict.confirmed


def test_a_launch_that_another_process_spoilt_is_tried_again(project, study):
    project.fake(faults=[{"kind": "exit", "log": "Error in memory profiling.", "once": str(project.folder / "once")}])
    assert [trial.state for trial in study(trials=1).trials] == ["complete"]
    assert len(launched(project)) == 2


def test_failures_are_tried_again_only_when_asked(project, study):
    project.fake(faults=[{"kind": "exit", "when": {"max-num-seqs": 4}}])
    assert states(study(relaunch=True))[4, 4] == "failed"
    project.fake()
    assert states(study(relaunch=True))[4, 4] == "failed"
    assert states(study(relaunch=True, retry=True))[4, 4] == "complete"


@pytest.mark.full
def test_a_finalist_that_dies_in_the_burst_is_replaced(project, study):
    project.fake(step_s=0.01, faults=[{"kind": "crash", "in_flight": 100, "when": {"max-num-seqs": 8}}])
    result = study(
        "--max-num-seqs 1", tune=["max-num-seqs=3,8"], concurrency=8, confirm=3, output_tokens=4, relaunch=True
    )
    assert result.verdict.confirmed
    assert result.trials[result.verdict.trial].settings != {"max-num-seqs": 8}


@pytest.mark.full
def test_a_budget_that_cannot_hold_the_rounds_says_so_and_how_to_confirm(project):
    project.fake(startup_s=1)
    options = ("--tune", "max-num-seqs=4", "--concurrency", "4", "--budget", "12s", "--confirm", "4")
    done = project.study(*options, serve=("--max-num-seqs", "1"))
    assert done.stdout.index("the budget cannot hold") < done.stdout.index("Trial 0")
    assert "autotune confirm --name " in done.stdout
    assert not project.show()["verdict"]["confirmed"]
    project.fake()
    project.run("confirm")
    assert project.show()["verdict"]["confirmed"]


def test_the_budget_ends_a_trial_that_outlasts_it(project, study):
    project.fake(faults=[{"kind": "stall", "after": 7}])
    result = study(budget="3s")
    assert [(trial.state, trial.reason) for trial in result.trials] == [("interrupted", "The time budget ran out.")]
    assert result.verdict is None


@pytest.mark.full
def test_no_feasible_trial_exits_with_1_and_other_limits_need_no_engine(project):
    done = project.study("--trials", "2", "--concurrency", "1,4", "--slo", "e2e.p95<=1ms", status=1)
    assert "nearest miss" in done.stdout
    assert project.show()["verdict"] is None
    assert "serve ./tiny" in project.run("export", "--slo", "e2e.p95<=1h").stdout
    answer = json.loads(project.run("predict", "--concurrency", "2,64", "--json").stdout)
    assert answer["predicted"]
    assert answer["predictions"][0]["output_tokens_per_s"] < answer["predictions"][1]["output_tokens_per_s"]
    assert answer["error"]["throughput"] > 0
    assert len(project.events("launch")) == 1
    with sqlite3.connect(project.folder / "autotune.db") as db:
        assert db.execute("SELECT count(*) FROM autotune_requests").fetchone() == (16,)


@pytest.mark.serial
@pytest.mark.parametrize("under_load", [pytest.param(False, marks=pytest.mark.full), True])
def test_a_real_hog_is_stopped_and_the_study_goes_on(project, study, under_load):
    hog = {"kind": "hog", "bytes": 4 * GIB, "when": {"max-num-seqs": {"min": 8}}}
    faults = [hog | {"in_flight": 4}, {"kind": "stall", "in_flight": 4, "when": hog["when"]}] if under_load else [hog]
    # Answers last long enough for the requests to overlap, however slowly this host sends them.
    project.fake(step_s=0.02, faults=faults)
    floor = available_memory() - 3 * GIB
    options = {"tune": ["max-num-seqs=4,8,16"], "concurrency": "2,8", "memory_floor": f"{floor // MIB}MiB"}
    result = study("--max-num-seqs 2", relaunch=True, **options)
    found = states(result)
    assert found[8, 8 if under_load else 2] == "unsafe"
    assert found[16, 8 if under_load else 2] in ("unsafe", "invalid")
    assert found[4, 8] == "complete"
    assert not under_load or found[8, 2] == "complete"
    assert result.to_dict()["trials"][result.verdict.trial]["lowest_memory"] >= floor - MIB


@pytest.mark.serial
@pytest.mark.full
def test_a_baseline_that_trips_at_start_up_retreats_to_a_lower_cap(project, study):
    project.fake(faults=[{"kind": "hog", "bytes": 5 * GIB, "once": str(project.folder / "once")}])
    floor = f"{(available_memory() - 4 * GIB) // MIB}MiB"
    result = study("--kv-cache-memory-bytes 1G", memory_floor=floor, trials=2, unified_memory=True)
    assert [(trial.baseline, trial.state) for trial in result.trials] == [(True, "unsafe"), (True, "complete")]
    assert "--kv-cache-memory-bytes 536870912" in result.export()
