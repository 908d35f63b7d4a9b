"""Limits lowered in a running engine, against real launches at those limits, in interleaved pairs.

    python benchmarks/live.py [--launches 4] [--pairs 3]

The live engine stays up, idle, beside each real launch, so that the two sides of a pair are seconds apart.
"""

import argparse
import itertools
import sys
from statistics import median

import common
import engine

from autotune.core.objective import Axis
from autotune.workload import read_workload

SETTINGS = [(4, 256), (16, 512), (8, 128), (12, 1024)]
REQUESTS, OUTPUT_TOKENS, IN_FLIGHT = 32, 12, 16


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", type=common.positive, default=4)
    parser.add_argument("--pairs", type=common.positive, default=3, help="pairs for each launch")
    arguments = parser.parse_args()
    print(common.machine(), flush=True)
    speeds, latencies = [], []
    with engine.launched(engine.BASELINE, live=True) as host:
        calls = engine.calls_for(host, read_workload(common.TOPICS).sample(REQUESTS, 0), OUTPUT_TOKENS)
        engine.measure(host, engine.BASELINE, calls[:4], 4)
        for seqs, tokens in itertools.islice(itertools.cycle(SETTINGS), arguments.launches):
            command = engine.BASELINE.with_settings({"max-num-seqs": seqs, "max-num-batched-tokens": tokens})
            with engine.launched(command, live=False) as real:
                engine.measure(real, command, calls[:4], 4)
                for _ in range(arguments.pairs):
                    order = (real, host) if len(speeds) % 2 else (host, real)
                    pair = {side: engine.measure(side, command, calls, IN_FLIGHT) for side in order}
                    speeds.append(pair[host].throughput / pair[real].throughput)
                    latencies.append(pair[host].latency(Axis()) / pair[real].latency(Axis()))
                    print(f"{seqs:3} sequences, {tokens:5} tokens: {speeds[-1]:.3f}, {latencies[-1]:.3f}", flush=True)
    for name, ratios in (("throughput", speeds), ("e2e.p95", latencies)):
        print(f"Live over relaunched, {name}: median {median(ratios):.3f}, {min(ratios):.2f} to {max(ratios):.2f}")
    return common.conclude(all(abs(median(ratios) - 1) <= 0.03 for ratios in (speeds, latencies)))


if __name__ == "__main__":
    sys.exit(main())
