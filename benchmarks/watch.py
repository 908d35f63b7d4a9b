"""Measures `autotune watch` on vLLM's own wheel with an emulated GPU. Exits with 1 if a target is missed.

    python benchmarks/watch.py causes [--seed 0]   plants nine causes at five sizes each, among healthy runs
    python benchmarks/watch.py capacity TRACE...   replays each trace, and makes workloads from the metrics of that

For `capacity`, one workload comes from `--url` and one from a Prometheus that scrapes every 15 s. A workload's capacity
is the most requests a second that meet some limits on the simulated H100, with a prefix cache that forgets nothing.
"""

import argparse
import contextlib
import json
import shlex
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from common import autotune, conclude, harness, machine  # isort: skip
import emulator
import servers
from adapters import write_adapter
from simulated.scenarios import H100
from simulated.scheduler import Batching, play
from traffic import Flow, flowing

from autotune.workload import ReadOptions, read_workload

# A step of 200 tokens costs twice an empty one, as on a GPU. Prompts are read at 6,700 tokens a second.
DEVICE = {"step_s": 0.03, "token_s": 1.5e-4, "context_s": 0}
SETTLING_S, WATCH = 4, "12s"
HEALTHY = "nothing"
ADAPTERS = tuple("abcdef")
LIMITS = {"2 s and 50 ms": (2, 0.05), "10 s and 100 ms": (10, 0.1), "30 s and 200 ms": (30, 0.2)}

Run = tuple[str, list[Flow]]


def lanes() -> list[list[tuple[list[list[str]], list[Run]]]]:
    """Each lane has, in turn, the flags of some servers and the runs on them. The lanes run side by side."""
    capped, small = (
        ["--max-num-seqs", "8"],
        ["--num-gpu-blocks-override", "512", "--block-size", "16", "--max-model-len", "4096"],
    )
    drafting = ["--speculative-config", '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}']
    lora = ["--enable-lora", "--max-loras", "1", "--lora-modules", *(f"{name}=adapter" for name in ADAPTERS)]
    limits = [
        *(("the sequence limit", [Flow(rate)]) for rate in (6, 6.5, 7.5, 10, 14)),
        *(("uneven replicas", [Flow(8), Flow(rate, server=1)]) for rate in (0, 0.5, 1, 2, 3)),
        *((HEALTHY, [Flow(rate), Flow(rate, 400, server=1)]) for rate in (1.5, 2, 2.5, 3, 3.5)),
    ]
    cache = [
        *(("KV capacity", [Flow(rate, 500, 100)]) for rate in (3.3, 3.6, 4, 5, 6)),
        *((HEALTHY, [Flow(rate, 300, 80)]) for rate in (1.6, 1.8, 2, 2.2, 2.5)),
    ]
    steps = [
        *((HEALTHY, [Flow(rate, prompt)]) for rate, prompt in ((3, 100), (12, 100), (8, 300), (4, 600), (2, 900))),
        *(("long prompts", [Flow(3, answer=80), Flow(2600 / size, size)]) for size in (1500, 2000, 3000, 4000, 5000)),
        *(("too much traffic", [Flow(rate, 600, 20)]) for rate in (12, 13, 15, 18, 24)),
    ]
    uncached = [
        *(("no prefix cache", [Flow(2, size + 100, shared=size)]) for size in (600, 900, 1200, 1600, 2000)),
        *((HEALTHY, [Flow(rate)]) for rate in (2, 4)),
    ]
    hitting = Flow(2.5, 1300, shared=1200)
    evicted = [
        *((HEALTHY, [replace(hitting, per_second=rate)]) for rate in (3, 5, 8, 10, 12)),
        *(
            ("prefix cache misses", [replace(hitting, per_second=2.5 * (1 - share)), Flow(2.5 * share, 1300)])
            for share in (0.3, 0.45, 0.6, 0.8, 1)
        ),
    ]
    drafts = [
        *(("rejected drafts", [Flow(3, acceptance=each)]) for each in (0, 0.1, 0.2, 0.3, 0.4)),
        *((HEALTHY, [Flow(3, acceptance=each)]) for each in (0.55, 0.65, 0.75, 0.85)),
    ]
    slots = [
        *(("adapter slots", [Flow(4, models=ADAPTERS[:many])]) for many in (2, 3, 4, 5, 6)),
        *((HEALTHY, [Flow(rate, models=("a", None))]) for rate in (2, 4, 6, 8)),
    ]
    return [
        [([capped, capped], limits), ([["--no-enable-prefix-caching"]], uncached)],
        [([["--max-num-batched-tokens", "2048"]], steps), ([drafting], drafts)],
        [([small], cache), ([[]], evicted)],
        [([lora], slots)],
    ]


