"""A real watchdog and real processes, on a host whose memory is made up."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from test_watchdog_samples import FakeHost

from autotune.guard import guarded
from autotune.guard.guarded import Ending, Guarded, end_leftovers, new_identity
from autotune.units import GIB

FLOOR = 8 * GIB
# Four sleepers: the top process, a child, a child in a new session, and a daemon with an empty environment.
FAMILY = ["sh", "-c", "sleep 60 & setsid sleep 60 & (setsid env -i sleep 60 &); exec sleep 60"]
OWNER = """
import os, sys, time
from autotune.guard.guarded import Guarded
with Guarded(sys.argv[3:], floor=0, identity=sys.argv[1]) as command:
    if sys.argv[2] == "fork" and os.fork() == 0:
        time.sleep(60)
        os._exit(0)
    print(command.pids()[0], flush=True)
    command.wait(60)
"""


def until(condition, timeout: float = 20):
    deadline = time.monotonic() + timeout
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return result


def living(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def watchdog_of(command: Guarded) -> psutil.Process:
    return psutil.Process(command.pids()[0]).parent()


def sleepers(watchdog: psutil.Process) -> list[psutil.Process]:
    """The processes of FAMILY, once it has settled."""

    def settled():
        with suppress(psutil.NoSuchProcess):
            family = watchdog.children(recursive=True)
            return [process.name() for process in family] == ["sleep"] * 4 and family

    family = until(settled)
    assert family
    return family


@contextmanager
def owner(argv: list[str], identity: str, mode: str = "plain"):
    """Another process that guards `argv`, and its watchdog."""
    line = [sys.executable, "-c", OWNER, identity, mode, *argv]
    with subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            yield process, psutil.Process(int(process.stdout.readline())).parent()
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            end_leftovers(identity)


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@pytest.fixture
def bystander():
    """A process of the same name and parent as the watchdog's, which must outlive the test."""
    with subprocess.Popen(["sleep", "60"]) as process:
        yield
        status = process.poll()
        process.kill()
    assert status is None


def output_of(argv, tmp_path, **options) -> bytes:
    with (
        (tmp_path / "log").open("wb") as log,
        Guarded(argv, floor=0, output=log.fileno(), **options) as command,
    ):
        assert command.wait(20).status == 0
    return (tmp_path / "log").read_bytes()


@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -9 $$", -9)])
def test_the_status_is_passed_on(script, status):
    with Guarded(["sh", "-c", script], floor=0) as command:
        ending = command.wait(20)
    assert (ending.cause, ending.status) == ("exited", status)
    assert command.stop(1) == command.wait(0) == ending
    assert command.pids() == []


def test_output_is_merged_and_any_bytes_reach_the_command(tmp_path):
    odd = "é\n" + os.fsdecode(b"\xff")
    env = {"PATH": os.defpath, "ODD": odd, "LONG": "x" * 100_000, "LONGER": "y" * 120_000}
    script = 'printf %s "$0"; cat; printf %s "$ODD${#LONG}" >&2'
    assert output_of(["sh", "-c", script, odd], tmp_path, env=env) == os.fsencode(odd * 2) + b"100000"


def test_streams_are_inherited_by_default(capfd):
    with Guarded(["sh", "-c", "echo out; echo err >&2"], floor=0) as command:
        command.wait(20)
    assert capfd.readouterr() == ("out\n", "err\n")


def test_the_command_inherits_nothing_of_the_watchdog(tmp_path):
    assert output_of(["env"], tmp_path, env={"A": "b"}) == b"A=b\n"
    assert output_of(["sh", "-c", "ls /proc/$$/fd; true"], tmp_path).split() == [b"0", b"1", b"2"]
    assert int(output_of(["sh", "-c", "sleep 0.1; nice"], tmp_path)) == os.nice(0)


