"""Holds `autotune replay` to `vllm bench serve` and to the server's own counters, on one real vLLM.

    python benchmarks/agreement.py [--runs 7]

Both send the same prompts in the same order, with answers of one length, and take turns going first. Each pass
has a cache salt of its own, so it finds the prefix cache cold and shares only within itself. A single pair is
noisy, so the target of 3% is for the median ratio of throughput, and of end-to-end time. Exits with 1 if a
target is missed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import median

from common import REAL_COMMAND, TOPICS, Json, autotune, bench_prompts, conclude, machine, positive, serve, write_rows

from autotune.engine.endpoint import Endpoint

TOLERANCE = 0.03
THROUGHPUT, E2E = "Output tokens/s", "Median end to end, s"
FIGURES = (THROUGHPUT, E2E, "Median first token, s", "Median per output token, s")


def by_autotune(url: str, prompts: list[str], tokens: int, in_flight: int) -> tuple[list[float], list[int]]:
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "work.jsonl"), ({"messages": [{"role": "user", "content": p}]} for p in prompts))
        options = ("--output-tokens", tokens, "--concurrency", in_flight, "--temperature", 0, "--json")
        result: Json = json.loads(autotune("replay", "--url", url, "--workload", rows, *options))
    figures = [result["output_tokens_per_s"], *(result[name]["p50"] for name in ("e2e", "ttft", "tpot"))]
    return figures, [result["prompt_tokens"], result["output_tokens"]]


def by_bench(url: str, prompts: list[str], tokens: int, in_flight: int) -> tuple[list[float], list[int]]:
    result = bench_prompts(url, prompts, tokens, "--max-concurrency", in_flight, "--temperature", 0)
    figures = [result["output_throughput"], *(result[f"median_{name}_ms"] / 1000 for name in ("e2el", "ttft", "tpot"))]
    return figures, [result["total_input_tokens"], result["total_output_tokens"]]


def compare(url: str, runs: int, prompts: list[str], tokens: int, in_flight: int) -> bool:
    clients, endpoint = {"autotune": by_autotune, "vllm bench serve": by_bench}, Endpoint(url)
    seen: dict[str, list[list[float]]] = {name: [] for name in clients}
    exact = True
    by_autotune(url, prompts[:in_flight], 4, in_flight)
    print("| Pair | Client | Tokens in, out | By the server | " + " | ".join(FIGURES) + " |\n" + "|---" * 8 + "|")
    for run in range(runs):
        for name in list(clients)[:: -1 if run.bit_count() % 2 else 1]:
            before = endpoint.counters()
            figures, counts = clients[name](url, prompts, tokens, in_flight)
            after = endpoint.counters()
            counted = [int(after.prompt_tokens - before.prompt_tokens), int(after.output_tokens - before.output_tokens)]
            exact &= counts == counted
            seen[name].append(figures)
            cells = [run + 1, name, counts, counted, *(f"{figure:.4g}" for figure in figures)]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print("\n| autotune over vllm bench serve | Median ratio | Range |\n|---|---|---|")
    medians = {}
    for column, figure in enumerate(FIGURES):
        ratios = [ours[column] / theirs[column] for ours, theirs in zip(*seen.values(), strict=True)]
        medians[figure] = median(ratios)
        print(f"| {figure} | {medians[figure]:.3f} | {min(ratios):.3f} to {max(ratios):.3f} |")
    print(f"\nToken counts equal the server's in every pass: {'yes' if exact else 'no'}")
    return exact and all(abs(medians[figure] - 1) <= TOLERANCE for figure in (THROUGHPUT, E2E))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=7, help="pairs of passes")
    parser.add_argument("--requests", type=positive, default=16, help="requests in a pass, up to 64")
    parser.add_argument("--output-tokens", type=positive, default=32, help="at least 2")
    parser.add_argument("--concurrency", type=positive, default=8)
    options = parser.parse_args()
    prompts = [json.loads(line)["text"] for line in TOPICS.read_text().splitlines()][: options.requests]
    print(machine())
    print(f"{len(prompts)} requests of {options.output_tokens} tokens, {options.concurrency} in flight.\n")
    with serve(REAL_COMMAND) as url:
        return conclude(compare(url, options.runs, prompts, max(2, options.output_tokens), options.concurrency))


if __name__ == "__main__":
    sys.exit(main())