@contextlib.contextmanager
def emulated(flags: list[str], config: dict[str, int] | None = None, **device: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        emulator.weightless_model(Path(folder, "model"), emulator.MODELS["dense"] | (config or {}))
        write_adapter(Path(folder, "adapter"), 0)
        command = shlex.join([emulator.emulated_vllm(), "serve", "model", "--host", "127.0.0.1", *flags])
        with harness.serving(command, Path(folder, "log"), emulator.environment(folder, **device), folder) as url:
            yield url


def causes(seed: int) -> bool:
    def lane(launches: list[tuple[list[list[str]], list[Run]]]) -> list[tuple[str, str]]:
        found = []
        for replicas, runs in launches:
            with contextlib.ExitStack() as stack:
                urls = [stack.enter_context(emulated(flags, **DEVICE)) for flags in replicas]
                for at, (planted, flows) in enumerate(runs):
                    used = urls[: 1 + max(flow.server for flow in flows)]
                    with flowing(urls, flows, f"{seed} {at}"):
                        time.sleep(SETTLING_S)
                        answer = json.loads(
                            autotune("watch", *(f"--url={url}" for url in used), "--for", WATCH, "--json")
                        )
                    found.append((planted, answer["limiter"]))
                    if answer["limiter"] != planted:
                        print(f"Planted: {planted}, {flows}. Found: {answer}\n", flush=True)
        return found

    with ThreadPoolExecutor(4) as pool:
        results = [each for found in pool.map(lane, lanes()) for each in found]
    answers = defaultdict(list)
    for planted, answer in results:
        answers[planted].append(answer)
    for planted, given in answers.items():
        print(f"{planted}: {given.count(planted)} of {len(given)}", *(f"({each})" for each in given if each != planted))
    right = [planted == answer for planted, answer in results if planted != HEALTHY]
    blameless = [answer in (HEALTHY, "cannot tell") for answer in answers[HEALTHY]]
    print(
        f"\nNamed rightly: {sum(right)} of {len(right)}. Healthy and not blamed: {sum(blameless)} of {len(blameless)}."
    )
    return np.mean(right) >= 0.9 and np.mean(blameless) >= 0.95


def capacities(path: Path) -> list[float]:
    """For each of the limits. The workload comes five times over, so that a backlog can grow."""
    workload, seen, lengths = read_workload(path, ReadOptions()), set(), []
    requests = sorted(workload.fetch(range(len(workload))), key=lambda each: each.arrival)
    for each in requests:
        cached = each.block_tokens * sum(block in seen for block in each.prefix_blocks)
        lengths.append((max(1, each.size - cached), each.output_tokens))
        seen.update(each.prefix_blocks)
    dues = np.concatenate([[each.arrival + turn * workload.span_s for each in requests] for turn in range(5)])

    def holds(speed: float, ttft: float, tpot: float) -> bool:
        done = play(lengths * 5, (dues / speed).tolist(), 0, Batching(1024, 8192, H100.kv_tokens), H100.cost).sequences
        paces = [(each.last - each.first) / (each.answer - 1) for each in done if each.answer > 1]
        return np.percentile([each.first - each.sent for each in done], 95) <= ttft and np.percentile(paces, 95) <= tpot

    def highest(ttft: float, tpot: float) -> float:
        low, high = 0.001, 100
        while high > 1.005 * low:
            middle = (low * high) ** 0.5
            low, high = (middle, high) if holds(middle, ttft, tpot) else (low, middle)
        return low * len(requests) / workload.span_s if low > 0.001 else 0

    return [highest(*limits) for limits in LIMITS.values()]


def capacity(trace: Path) -> bool:
    quick = {"step_s": 0.02, "token_s": 2e-6, "context_s": 0, "memory_gib": 800}
    with (
        tempfile.TemporaryDirectory() as folder,
        emulated([], {"max_position_embeddings": 262144}, **quick) as url,
        servers.prometheus(Path(folder), [url], "15s") as prometheus,
    ):
        files = {"--url": Path(folder, "live.jsonl"), "--prometheus": Path(folder, "past.jsonl")}
        watching = harness.Project(folder).start("watch", "--url", url, "--for", "1h", "--out", files["--url"])
        time.sleep(20)
        autotune("replay", "--url", url, "--workload", trace)
        time.sleep(16)
        watching.send_signal(signal.SIGINT)
        watching.communicate()
        autotune("watch", "--prometheus", prometheus, "--out", files["--prometheus"])
        truths, made_up = capacities(trace), {way: capacities(path) for way, path in files.items()}
    ratios = {
        way: [own / truth for own, truth in zip(each, truths, strict=True) if truth] for way, each in made_up.items()
    }
    for at, limits in enumerate(name for name, truth in zip(LIMITS, truths, strict=True) if truth):
        print(f"{trace.name}, p95 within {limits}:", ", ".join(f"{way} {each[at]:.0%}" for way, each in ratios.items()))
    return all(abs(ratio - 1) <= 0.15 for each in ratios.values() for ratio in each)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("causes", "capacity"))
    parser.add_argument("traces", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.what == "capacity" and not options.traces:
        parser.error("name a trace")
    print(machine() + "\n")
    met = [causes(options.seed)] if options.what == "causes" else list(map(capacity, options.traces))
    return conclude(all(met))


if __name__ == "__main__":
    sys.exit(main())