def test_an_owner_with_closed_streams_can_guard():
    code = (
        "import os; from autotune.guard.guarded import Guarded; os.closerange(0, 3)\n"
        "with Guarded(['sh', '-c', 'echo x; exit 5'], floor=0) as command: os._exit(command.wait(20).status)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 5


def test_the_command_is_the_first_victim_and_its_secrets_stay_off_the_watchdog():
    with Guarded(["sh", "-c", "sleep 60", "s3cret"], floor=0, env={"KEY": "s3cret"}) as command:
        top, watchdog = command.pids()[0], watchdog_of(command)
        assert Path(f"/proc/{top}/oom_score_adj").read_text() == "1000\n"
        assert (os.getsid(top), os.getsid(watchdog.pid)) == (top, watchdog.pid)
        assert "s3cret" not in f"{watchdog.cmdline()} {watchdog.environ()}"


def test_a_command_that_cannot_run_raises_and_leaves_nothing(tmp_path):
    (tmp_path / "plain").touch()
    before = psutil.Process().children()
    for name, error in [("missing", FileNotFoundError), ("plain", PermissionError)]:
        with pytest.raises(error, match=name), Guarded([str(tmp_path / name)], floor=0):
            pass
    with pytest.raises(OSError, match="Invalid argument"), Guarded(["echo", "a\0b"], floor=0):
        pass
    assert set(psutil.Process().children()) <= set(before)


def test_nothing_starts_under_the_floor(host, tmp_path):
    host.set_memory(7 * GIB)
    with Guarded(["touch", str(tmp_path / "ran")], floor=FLOOR, root=host.root) as command:
        ending = command.wait(0)
    assert (ending.cause, ending.status) == ("tripped", None)
    assert "not started" in ending.reason
    assert not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("bystander")
def test_a_trip_ends_the_whole_tree(host):
    with Guarded(FAMILY, floor=FLOOR, root=host.root) as command:
        family = sleepers(watchdog_of(command))
        assert sorted(command.pids()) == sorted(process.pid for process in family)
        assert command.wait(0) is None
        host.set_memory(7 * GIB)
        reason = "Available memory was down to 7.00 GiB, under the floor of 8.00 GiB."
        assert command.wait(20) == Ending("tripped", -9, reason)
        assert living(family) == []


def test_a_cgroup_that_fills_trips(host):
    host.join_v2("/")
    host.set_v2("sys/fs/cgroup", 4 * GIB, anon=0, cache=4 * GIB)
    with Guarded(["sleep", "60"], floor=FLOOR, root=host.root) as command:
        assert command.wait(0.2) is None
        host.set_v2("sys/fs/cgroup", 4 * GIB, anon=4 * GIB)
        assert "cgroup's limit of 4.00 GiB" in command.wait(20).reason


def test_thrashing_near_the_floor_trips(host):
    host.set_memory(9 * GIB)
    host.set_stalled(0)
    start = time.monotonic()
    with Guarded(["sleep", "20"], floor=FLOOR, root=host.root) as command:
        while not (ending := command.wait(0.02)):
            host.set_stalled(time.monotonic() - start)
    assert "stalled on memory" in ending.reason


def test_a_tree_that_keeps_forking_is_still_ended():
    identity = new_identity()
    script = "for i in $(seq 300); do setsid sleep 60 & done; wait"
    with Guarded(["setsid", "-w", "sh", "-c", script], floor=0, identity=identity) as command:
        assert until(lambda: len(command.pids()) > 10)
    assert end_leftovers(identity) == 0


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("how", ["leaving", "stop", "top dies"])
def test_every_ending_takes_the_escapees_along(how):
    with Guarded(FAMILY, floor=0) as command:
        family = sleepers(watchdog_of(command))
        if how == "stop":
            command.stop(20)
        elif how == "top dies":
            command.signal(signal.SIGUSR1)
            command.wait(20)
    ending = command.wait(0)
    expected = {"leaving": ("stopped", -9), "stop": ("stopped", -15), "top dies": ("exited", -signal.SIGUSR1)}
    assert (ending.cause, ending.status) == expected[how]
    assert living(family) == []


@pytest.mark.parametrize(("trap", "grace", "status"), [("sleep 0.2; exit 3", 20, 3), ("", 0.2, -9)])
def test_stop_gives_grace_and_then_kills(trap, grace, status):
    with Guarded(["sh", "-c", f"trap '{trap}' TERM; sleep 60 & wait"], floor=0) as command:
        assert until(lambda: len(command.pids()) == 2)
        endings = []
        other = threading.Thread(target=lambda: endings.append(command.wait(None)))
        other.start()
        assert command.stop(grace).status == status
        other.join()
    assert endings == [command.wait(0)]


def test_a_signal_from_before_the_start_is_delivered():
    command = Guarded(["sleep", "60"], floor=0)
    command.signal(signal.SIGTERM)
    with command:
        assert command.wait(20).status == -signal.SIGTERM


def test_a_launch_outlives_the_thread_that_started_it():
    command = Guarded(["sleep", "60"], floor=0)
    starter = threading.Thread(target=command.__enter__)
    starter.start()
    starter.join()
    ending = command.wait(0.2)
    command.stop(0)
    assert ending is None


def test_the_watchdog_shrugs_off_the_signals_of_a_terminal_or_service_manager():
    with Guarded(["sleep", "60"], floor=0) as command:
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGQUIT):
            watchdog_of(command).send_signal(number)
        assert command.wait(0.3) is None


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_command_does_not_run_on_without_the_watchdog(number, monkeypatch):
    with Guarded(FAMILY, floor=0) as command:
        watchdog = watchdog_of(command)
        family = sleepers(watchdog)
        monkeypatch.setattr(guarded, "SILENT_SECONDS", 1)
        watchdog.send_signal(number)
        ending = command.wait(20)
        assert ending.cause == "lost"
        assert "GiB available" in ending.reason
        assert living([watchdog, *family]) == []


