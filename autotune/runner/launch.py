"""One life of a vLLM process tree."""

import re
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn, Self

from autotune.core.job import StopRule
from autotune.core.outcome import Cause, Failure, Outcome, Setback
from autotune.core.spec import DEFAULT_START_S
from autotune.engine.command import ServeCommand
from autotune.engine.container import as_trial, container_name, memory_limit, met_its_limit, removal
from autotune.engine.devices import on_devices, visible_devices
from autotune.engine.endpoint import Endpoint
from autotune.engine.failures import explain
from autotune.engine.installation import engine_environment
from autotune.engine.live import MODULE, BatchLimits, LiveControl, NotLive, limits_for
from autotune.engine.logs import Facts, compiled_kernels, read_facts
from autotune.engine.secrets import Scrubber, Secrets, reveal
from autotune.engine.switch import switched
from autotune.errors import InputError
from autotune.guard.gpu import GpuWatch
from autotune.guard.guarded import Guarded, mark_of, new_identity
from autotune.replay.answers import NoAnswer, Question, Reply, ask
from autotune.replay.calls import Call, Slot, make_slots
from autotune.replay.client import Pass, Replay
from autotune.replay.load import Load
from autotune.replay.watch import EngineWatch
from autotune.runner.aborted import Aborted
from autotune.runner.log import EngineLog
from autotune.runner.own_check import run_check
from autotune.runner.passes import conclude, fatal_fault, next_look, why_stop
from autotune.runner.processes import Processes
from autotune.runner.starting import StartUp
from autotune.runner.surroundings import Surroundings
from autotune.units import format_duration, format_size
from autotune.workload import Request

