"""Whether a confirmed gain reproduces: a real study from a poor baseline, then `vllm bench serve` on both commands.

    python benchmarks/reproduction.py --db reproduction.db [--runs 3] [--confirm 4]

The study stays in --db, and resumes from there. Then the baseline and the shell export are started side by side
and take turns, at the verdict's load, so one is idle while the other is measured. The verdict's throughput is that
of a long job, and `vllm bench serve` counts the emptying batch too, which puts its gain a little lower.
Exits with 1 unless the study claims a gain and `vllm bench serve` finds one in every pair.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from common import (
    FAKE_VLLM,
    REAL_COMMAND,
    REAL_ENV,
    REAL_VLLM,
    TOPICS,
    Json,
    autotune,
    bench_prompts,
    conclude,
    harness,
    machine,
    positive,
    serve,
)

from autotune.core.gain import Gain, paired_gain

BASELINE = [*REAL_COMMAND, "--max-num-seqs", "2"]
TEMPLATE = "Summarise in one sentence: {text}"
REQUESTS, TOKENS, LOADS = 32, 16, "4,16"
SPACE = "max-num-seqs=2,4,8,16"


def study(db: Path, engine: str, rounds: int) -> Json:
    autotune(
        *("study", "--workload", TOPICS, "--template", TEMPLATE, "--db", db, "--vllm", engine, "--tune", SPACE),
        *("--requests", REQUESTS, "--output-tokens", TOKENS, "--temperature", 0, "--concurrency", LOADS),
        *("--confirm", rounds, "--", *BASELINE),
        show=True,
    )
    return json.loads(autotune("show", "--json", "--db", db))["verdict"]


def reproduce(db: Path, engine: str, load: int, runs: int) -> list[float]:
    """For each pair, the export's throughput over the baseline's."""
    prompts = [TEMPLATE.format(**json.loads(line)) for line in TOPICS.read_text().splitlines()[:REQUESTS]]
    ratios = []
    with (
        tempfile.TemporaryDirectory() as folder,
        serve([engine, *BASELINE[1:]]) as baseline,
        harness.serving(autotune("export", "--db", db), Path(folder, "log"), REAL_ENV) as exported,
    ):
        for url in (baseline, exported):
            warm_up = ("--requests", 4, "--output-tokens", 4)
            autotune("replay", "--url", url, "--workload", TOPICS, *warm_up)
        print("\n| Pair | Baseline, tokens/s | Export, tokens/s | Ratio |\n|---|---|---|---|")
        for run in range(runs):
            speeds = {}
            for url in (baseline, exported)[:: -1 if run.bit_count() % 2 else 1]:
                result = bench_prompts(url, prompts, TOKENS, "--max-concurrency", load, "--temperature", 0)
                speeds[url] = result["output_throughput"]
            ratios.append(speeds[exported] / speeds[baseline])
            print(f"| {run + 1} | {speeds[baseline]:.1f} | {speeds[exported]:.1f} | {ratios[-1]:.2f} |", flush=True)
    return ratios


def describe(gain: Gain) -> str:
    return f"{gain.ratio:.2f} times" + (f" (95%: {gain.low:.2f} to {gain.high:.2f})" if gain.low else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path, required=True, help="where the study is kept")
    parser.add_argument("--runs", type=positive, default=3, help="pairs of passes by vllm bench serve")
    parser.add_argument("--confirm", type=positive, default=4, help="the study's confirmation rounds")
    parser.add_argument("--fake", action="store_true", help="try this script on the fake engine")
    options = parser.parse_args()
    engine = str(FAKE_VLLM) if options.fake else REAL_VLLM
    print("This is the fake engine, so no figure below means anything." if options.fake else machine())
    verdict = study(options.db, engine, options.confirm)
    if not (verdict["confirmed"] and verdict["gain_claimed"]):
        print("\nThe study confirmed no gain, so there is none to reproduce.")
        return conclude(False)
    ratios = reproduce(options.db, engine, verdict["load"], options.runs)
    # Where the baseline did best at another load, only the flags' part of the gain is measured at this one.
    claimed, found = Gain(**(verdict["gain_from_flags"] or verdict["gain"])), paired_gain(ratios)
    print(f"\nThroughput of {verdict['settings']} over the baseline's, both with {verdict['load']} in flight:")
    print(f"  The verdict       {describe(claimed)}\n  vllm bench serve  {describe(found)}")
    print(f"That is {'inside' if claimed.low <= found.ratio <= claimed.high else 'outside'} the verdict's interval.")
    return conclude(min(ratios) > 1)


if __name__ == "__main__":
    sys.exit(main())