def test_a_watchdog_that_cannot_read_memory_ends_the_command(host):
    with Guarded(["sleep", "60"], floor=FLOOR, root=host.root) as command:
        top = psutil.Process(command.pids()[0])
        host.write("proc/meminfo", "")
        assert command.wait(20).cause == "lost"
        assert living([top]) == []


@pytest.mark.usefixtures("bystander")
@pytest.mark.parametrize("mode", ["plain", "fork"])
def test_killing_the_owner_ends_the_tree(mode):
    with owner(FAMILY, new_identity(), mode) as (process, watchdog):
        family = sleepers(watchdog)
        process.kill()
        assert until(lambda: not living([watchdog, *family]))


@pytest.mark.usefixtures("bystander")
def test_killing_both_ends_the_group_and_leaves_escapees_that_can_be_found():
    identity = new_identity()
    with owner(FAMILY, identity) as (process, watchdog), Guarded(["sleep", "60"], floor=0) as other_launch:
        family = sleepers(watchdog)
        escapees = [p for p in family if os.getsid(p.pid) == p.pid][1:]
        process.send_signal(signal.SIGSTOP)
        watchdog.kill()
        process.kill()
        assert len(escapees) == 2
        assert until(lambda: set(living(family)) == set(escapees))
        assert end_leftovers(new_identity()) == 0
        assert end_leftovers(identity) == 2
        assert living(family) == []
        assert other_launch.wait(0.1) is None


def test_memory_is_recorded_with_its_dips(host):
    with Guarded(["sleep", "60"], floor=FLOOR, root=host.root) as command:
        start = time.monotonic()
        host.set_memory(50 * GIB)
        assert command.lowest(start) == 50 * GIB
        assert until(lambda: command.memory()[-1][1] == 50 * GIB)
        host.set_memory(90 * GIB)
        assert until(lambda: command.memory()[-1][1] == 90 * GIB)
        assert (command.lowest(start), command.lowest(time.monotonic())) == (50 * GIB, 90 * GIB)
        times = [moment for moment, _ in command.memory()]
    assert times == sorted(times)
    assert times[0] >= 0
    assert len(times) <= 2 + 5 * (times[-1] - times[0])