_TICK_S = 0.1
_GRACE_S = 10
_MEMORY_POINTS = 600
# The engine's inner ports, on which launches side by side would clash.
_INNER_PORTS = (
    "VLLM_PORT",
    "VLLM_DP_MASTER_PORT",
    "VLLM_NIXL_SIDE_CHANNEL_PORT",
    "master-port",
    "data-parallel-rpc-port",
)
# How clients reach the server. Trials use plain HTTP on loopback instead.
_TRANSPORT = ("host", "port", "uds", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-cert-reqs")
_CAUSES: dict[str, Cause] = {
    "input": "command",
    "installation": "installation",
    "GPU memory": "GPU memory",
    "host memory": "host allocation",
    "transient": "other process",
}


Tick = Callable[[int, int], None]
"""Called while a launch waits, with the requests done and their total. It may raise to end the wait."""


def no_tick(done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Order:
    command: ServeCommand
    floor: int
    stall_timeout: float
    secrets: Secrets = field(default_factory=dict, repr=False)
    identity: str = field(default_factory=new_identity)
    start_timeout: float = DEFAULT_START_S
    live: bool = False
    """Whether to load the scheduler subclass."""
    devices: str | None = None
    launches: int = 1
    """How many the study may run on this host at once."""


@dataclass(frozen=True)
class Status:
    start_s: float | None = None
    """None until the engine is ready."""
    facts: Facts | None = None
    limits: BatchLimits | None = None
    """What the engine resolved, once the scheduler subclass has answered."""
    memory: tuple[tuple[float, int], ...] = ()
    available: int = 0
    alive: bool = False
    stopped: bool = False


def farewells(command: ServeCommand, identity: str) -> list[list[str]]:
    """What ends the launch's container, if it has one."""
    return removal(command.executable, container_name(identity)) if command.container else []


class Launch:
    """Entering starts the engine under the watchdog, and leaving ends its whole tree.

    Methods raise `Aborted` when the engine is lost.
    """

    def __init__(self, order: Order, log_path: Path, tick: Tick = no_tick) -> None:
        self._order, self._log_path, self._tick = order, log_path, tick
        self._command = command = on_devices(order.command, order.devices) if order.devices else order.command
        self._live = LiveControl(log_path.with_suffix(".live")) if order.live else None
        self._port, self._switch = _free_port(), log_path.with_suffix(".switch")
        self._scrub = Scrubber(order.secrets.values())
        self._mark = 0
        """Where the log stood when the engine last showed that it was well."""
        self._loaded = self._stopped = False
        keys = (*command.values("api-key"), command.env.get("VLLM_API_KEY", ""))
        key = reveal(command, keys[0], order.secrets) or None
        self.endpoint = Endpoint(f"http://127.0.0.1:{self._port}/v1", command.served_name, key)
        self._facts: Facts | None = None
        self._start_s: float | None = None

    def __enter__(self) -> Self:
        order, name = self._order, container_name(self._order.identity)
        command = self._command.without(*_TRANSPORT).with_settings({"host": "127.0.0.1", "port": self._port})
        if order.launches > 1:
            command = command.with_settings({name: _free_port() for name in _INNER_PORTS if command.get(name)})
        if self._live:
            try:
                command = self._live.install(command)
            except OSError as error:
                self._live.remove()
                raise NotLive(f"autotune's scheduler could not be written ({error.strerror})") from None
        if command.container:
            command = as_trial(command, name, self._port)
        argv = [reveal(command, word, order.secrets) for word in command.argv]
        if command.container:
            argv = switched(argv, self._switch, mark_of(order.identity))
        env = {variable: reveal(command, value, order.secrets) for variable, value in command.outer_env.items()}
        self._log = EngineLog(self._log_path, self._scrub)
        self._began = time.monotonic()
        self._guarded = Guarded(
            argv,
            floor=order.floor,
            env=engine_environment(env),
            output=self._log.descriptor,
            identity=order.identity,
            farewells=farewells(command, order.identity),
        )
        self._processes = Processes(self._guarded, command, name)
        self._start_up = StartUp(self._log, self._processes.cpu_s, command)
        try:
            self._guarded.__enter__()
        except OSError as error:
            raise InputError(f"Cannot run {argv[0]}: {error.strerror}.", "Name a working vLLM with --vllm.") from None
        finally:
            self._log.detach()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.stop(hurry=bool(error))

    def stop(self, hurry: bool) -> None:
        try:
            self._guarded.stop(1 if hurry else _GRACE_S)
        finally:
            self._guarded.__exit__()
            self._log.finish()
            self._stopped = True
            self._switch.unlink(missing_ok=True)
            if self._live:
                self._live.remove()

    def wait_until_ready(self, during: str | None = None) -> str | None:
        """Returns None when it is ready, or the next phase as soon as the start-up is past the phase `during`."""
        while not self._is_ready():
            self._check()
            self._start_up.look()
            if reason := self._start_up.why_hung(self._order.stall_timeout, self._order.start_timeout):
                self._abort(reason)
            if during and self._start_up.phase != during:
                return self._start_up.phase
            self._guarded.wait(_TICK_S)
        self._start_s = time.monotonic() - self._began
        self._facts, self._mark = read_facts(self._log.text()), self._log.lines
        return None

    def status(self) -> Status:
        now, points = time.monotonic(), self._guarded.memory()
        stride = len(points) // _MEMORY_POINTS + 1
        groups = (points[at : at + stride] for at in range(0, len(points), stride))
        return Status(
            start_s=self._start_s,
            facts=self._facts,
            limits=self._live.launched if self._live else None,
            memory=tuple((round(group[-1][0], 2), min(level for _, level in group)) for group in groups),
            available=self._guarded.lowest(now),
            alive=self._guarded.wait(0) is None,
            stopped=self._stopped,
        )

    def context(self) -> int | None:
        return self.endpoint.context()

    def count(self, requests: Sequence[Request], output_tokens: int | None, harmony: bool = False) -> list[Slot]:
        return make_slots(requests, self.endpoint, output_tokens, self._check, harmony)

    def act_as(self, command: ServeCommand) -> None:
        """Lowers or restores the engine's limits to those of a command that it serves."""
        if self._live and (limits := limits_for(command, self._order.command, self._live.launched)):
            self._wait_until_idle()
            if self._live.order(limits):
                probe = {"model": self.endpoint.model, "prompt": "Hi", "max_tokens": 1}
                self.endpoint.fetch("/v1/completions", probe, timeout=self._order.stall_timeout)
                self.require_life()
                self._live.verify()

    def score(self, check: Sequence[str]) -> float:
        """Raises `NoAnswer` if the engine is well, but the user's check gives no score."""
        try:
            return run_check(check, self.endpoint, self._check)
        except NoAnswer:
            self.require_health()
            raise

    def answers(self, questions: Sequence[Question], in_flight: int) -> list[Reply]:
        """Raises `NoAnswer` if the engine is well, but gives no log-probabilities."""
        self._wait_until_idle()
        seen, moved, looked = None, time.monotonic(), 0.0

        def tick(done: int, total: int) -> None:
            nonlocal seen, moved, looked
            self._check(done, total)
            if (now := time.monotonic()) > looked + 1:
                progress, looked = (done, self.endpoint.counters()), now
                seen, moved = progress, moved if progress == seen else now
            if now - moved > self._order.stall_timeout:
                self._stalled()

        try:
            return ask(self.endpoint, questions, in_flight, tick)
        except NoAnswer:
            self.require_health()
            raise

    def measure(
        self, calls: Sequence[Call], load: Load, limit_s: float | None = None, stop: StopRule | None = None
    ) -> Outcome:
        return self.replay(calls, load, limit_s, stop)[0]

    def replay(
        self,
        calls: Sequence[Call],
        load: Load,
        limit_s: float | None = None,
        stop: StopRule | None = None,
        enough: Callable[[Pass], bool] | None = None,
        wave: int = 0,
    ) -> tuple[Outcome, Pass]:
        """One pass. It ends once failed requests have spoilt it, and is cut off after `limit_s` or when `enough`."""
        self._wait_until_idle()
        self._loaded |= len(calls) > 1
        began, first_line = time.monotonic(), self._log.lines
        watch, stalled, stopped, judged, look_s = EngineWatch(self.endpoint), False, None, began, next_look(0)
        with (
            GpuWatch(visible_devices(self._command)) as gpus,
            Surroundings(self._processes.cpu_s, self._order.launches) as around,
            Replay(self.endpoint, calls, load, wave=wave) as replay,
        ):
            while not replay.wait(_TICK_S) and not (fatal_fault(replay.faults, calls) or stalled or stopped):
                self._check(replay.done, 0 if enough else len(calls))
                stalled = watch.quiet_for(replay) > self._order.stall_timeout + around.paused_s
                if stop and time.monotonic() - judged > 1:
                    stopped, judged = why_stop(stop, replay.finished(), len(calls)), time.monotonic()
                if limit_s is not None and time.monotonic() - began > limit_s:
                    break
                if enough and replay.elapsed > look_s:
                    if enough(replay.result()):
                        break
                    look_s = next_look(replay.elapsed)
        if stalled:
            self._stalled()
        done = replay.result()
        timings = (replace(each, error=self._scrub(each.error)) if each.error else each for each in done.timings)
        done = replace(done, timings=tuple(timings))
        outcome = conclude(done, replay.faults, calls, load, stopped)
        if replay.faults:
            self.require_health()
        # A trip just as the last answer arrives still condemns the pass.
        self.require_life()
        if self._live:
            self._live.verify()
        self._mark = first_line
        lowest, gpu, engine = self._guarded.lowest(began), gpus.use(self._processes.pids()), watch.use()
        result = outcome.partial if isinstance(outcome, Failure) else outcome
        assert result
        result = replace(result, engine=engine, gpu=gpu, lowest_memory=lowest)
        result = replace(result, paused_s=around.paused_s, machine_shared=around.shared())
        result = replace(result, compiled=compiled_kernels(self._log.text(first_line)))
        result = replace(result, largest_step=self._live.largest_step if self._live else None)
        if isinstance(outcome, Failure):
            return replace(outcome, reason=self._scrub(outcome.reason), lowest_memory=lowest, partial=result), done
        return result, done

    def _check(self, done: int = 0, total: int = 0) -> None:
        self.require_life()
        self._tick(done, total)

    def require_life(self, patience: float = 0) -> None:
        if not (ending := self._guarded.wait(patience)):
            return
        if ending.cause == "tripped":
            self._raise(Failure("unsafe", "host memory", ending.reason))
        if ending.cause == "lost":
            self._raise(Failure("interrupted", "watchdog lost", ending.reason))
        self._log.finish()
        self._blame_log(ending.status)

    def require_health(self) -> None:
        """Requests fail a moment before it is known that the guard tripped or the engine died."""
        self.require_life(0.3)
        if self.endpoint.fetch("/health")[0] != 200:
            self.require_life(8)
            self._blame_log(None)
        if explain(self._log.text(self._mark), self._command, None).out_of_memory:
            self._blame_log(None)

    def _blame_log(self, status: int | None) -> NoReturn:
        command, since = self._command, time.time() - (time.monotonic() - self._began) - 1
        if (limit := memory_limit(command)) and met_its_limit(
            command.executable, container_name(self._order.identity), since
        ):
            reason = f"vLLM reached its container's memory limit of {format_size(limit)}."
            self._raise(Failure("unsafe", "host allocation", reason))
        log = self._log.text(self._mark)
        failure = explain(log, self._command, status, has_served=self._start_s is not None)
        memory = failure.out_of_memory
        # The name is in every such launch's log, but only a fault in the subclass puts it in an error.
        if self._live and not memory and re.search(rf"{MODULE}\.py|(rror|unrecognized).*({MODULE}|scheduler.cls)", log):
            raise NotLive(f"the engine failed with autotune's scheduler: {failure.cause.rstrip('.')}")
        cause = _CAUSES.get(failure.kind, "settings" if failure.certain else "crash")
        state: Setback = "unsafe" if memory else "failed"
        self._raise(Failure(state, cause, failure.cause, bound=failure.bound, remedy=failure.remedy))

    def _stalled(self) -> NoReturn:
        self._abort(f"The engine stalled: no progress for {format_duration(self._order.stall_timeout)}.")

    def _abort(self, reason: str) -> NoReturn:
        self.require_life()
        if explain(self._log.text(self._mark), self._command, None).out_of_memory:
            self._blame_log(None)
        self._raise(Failure("failed", "stall", reason))

    def _raise(self, failure: Failure) -> NoReturn:
        lowest = self._guarded.lowest(self._began)
        raise Aborted(replace(failure, at_start=not self._loaded, lowest_memory=lowest))

    def _is_ready(self) -> bool:
        # Nothing is sent to the port until one of our own processes listens on it.
        return self._processes.own_port(self._port) and self.endpoint.fetch("/health", timeout=1)[0] == 200

    def _wait_until_idle(self) -> None:
        """The engine drops cut-off requests a little after their connections close."""
        deadline = time.monotonic() + self._order.stall_timeout
        while (counters := self.endpoint.counters()) and counters.running + counters.waiting:
            self._check()
            if time.monotonic() > deadline:
                self._abort("The engine stalled: it never dropped the requests of the pass before.")
            time.sleep(_TICK_S)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
