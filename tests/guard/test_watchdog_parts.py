"""The watchdog's parts, in states that are hard to bring about from outside."""

import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

from autotune.guard import watchdog
from autotune.guard.watchdog import tree
from autotune.guard.watchdog.channel import KILL_ALL, Channel


@pytest.mark.parametrize("pidfd", [True, False])
def test_a_reused_pid_is_not_killed(pidfd, monkeypatch):
    if not pidfd:
        monkeypatch.delattr("signal.pidfd_send_signal", raising=False)
    with subprocess.Popen(["sleep", "20"]) as child:
        (process,) = (p for p in tree.descendants(psutil.Process().pid) if p.pid == child.pid)
        assert not tree.kill(process._replace(started=process.started - 1))
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.05)
        assert tree.kill(process)
        assert child.wait(20) == -9
    assert not tree.kill(process)


def test_a_process_name_cannot_confuse_the_table(tmp_path):
    program = tmp_path / "a) Z 1 (b"
    program.symlink_to(sys.executable)
    with subprocess.Popen([program, "-I", "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        family = tree.descendants(psutil.Process().pid)
        child.kill()
    assert [process.alive for process in family if process.pid == child.pid] == [True]


@pytest.mark.timeout(60)
def test_an_owner_that_does_not_read_holds_nothing_up_and_loses_nothing():
    ours, theirs = socket.socketpair()
    channel = Channel(theirs.detach())
    sent = 0
    while channel.flush():
        channel.send("memory", sent, 0)
        sent += 1
    channel.send("ended", -9)
    closer = threading.Thread(target=channel.close)
    closer.start()
    with ours, ours.makefile() as lines:
        messages = [json.loads(line) for line in lines]
    closer.join()
    assert messages == [*(["memory", number, 0] for number in range(sent)), ["ended", -9]]


def test_an_owner_that_dies_while_sending_the_launch_starts_nothing():
    ours, theirs = socket.socketpair()
    channel = Channel(theirs.detach())
    with ours:
        ours.sendall(b'{"argv": ["sle')
    assert channel.receive_launch() is None
    assert channel.receive_orders(0) == bytes([KILL_ALL])
    channel.close()


def test_the_watchdog_needs_only_the_standard_library():
    code = (
        "import sys; sys.path.append(sys.argv[1]); import watchdog.main\n"
        "print(*sorted({name.partition('.')[0] for name in sys.modules} - sys.stdlib_module_names))"
    )
    line = [sys.executable, "-I", "-S", "-c", code, Path(watchdog.__file__).parents[1]]
    assert subprocess.check_output(line, text=True).split() == ["__main__", "watchdog"]
