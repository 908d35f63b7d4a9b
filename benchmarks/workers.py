"""One worker against four, on the fake engine: this times autotune's coordination, and says nothing of vLLM.

    python benchmarks/workers.py [--pairs 2] [--ray]

The fake sleeps through its start-up and its steps, as a process does while a GPU works. Every run measures the same
12 settings at two loads, with a real launch for each. With --ray the workers are on two Ray nodes on loopback.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from statistics import median

import common
import servers

FAKE = {"startup_s": 2, "step_s": 0.04, "token_s": 0}
SPACE = ("--tune", "max-num-seqs=8,12,16,24", "--tune", "max-num-batched-tokens=256,512,1024")


def run(workers: int, address: str | None, env: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        project = common.harness.Project(folder)
        project.env = env
        where = ("--ray", address) if address else ("--gpus", "0,1,2,3")
        began = time.monotonic()
        project.study(
            *(*where, "--parallel", workers, "--no-unified-memory", "--relaunch", *SPACE),
            *("--concurrency", "4,8", "--requests", 16, "--output-tokens", 64),
            serve=("--max-num-seqs", "8", "--max-num-batched-tokens", "256"),
        )
        seconds, states = time.monotonic() - began, [trial["state"] for trial in project.show()["trials"]]
    print(f"{workers} at once: {seconds:.0f} s for {states.count('complete')} trials", flush=True)
    if states != ["complete"] * 24:
        sys.exit("The runs did not all do the same work.")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=common.positive, default=2)
    parser.add_argument("--ray", action="store_true")
    arguments = parser.parse_args()
    print(common.machine(), flush=True)
    env, address, ratios = {"FAKE_VLLM_CONFIG": json.dumps(FAKE), **servers.RAY_ENV}, None, []
    with contextlib.ExitStack() as stack:
        if arguments.ray:
            cluster = stack.enter_context(servers.cluster(**env))
            cluster.add(gpus=2)
            cluster.add(gpus=2)
            address = cluster.address
        for pair in range(arguments.pairs):
            seconds = {workers: run(workers, address, env) for workers in ((4, 1) if pair % 2 else (1, 4))}
            ratios.append(seconds[1] / seconds[4])
    print(f"Four workers finish {median(ratios):.2f} times sooner than one (target: 3).")
    return common.conclude(median(ratios) >= 3)


if __name__ == "__main__":
    sys.exit(main())
