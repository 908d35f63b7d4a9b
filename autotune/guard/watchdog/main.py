"""The watchdog's life: start the command, watch, kill, clean up."""

import errno
import os
import signal
import time
from pathlib import Path

from . import farewell, rules, shm
from .channel import KILL_ALL, REPORT_INTERVAL, Channel
from .command import Command, protect_self
from .samples import Sample, Sampler

# Freeing 100 GiB takes seconds. A process that outlasts this is stuck in a driver; its SIGKILL stays pending.
DEATH_TIMEOUT = 30.0
# When memory is not the trouble, the kill can wait this long for a last look at /dev/shm.
LAST_LOOK = 0.1


class Watchdog:
    def __init__(self, channel: Channel, floor: int, root: Path, owner: int, mark: int) -> None:
        self._channel = channel
        self._floor = floor
        self._owner = owner
        self._mark = mark
        self._sampler = Sampler(root)
        self._surveyor = shm.Surveyor(mark)
        self._reported = self._surveyor.found
        self._samples: list[Sample] = []
        self._lowest: int | None = None
        self._report_due = 0.0

    def run(self, argv: list[bytes], env: dict[bytes, bytes], farewells: list[list[bytes]]) -> None:
        self._sample()
        reason = rules.decide(self._samples, self._floor)
        self._report()
        if reason:
            self._channel.send("ending", "tripped", f"The command was not started: {_lower_first(reason)}")
            self._channel.send("ended", None)
            return
        try:
            command = Command(argv, env, self._mark)
        except (OSError, ValueError) as error:
            self._channel.send("refused", getattr(error, "errno", None) or errno.EINVAL)
            return
        try:
            protect_self()
            self._surveyor.start()
            self._channel.send("started")
            cause, reason = self._watch(command)
            if cause != "tripped":
                self._surveyor.finish(LAST_LOOK)
        finally:
            command.kill()
        self._channel.send("ending", cause, reason)
        self._await_death(command)
        farewell.run(farewells, env, self._keep_reporting)
        self._report()
        shm.remove(self._surveyor.found)
        self._channel.send("ended", command.status)

    def _watch(self, command: Command) -> tuple[str, str]:
        while True:
            now = self._sample()
            if reason := rules.decide(self._samples, self._floor):
                return "tripped", reason
            if command.has_exited():
                return "exited", ""
            if now >= self._report_due:
                # A fork of the owner can hold the socket open after the owner has died.
                if os.getppid() != self._owner:
                    return "stopped", ""
                self._report()
            interval = rules.interval(self._samples, self._floor)
            if interval == rules.APPROACH_INTERVAL:
                self._surveyor.hurry()
            for order in self._channel.receive_orders(now + interval - time.monotonic()):
                if order == KILL_ALL:
                    return "stopped", ""
                command.signal(order)

    def _await_death(self, command: Command) -> None:
        """Kills again until nothing is left, since a process can fork between being listed and killed."""
        start = now = self._sample()
        while not command.is_gone() and now < start + DEATH_TIMEOUT:
            time.sleep(min(max(now - start, rules.APPROACH_INTERVAL), rules.CALM_INTERVAL))
            command.kill()
            now = self._keep_reporting()

    def _keep_reporting(self) -> float:
        now = self._sample()
        if now >= self._report_due:
            self._report()
        return now

    def _sample(self) -> float:
        sample = self._sampler.take()
        self._samples.append(sample)
        self._lowest = sample.available if self._lowest is None else min(self._lowest, sample.available)
        return sample.time

    def _report(self) -> None:
        now = self._samples[-1].time
        self._samples = rules.recent(self._samples)
        self._report_due = now + REPORT_INTERVAL - rules.CALM_INTERVAL / 2
        # While the owner is not reading, one point grows longer instead of many piling up.
        if self._lowest is not None and self._channel.flush():
            self._channel.send("memory", now, self._lowest)
            self._lowest = None
            if self._reported != self._surveyor.found:
                self._reported = self._surveyor.found
                self._channel.send("segments", *self._reported)


def main(descriptor: int) -> None:
    # A service manager signals every process of a service. The owner decides what that means for the
    # command. These get a handler because the command would inherit SIG_IGN.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = Channel(descriptor)
    if launch := channel.receive_launch():
        # Latin-1 carries any bytes through JSON, whatever the locale.
        argv, *farewells = ([word.encode("latin-1") for word in words] for words in launch["commands"])
        env = {name.encode("latin-1"): value.encode("latin-1") for name, value in launch["env"].items()}
        root = Path(os.fsdecode(launch["root"].encode("latin-1")))
        Watchdog(channel, launch["floor"], root, launch["owner"], launch["mark"]).run(argv, env, farewells)
        if os.getppid() == launch["owner"]:
            channel.close()


def _lower_first(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]
