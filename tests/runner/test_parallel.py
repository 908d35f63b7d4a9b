"""Launches side by side on one machine, whose GPUs are only a list."""

import itertools
import signal

import psutil
import pytest
from harness import is_alive, wait_for
from inprocess import study

from autotune.guard.guarded import available_memory
from autotune.units import GIB, MIB

TWO = ("--gpus", "0,1,2,3", "--parallel", "2", "--relaunch", "--concurrency", "2,4")


@pytest.mark.full
def test_launches_have_their_own_gpus_and_ports_and_no_trial_is_made_twice(project):
    project.fake(startup_s=0.5, step_s=0.02)
    project.env["VLLM_PORT"] = "29600"
    done = project.study(*TWO, "--tune", "max-num-seqs=1,2,3,4", "--confirm", "2")
    assert "the list is trusted" in done.stderr
    found, launches = project.show(), project.events("launch")
    points = [(trial["settings"].get("max-num-seqs"), trial["load"]) for trial in found["trials"]]
    assert sorted(points, key=str) == sorted(itertools.product((None, 1, 2, 3, 4), (2, 4)), key=str)
    assert {trial["place"] for trial in found["trials"]} == {"GPU 0,1", "GPU 2,3"}
    assert len({launch["flags"]["port"] for launch in launches}) == len(launches)
    assert len({launch["env"]["VLLM_PORT"] for launch in launches[:5]}) == 5
    assert min(later["time"] - first["time"] for first, later in itertools.pairwise(launches)) > 0.5
    devices = [launch["env"]["CUDA_VISIBLE_DEVICES"] for launch in launches]
    assert (set(devices[:5]), set(devices[5:])) == ({"0,1", "2,3"}, {"0,1"})
    assert 2 * launches[0]["flags"]["gpu-memory-utilization"] < 1
    assert found["verdict"]["confirmed"]
    assert found["verdict"]["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert not project.living_engines()


@pytest.mark.full
def test_the_limit_on_trials_counts_those_that_are_running(project):
    project.study(*TWO, "--tune", "max-num-seqs=1,2,3,4", "--trials", "3")
    assert len(project.show()["trials"]) == 3


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.full
def test_an_interruption_ends_every_launch_and_the_study_resumes(project, number):
    project.fake(faults=[{"kind": "hang", "when": {"max-num-seqs": {"max": 4}}}])
    arguments = project.study_arguments(*TWO, "--no-unified-memory", "--tune", "max-num-seqs=1,2")
    running = project.start(*arguments)
    wait_for(lambda: len(project.events("launch")) == 3)
    family = [process.pid for process in psutil.Process(running.pid).children(recursive=True)]
    running.send_signal(number)
    assert "Traceback" not in running.communicate()[1]
    assert running.returncode == (130 if number == signal.SIGINT else -number)
    wait_for(lambda: not any(map(is_alive, family)))
    project.fake()
    project.run(*arguments)
    assert sorted(trial["state"] for trial in project.show()["trials"]) == ["complete"] * 6 + ["interrupted"] * 2


@pytest.mark.full
def test_a_worker_that_dies_is_replaced(project):
    project.fake(faults=[{"kind": "hang", "when": {"max-num-seqs": 1}, "once": str(project.folder / "once")}])
    running = project.start(*project.study_arguments(*TWO, "--tune", "max-num-seqs=1"))
    wait_for((project.folder / "once").exists)
    psutil.Process(project.events("launch")[-1]["pid"]).parent().parent().kill()
    running.communicate()
    assert running.returncode == 0
    own = [trial["state"] for trial in project.show()["trials"] if not trial["baseline"]]
    assert own == ["interrupted", "complete", "complete"]
    assert not project.living_engines()


@pytest.mark.serial
@pytest.mark.full
def test_a_neighbours_memory_is_not_blamed_on_its_victim(project):
    hog = {"kind": "hog", "bytes": 5 * GIB, "seconds": 2, "when": {"max-num-seqs": 64}}
    project.fake(
        faults=[hog, {"kind": "stall", "after": 6, "when": {"max-num-seqs": 256}, "once": str(project.folder / "once")}]
    )
    floor = f"{(available_memory() - 3 * GIB) // MIB}MiB"
    project.study(
        *TWO,
        "--concurrency",
        "2",
        "--no-unified-memory",
        "--memory-floor",
        floor,
        "--tune",
        "max-num-seqs=64",
        "--stall-timeout",
        "20s",
    )
    trials = project.show()["trials"]
    assert [trial["state"] for trial in trials if not trial["baseline"]] == ["interrupted", "unsafe"]
    assert [trial["state"] for trial in trials if trial["baseline"]] == ["interrupted", "complete"]
    assert all("tried again alone" in trial["reason"] for trial in trials if trial["state"] == "interrupted")


@pytest.mark.parametrize(
    ("options", "serve", "said"),
    [
        (("--parallel", "2"), (), "--gpus 0,1,2,3"),
        (("--parallel", "3", "--gpus", "0,1"), (), "do not fit on 2 GPUs"),
        (("--parallel", "2", "--gpus", "0,1"), ("-tp", "2"), "2 launches of 2 GPUs"),
        (("--parallel", "2", "--gpus", "0,1", "--tune", "tensor-parallel-size=1,2"), (), "2 launches of 2 GPUs"),
        (("--gpus", "0"), ("-tp", "2"), "needs 2 GPUs, and 1"),
        (
            ("--parallel", "2", "--gpus", "0,1", "--memory-floor", f"{available_memory() // MIB - 4096}MiB"),
            (),
            "Lower --parallel",
        ),
    ],
)
def test_launches_that_cannot_fit_are_refused(project, options, serve, said):
    assert said in study(project, *options, serve=serve, status=2).stderr
    assert not project.events("launch")
