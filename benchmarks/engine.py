"""The real engine through autotune's own runner, for benchmarks that need single passes."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import common

from autotune.core.outcome import Failure, Result
from autotune.engine.command import ServeCommand
from autotune.engine.parse import parse_command
from autotune.guard.guarded import default_floor, total_memory
from autotune.replay.calls import Call, Sampling, make_calls
from autotune.replay.load import Load
from autotune.runner.launch import Launch, Order
from autotune.workload import Request

BASELINE = replace(parse_command(common.REAL_COMMAND)[0], executable=common.REAL_VLLM, env=common.REAL_ENV)


@contextlib.contextmanager
def launched(command: ServeCommand, live: bool) -> Iterator[Launch]:
    order = Order(command, default_floor(total_memory()), 120, live=live)
    with tempfile.TemporaryDirectory() as folder, Launch(order, Path(folder, "log")) as launch:
        launch.wait_until_ready()
        yield launch


def calls_for(launch: Launch, requests: Sequence[Request], output_tokens: int | None = None) -> list[Call]:
    return make_calls(requests, launch.count(requests, output_tokens), Sampling(temperature=0))


def measure(launch: Launch, command: ServeCommand, calls: Sequence[Call], in_flight: int) -> Result:
    launch.act_as(command)
    outcome = launch.measure(calls, Load("concurrency", in_flight))
    if isinstance(outcome, Failure):
        raise SystemExit(outcome.reason)
    return outcome
