"""Measures the replay client against the fake engine. No figure here says anything about a real engine.

    python benchmarks/client.py [--runs 5]

CPU per streamed token: autotune, `vllm bench serve` and the openai client's parsed stream take turns on the same
requests. Each is charged from its first request to its last answer, so imports and reports do not count.
The pace is one that all three can follow, so that each chunk is a read of its own, as it is from a real engine.
Streams in flight are the server's count. Send lag is given twice: as the client reports it, and up to the moment
at which the server had read the request. Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import openai
from common import REAL_MODEL, REAL_VLLM, Json, bench_prompts, conclude, machine, positive, serve_fake

from autotune.engine.endpoint import Endpoint
from autotune.replay.calls import Call, Slot
from autotune.replay.client import Pass, Replay
from autotune.replay.load import Load

REQUESTS, TOKENS, IN_FLIGHT = 128, 128, 64
STREAMS, RATE = 2000, 200
PROMPT = "Request {}: " + "say more about the rivers and the hills " * 8
ROOMY = ("--max-num-seqs", "4096", "--max-num-batched-tokens", "65536", "--max-model-len", "2048")
# Runs the stock command, and notes its CPU time at the calls just before and just after its own timed section.
TIMED_BENCH = """
import pathlib, sys, time
from vllm.benchmarks import serve
from vllm.entrypoints.cli.main import main

marks, path = {}, pathlib.Path(sys.argv.pop(1))

def mark(name):
    function = getattr(serve, name)
    def marked(*arguments, **keywords):
        marks[name] = time.thread_time()
        return function(*arguments, **keywords)
    setattr(serve, name, marked)

mark("get_request")
mark("fetch_spec_decode_metrics")
main()
spent = marks["fetch_spec_decode_metrics"] - marks["get_request"]
assert spent > 0, "this vLLM orders its calls differently"
path.write_text(str(spent))
"""


def replay(url: str, requests: int, tokens: int, load: Load) -> tuple[Pass, float]:
    """The pass, and when it began in seconds since the epoch."""
    calls = [Call(Slot(n, n, 0, tokens), {**_body(n, tokens), "ignore_eos": True}, True) for n in range(requests)]
    with Replay(Endpoint(url, REAL_MODEL), calls, load) as running:
        running.wait(600)
    began, result = time.time() - running.elapsed, running.result()
    if result.metrics.completed < requests:
        sys.exit(f"Only {result.metrics.completed} of {requests} requests completed: {running.faults[:1]}")
    return result, began


def _body(number: int, tokens: int) -> Json:
    return {"messages": [{"role": "user", "content": PROMPT.format(number)}], "max_tokens": tokens}


def cpu_of_autotune(url: str) -> float:
    metrics = replay(url, REQUESTS, TOKENS, Load("concurrency", IN_FLIGHT))[0].metrics
    return metrics.client_cpu * metrics.duration_s / metrics.output_tokens


def cpu_of_bench(url: str) -> float:
    prompts = [PROMPT.format(number) for number in range(REQUESTS)]
    with tempfile.NamedTemporaryFile("r") as spent:
        launcher = (str(Path(REAL_VLLM).with_name("python")), "-c", TIMED_BENCH, spent.name)
        result = bench_prompts(url, prompts, TOKENS, "--max-concurrency", IN_FLIGHT, launcher=launcher)
        return float(spent.read()) / result["total_output_tokens"]


async def cpu_of_parsed_stream(url: str) -> float:
    waiting, tokens = iter(range(REQUESTS)), []
    options = {"model": REAL_MODEL, "stream": True, "stream_options": {"include_usage": True}}

    async def ask(number: int) -> None:
        body = _body(number, TOKENS) | options
        async for chunk in await client.chat.completions.create(**body, extra_body={"ignore_eos": True}):
            if chunk.usage:
                tokens.append(chunk.usage.completion_tokens)

    async def keep_busy() -> None:
        for number in waiting:
            await ask(number)

    direct = openai.DefaultAsyncHttpxClient(trust_env=False)
    async with openai.AsyncOpenAI(base_url=url, api_key="none", http_client=direct) as client:
        await ask(0)
        tokens.clear()
        before = time.thread_time()
        await asyncio.gather(*(keep_busy() for _ in range(IN_FLIGHT)))
        return (time.thread_time() - before) / sum(tokens)


def report_cpu(runs: int) -> bool:
    clients = {
        "autotune": cpu_of_autotune,
        "vllm bench serve": cpu_of_bench,
        "openai, parsed stream": lambda url: asyncio.run(cpu_of_parsed_stream(url)),
    }
    costs: dict[str, list[float]] = {name: [] for name in clients}
    with serve_fake(*ROOMY, step_s=0.02, token_s=0) as url:
        for run in range(runs):
            for name in list(clients)[:: -1 if run % 2 else 1]:
                costs[name].append(clients[name](url) * 1e6)
    print(f"{REQUESTS} requests of {TOKENS} tokens, {IN_FLIGHT} in flight, a token every 20 ms; {runs} runs.\n")
    print("| Client | CPU per token, µs | Range | autotune's share of it |\n|---|---|---|---|")
    shares = {name: median(np.divide(costs["autotune"], each)) for name, each in costs.items()}
    for name, each in costs.items():
        print(f"| {name} | {median(each):.1f} | {min(each):.1f} to {max(each):.1f} | {shares[name]:.2f} |")
    return shares["vllm bench serve"] <= 1 and shares["openai, parsed stream"] <= 0.25


def observed(requests: int, tokens: int, load: Load, step_s: float) -> tuple[Pass, float, list[Json]]:
    """A pass, its start, and the server's record of each request."""
    with tempfile.NamedTemporaryFile("r") as log:
        with serve_fake(*ROOMY, step_s=step_s, token_s=0, events=log.name) as url:
            result, began = replay(url, requests, tokens, load)
        return result, began, [event for event in map(json.loads, log) if event["event"] == "request"]


def report_streams() -> bool:
    _, _, arrivals = observed(STREAMS, 16, Load("concurrency", STREAMS), step_s=0.5)
    peak = max(event["in_flight"] for event in arrivals)
    print(f"\nStreams in flight at once, by the server's count: {peak:,} of {STREAMS:,}.")
    return peak == STREAMS


def report_lag(runs: int) -> bool:
    reported, seen = [], []
    for _ in range(runs):
        result, began, arrivals = observed(5 * RATE, 32, Load("rate", RATE), step_s=0.02)
        read_at = {event["body"]["messages"][0]["content"]: event["time"] - began for event in arrivals}
        reported += [timing.lag for timing in result.timings]
        seen += [read_at[PROMPT.format(timing.line)] - timing.due for timing in result.timings]
    print(f"\n{len(seen):,} Poisson arrivals at {RATE} a second, each with 32 tokens 20 ms apart.\n")
    print("| Send lag, ms | p50 | p99 | Highest |\n|---|---|---|---|")
    for name, lags in (("As the client reports it", reported), ("Until the server had read it", seen)):
        print(f"| {name} | " + " | ".join(f"{lag * 1000:.1f}" for lag in np.percentile(lags, (50, 99, 100))) + " |")
    return bool(np.percentile(reported, 99) < 0.01)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=5, help="runs of each client, and passes for the send lag")
    options = parser.parse_args()
    print(machine() + "\n")
    return conclude(all([report_cpu(options.runs), report_streams(), report_lag(options.runs)]))


if __name__ == "__main__":
    sys.exit(main())
