"""One life of a vLLM process tree."""

import contextlib
import re
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn, Self

import psutil

from autotune.engine.command import ServeCommand
from autotune.engine.endpoint import Endpoint
from autotune.engine.installation import engine_environment
from autotune.engine.live import MODULE, LiveControl, NotLive
from autotune.engine.logs import Facts, explain, read_facts
from autotune.engine.secrets import Scrubber, Secrets, reveal
from autotune.errors import InputError
from autotune.guard.gpu import GpuWatch
from autotune.guard.guarded import Guarded
from autotune.replay.calls import Call
from autotune.replay.client import Replay
from autotune.replay.load import Load
from autotune.replay.metrics import Timing
from autotune.replay.watch import EngineWatch
from autotune.runner.log import EngineLog
from autotune.runner.outcome import Aborted, Outcome
from autotune.units import format_duration

_TICK_S = 0.1
_GRACE_S = 10
# A start that neither logs nor computes for this many stall timeouts has hung, and so has any after two hours.
_QUIET_START = 5
_LONGEST_START_S = 2 * 3600
# How clients reach the server. Trials use plain HTTP on loopback instead.
_TRANSPORT = ("host", "port", "uds", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs")


GiveUp = Callable[[Sequence[Timing]], str | None]
"""Given the requests that have ended, says why the pass should stop early."""


@dataclass(frozen=True)
class Site:
    """What all launches of a study share."""

    floor: int
    stall_timeout: float
    secrets: Secrets = field(default_factory=dict, repr=False)


def _ignore(done: int, total: int) -> None:
    pass


class Launch:
    """Entering starts the engine under the watchdog, and leaving ends its whole tree.

    Methods raise `Aborted` when the engine is lost. While they wait they call `tick` with the requests done
    and their total, and `tick` may raise to end the launch.
    """

    def __init__(
        self,
        command: ServeCommand,
        site: Site,
        log_path: Path,
        identity: str | None = None,
        tick: Callable[[int, int], None] = _ignore,
        live: LiveControl | None = None,
    ) -> None:
        self.live = live
        self.command, self._site, self._log_path, self._tick = command, site, log_path, tick
        self._identity = identity
        self._port = _free_port()
        self._scrub = Scrubber(site.secrets.values())
        self._mark = 0
        self._loaded = False
        keys = (*command.values("api-key"), command.env.get("VLLM_API_KEY", ""))
        key = reveal(command, keys[0], site.secrets) or None
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}/v1", command.served_name, key)
        self.facts = Facts()
        self.start_s = 0.0

    def __enter__(self) -> Self:
        command = self.command.without(*_TRANSPORT).with_settings({"host": "127.0.0.1", "port": self._port})
        if self.live:
            try:
                command = self.live.install(command)
            except OSError as error:
                raise NotLive(f"autotune's scheduler could not be written ({error.strerror})") from None
        secrets = self._site.secrets
        argv = [reveal(command, word, secrets) for word in command.argv]
        env = engine_environment({name: reveal(command, value, secrets) for name, value in command.env.items()})
        self._log = EngineLog(self._log_path, self._scrub)
        self.began = time.monotonic()
        self.guarded = Guarded(
            argv, floor=self._site.floor, env=env, output=self._log.descriptor, identity=self._identity
        )
        try:
            self.guarded.__enter__()
        except OSError as error:
            raise InputError(f"Cannot run {argv[0]}: {error.strerror}.", "Name a working vLLM with --vllm.") from None
        finally:
            self._log.detach()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            self.guarded.stop(1 if error else _GRACE_S)
        finally:
            self.guarded.__exit__()
            self._log.finish()
            if self.live:
                self.live.remove()

    def wait_until_ready(self) -> None:
        moved, lines, cpu_s = self.began, 0, 0.0
        while not self._is_ready():
            self.check()
            now = time.monotonic()
            if now - moved > 1 and (self._log.lines > lines or self._cpu_s() > cpu_s + 0.05 * (now - moved)):
                moved, lines, cpu_s = now, self._log.lines, self._cpu_s()
            if now - moved > _QUIET_START * self._site.stall_timeout or now - self.began > _LONGEST_START_S:
                self._abort(f"vLLM hung at start-up: it was not ready after {format_duration(now - self.began)}.")
            self.guarded.wait(_TICK_S)
        self.start_s = time.monotonic() - self.began
        self.facts = read_facts(self._log.text())

    @property
    def is_alive(self) -> bool:
        return self.guarded.wait(0) is None

    def serves(self, command: ServeCommand) -> bool:
        return command.key == self.command.key or bool(self.live and self.live.limits_for(command))

    def act_as(self, command: ServeCommand) -> None:
        """Lowers or restores the engine's limits to those of a command that it serves."""
        if self.live and (limits := self.live.limits_for(command)):
            self._wait_until_idle()
            if self.live.order(limits):
                probe = {"model": self.endpoint.model, "prompt": "Hi", "max_tokens": 1}
                self.endpoint.fetch("/v1/completions", probe, timeout=self._site.stall_timeout)
                self._require_life()
                self.live.verify()

    def measure(
        self, calls: Sequence[Call], load: Load, limit_s: float | None = None, give_up: GiveUp | None = None
    ) -> Outcome:
        """One pass. It ends at the first failed request; after `limit_s` the unfinished ones are cut off."""
        self._wait_until_idle()
        self._loaded |= len(calls) > 1
        began, self._mark = time.monotonic(), self._log.lines
        watch, stalled, stopped, judged = EngineWatch(self.endpoint), False, None, began
        with (
            GpuWatch(self.command.env.get("CUDA_VISIBLE_DEVICES")) as gpus,
            Replay(self.endpoint, calls, load, running_usage=limit_s is not None) as replay,
        ):
            while not replay.wait(_TICK_S) and not replay.first_error and not stalled and not stopped:
                self.check(replay.done, len(calls))
                stalled = watch.quiet_for(replay) > self._site.stall_timeout
                if give_up and time.monotonic() - judged > 1:
                    stopped, judged = give_up(replay.finished()), time.monotonic()
                if limit_s is not None and time.monotonic() - began > limit_s:
                    break
        if stalled:
            self._abort(f"The engine stalled: no progress for {format_duration(self._site.stall_timeout)}.")
        result, reason = replay.result(), None
        if failure := replay.first_error:
            self._require_health()
            reason = self._scrub(f"The request from line {failure.line} failed: {failure.error}").rstrip(".") + "."
        # A trip just as the last answer arrives still condemns the pass.
        self._require_life()
        if self.live:
            self.live.verify()
        steady = result.metrics.steady_tokens_per_s
        return Outcome(
            "failed" if reason else "stopped" if stopped else "complete",
            reason or stopped,
            metrics=replace(result.metrics, output_tokens_per_s=steady) if steady else result.metrics,
            engine=watch.use(),
            gpu=gpus.use(self.guarded.pids()),
            lowest_memory=self.guarded.lowest(began),
            timings=result.timings,
        )

    def check(self, done: int = 0, total: int = 0) -> None:
        self._require_life()
        self._tick(done, total)

    def _require_life(self, patience: float = 0) -> None:
        if not (ending := self.guarded.wait(patience)):
            return
        if ending.cause == "tripped":
            self._raise(Outcome("unsafe", ending.reason, out_of_memory=True))
        if ending.cause == "lost":
            self._raise(Outcome("interrupted", ending.reason), "lost")
        self._log.finish()
        self._blame_log(ending.status)

    def _require_health(self) -> None:
        """Requests fail a moment before it is known that the guard tripped or the engine died."""
        self._require_life(0.3)
        if self.endpoint.fetch("/health")[0] != 200:
            self._require_life(8)
            self._blame_log(None)
        if explain(self._log.text(self._mark), self.command, None).kind == "memory":
            self._blame_log(None)

    def _blame_log(self, status: int | None) -> NoReturn:
        log = self._log.text(self._mark)
        failure = explain(log, self.command, status)
        memory = failure.kind == "memory"
        # The name is in every such launch's log, but only a fault in the subclass puts it in an error.
        if self.live and not memory and re.search(rf"{MODULE}\.py|(rror|unrecognized).*({MODULE}|scheduler.cls)", log):
            raise NotLive(f"the engine failed with autotune's scheduler: {failure.cause.rstrip('.')}")
        outcome = Outcome("unsafe" if memory else "failed", failure.cause, out_of_memory=memory, bound=failure.bound)
        self._raise(outcome, failure.kind)

    def _abort(self, reason: str) -> NoReturn:
        self._require_life()
        if explain(self._log.text(self._mark), self.command, None).kind == "memory":
            self._blame_log(None)
        self._raise(Outcome("failed", reason))

    def _raise(self, outcome: Outcome, kind: str = "other") -> NoReturn:
        lowest = self.guarded.lowest(self.began)
        raise Aborted(replace(outcome, at_start=not self._loaded, lowest_memory=lowest), kind)

    def _is_ready(self) -> bool:
        # Nothing is sent to the port until one of our own processes listens on it.
        return self._owns_port() and self.endpoint.fetch("/health", timeout=1)[0] == 200

    def _owns_port(self) -> bool:
        for pid in self.guarded.pids():
            with contextlib.suppress(psutil.Error):
                sockets = psutil.Process(pid).net_connections("tcp")
                if any(each.status == "LISTEN" and each.laddr.port == self._port for each in sockets):
                    return True
        return False

    def _cpu_s(self) -> float:
        total = 0.0
        for pid in self.guarded.pids():
            with contextlib.suppress(psutil.Error):
                total += sum(psutil.Process(pid).cpu_times()[:4])
        return total

    def _wait_until_idle(self) -> None:
        """The engine drops cut-off requests a little after their connections close."""
        deadline = time.monotonic() + self._site.stall_timeout
        while (counters := self.endpoint.counters()) and counters.running + counters.waiting:
            self.check()
            if time.monotonic() > deadline:
                self._abort("The engine stalled: it never dropped the requests of the pass before.")
            time.sleep(_TICK_S)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
