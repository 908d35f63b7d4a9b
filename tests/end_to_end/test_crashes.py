"""However a study is cut short, no engine is left, no finished trial is lost, and the same command resumes."""

import contextlib
import fcntl
import os
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import termios

import pytest
from harness import TINY_MODEL, is_alive, wait_for
from inprocess import invoke, show, study
from models import model_folder

SEARCH = ("--tune", "max-num-seqs=2", "--concurrency", "2", "--trials", "2", "--relaunch")
STALL = {"kind": "stall", "when": {"max-num-seqs": 2}}
HANG = {"kind": "hang", "when": {"max-num-seqs": 2}}


def start_and_get_stuck(project, *options, fault=STALL, **keywords):
    """The baseline's trial finishes, and the next launch gets no further than the fault."""
    project.fake(faults=[fault])
    process = project.start(*project.study_arguments(*SEARCH, *options), **keywords)

    def stuck():
        assert not process.poll(), process.communicate()
        launches = project.events("launch")
        sign = project.events("request" if fault is STALL else "child")
        return len(launches) == 2 and sign and sign[-1]["time"] > launches[1]["time"]

    wait_for(stuck, 120)
    return process


def states(project):
    return [trial["state"] for trial in show(project)["trials"]]


def assert_resumes(project):
    before = show(project)["trials"][0]
    assert before["state"] == "complete"
    project.fake()
    assert "Resuming" in study(project, *SEARCH).stdout
    assert show(project)["trials"][0] == before
    assert states(project) == ["complete", "interrupted", "complete"]
    assert (len(project.events("launch")), project.living_engines()) == (3, [])


@pytest.mark.parametrize(
    ("number", "fault"),
    [
        (signal.SIGINT, STALL),
        (signal.SIGTERM, HANG),
        pytest.param(signal.SIGINT, HANG, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, STALL, marks=pytest.mark.full),
    ],
)
def test_an_interruption(project, number, fault):
    process = start_and_get_stuck(project, fault=fault, start_new_session=True)
    os.killpg(process.pid, number)
    stdout, stderr = process.communicate()
    assert (process.returncode, project.living_engines()) == (130, [])
    assert "run the same command to resume" in stdout
    assert "Traceback" not in stderr
    assert states(project) == ["complete", "interrupted"]
    assert_resumes(project)


@pytest.mark.full
def test_a_dropped_connection(project):
    def log_in():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    ours, theirs = os.openpty()
    with subprocess.Popen(["cat"], stdin=ours, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as terminal:
        os.close(ours)
        try:
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
            process = start_and_get_stuck(project, **streams, start_new_session=True, preexec_fn=log_in)
        finally:
            terminal.kill()
            os.close(theirs)
    status = process.wait()
    assert project.living_engines() == []
    assert_resumes(project)
    assert status == 130


@pytest.mark.full
def test_a_study_outlives_the_reader_of_its_output(project):
    process = project.start(*project.study_arguments(*SEARCH))
    process.stdout.close()
    assert process.wait() == 0
    assert states(project) == ["complete", "complete"]


def test_kill_9_and_a_second_runner(project):
    process = start_and_get_stuck(project)
    assert f"already running, in process {process.pid}" in study(project, *SEARCH, status=2).stderr
    assert len(project.living_engines()) == 2
    process.kill()
    wait_for(lambda: not project.living_engines())
    assert "cut short" in invoke(project, "show").stdout
    assert_resumes(project)


def test_after_a_reboot_the_open_launch_is_unsafe_until_the_user_retries(project):
    start_and_get_stuck(project, fault=HANG).kill()
    wait_for(lambda: not project.living_engines())
    change = "update autotune_launches set record = json_set(record, '$.boot_id', 'earlier'), boot_id = 'earlier'"
    with contextlib.closing(sqlite3.connect(project.folder / "autotune.db")) as connection, connection:
        connection.execute(change)
    project.fake()
    study(project, *SEARCH, "--trials", "5")
    assert states(project) == ["complete", "unsafe"]
    assert "rebooted" in show(project)["trials"][1]["reason"]
    assert len(project.events("launch")) == 2
    study(project, *SEARCH, "--retry")
    assert states(project) == ["complete", "unsafe", "complete"]


@pytest.mark.full
def test_a_detached_study_is_shown_and_stopped(project):
    stdout, _ = (process := start_and_get_stuck(project, "--detach")).communicate()
    runner = int(re.search(r"as process (\d+)", stdout)[1])
    try:
        assert (process.returncode, os.getsid(runner)) == (0, runner)
        assert f"Running as process {runner}" in invoke(project, "show").stdout
        assert "already running" in study(project, *SEARCH, status=2).stderr
        assert "Stopped" in invoke(project, "stop").stdout
        assert (show(project)["running"], project.living_engines()) == (False, [])
        wait_for(lambda: not is_alive(runner))
    finally:
        if is_alive(runner):
            os.kill(runner, signal.SIGKILL)
    assert "not running" in invoke(project, "stop").stdout
    assert "Trial 0" in next(project.folder.glob("autotune.db.files/*run.log")).read_text()
    assert_resumes(project)


@pytest.mark.full
def test_a_study_whose_files_were_deleted_is_still_seen_and_stopped(project):
    process = start_and_get_stuck(project)
    shutil.rmtree(project.folder / "autotune.db.files")
    assert "already running" in study(project, *SEARCH, status=2).stderr
    assert "Stopped" in invoke(project, "stop").stdout
    process.communicate()
    assert (states(project), project.living_engines()) == (["complete", "interrupted"], [])


def test_a_full_disk(project):
    process = start_and_get_stuck(project, "--stall-timeout", "600s")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))
    # The engine's death is the next thing that the study has to write down.
    os.kill(project.events("launch")[1]["pid"], signal.SIGTERM)
    _, stderr = process.communicate()
    assert (process.returncode, project.living_engines()) == (1, [])
    assert "disk is full" in stderr
    assert "Traceback" not in stderr
    assert_resumes(project)


@pytest.mark.parametrize("what", ["workload", "engine version", "model"])
def test_a_change_is_never_mixed_into_the_old_study(project, what):
    study(project)
    old = show(project)
    if what == "workload":
        project.write_workload({"text": f"Another passage, number {n}"} for n in range(64))
    elif what == "engine version":
        project.fake(version="0.33.0")
    else:
        model_folder(project.folder / "tiny", TINY_MODEL | {"num_hidden_layers": 3})
    assert f"the {what} changed" in study(project, "--name", old["name"], status=2).stderr
    assert f"the {what} changed" in study(project).stdout
    assert show(project)["name"] != old["name"]
    assert show(project, "--name", old["name"]) == old
