"""`autotune guard`"""

import signal
import subprocess

import hog
import psutil
import pytest
from harness import is_alive, wait_for

from autotune.guard.guarded import available_memory, cgroup_room
from autotune.units import GIB, MIB

PARENT = "setsid sleep 600 >/dev/null 2>&1 & echo $$ $!; while :; do sleep 0.05; done"


def test_streams_arguments_and_status_pass_through(project):
    script = 'read line; echo "$line $1"; echo problem >&2; exit 7'
    process = project.start("guard", "--", "sh", "-c", script, "sh", "--memory-floor", stdin=subprocess.PIPE)
    stdout, stderr = process.communicate("hello\n")
    assert (process.returncode, stdout) == (7, "hello --memory-floor\n")
    assert stderr.endswith("problem\n")


def test_each_signal_is_passed_on_and_the_fatal_one_sets_the_status(project):
    names = ["HUP", "INT", "QUIT", "USR1", "USR2"]
    traps = "".join(f"trap 'echo {name}' {name}; " for name in names)
    process = project.start("guard", "--", "sh", "-c", traps + PARENT, preexec_fn=default_signals)
    pids = [int(pid) for pid in process.stdout.readline().split()]
    for name in names:
        process.send_signal(signal.Signals[f"SIG{name}"])
        assert process.stdout.readline() == f"{name}\n"
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert not any(map(is_alive, pids))


def default_signals():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.parametrize("victim", ["guard", "watchdog"])
def test_the_command_never_runs_on_unguarded(project, victim):
    process = project.start("guard", "--", "sh", "-c", PARENT)
    pids = [int(pid) for pid in process.stdout.readline().split()]
    (process if victim == "guard" else psutil.Process(process.pid).children()[0]).kill()
    assert process.wait() == (-9 if victim == "guard" else 3)
    assert wait_for(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("-- ./absent", "Cannot run ./absent"), ("--memory-floor 900TiB -- touch started", "lower --memory-floor")],
)
def test_what_cannot_start_is_bad_input(project, arguments, words):
    assert words in project.run("guard", *arguments.split(), status=2).stderr
    assert not (project.folder / "started").exists()


@pytest.mark.serial
def test_a_command_that_crosses_the_floor_is_stopped_with_status_3(project):
    if min(available_memory(), cgroup_room() or available_memory()) < 5 * GIB:
        pytest.skip("needs 5 GiB of free memory")
    floor = f"{(available_memory() - GIB) // MIB}MiB"
    result = project.run("guard", "--memory-floor", floor, "--", *hog.command(3072, hold=5), status=3)
    assert "stopped the command" in result.stderr
    assert "floor" in result.stderr.splitlines()[-1]
