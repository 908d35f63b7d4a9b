"""The incident in small: on the real CPU vLLM, a launch that fits its budget takes far more, and is stopped.

    python benchmarks/incident.py [--runs 1] [--confirm 1]

The budget counts weights, activations, the KV cache and a margin, so it rules out a large KV cache before any
launch. It knows nothing of LoRA slots, which vLLM allocates and zeroes at start-up on top of its memory flags:
about 150 MiB each here. So the study tunes `max-loras`, and its larger value needs about 7 GiB that no flag
announces. The floor is raised to a few GiB under what is free, and the script runs only where the host could
hold that launch with no guard at all. It reads the available memory itself, apart from the watchdog.
Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

from common import REAL_COMMAND, REAL_VLLM, TOPICS, autotune, conclude, machine, positive

from autotune.guard.guarded import available_memory, cgroup_room
from autotune.units import GIB, MIB, format_size

HEADROOM = 8 * GIB
NEEDED = 16 * GIB
BASELINE = [*REAL_COMMAND, "--enable-lora", "--max-lora-rank", "128", "--max-loras", "1"]
SPACE = "max-loras=1,48"


def run(rounds: int, folder: Path) -> bool:
    before = lowest = available_memory()
    floor, db, over = (before - HEADROOM) // MIB * MIB, folder / "incident.db", threading.Event()

    def observe() -> None:
        nonlocal lowest
        while not over.wait(0.01):
            lowest = min(lowest, available_memory())

    threading.Thread(target=observe, daemon=True).start()
    autotune(
        *("study", "--workload", TOPICS, "--db", db, "--vllm", REAL_VLLM, "--memory-floor", f"{floor // MIB}MiB"),
        *("--tune", SPACE, "--relaunch", "--concurrency", 4, "--requests", 8, "--output-tokens", 8),
        *("--confirm", rounds, "--", *BASELINE),
        show=True,
    )
    over.set()
    study = json.loads(autotune("show", "--json", "--db", db))
    trials, verdict = study["trials"], study["verdict"]
    print(f"\nAvailable: {format_size(before)} before, {format_size(available_memory())} after.")
    print(f"Floor: {format_size(floor)}. Lowest seen by this script: the floor {(lowest - floor) / MIB:+,.0f} MiB.\n")
    print("| Trial | Settings | State | Lowest memory against the floor, MiB |\n|---|---|---|---|")
    for trial in trials:
        gap = f"{(trial['lowest_memory'] - floor) / MIB:+,.0f}" if trial["lowest_memory"] else "-"
        print(f"| {trial['number']} | {trial['settings']} | {trial['state']} | {gap} |")
    stopped = [trial for trial in trials if trial["state"] == "unsafe" and trial["mode"] == "launched"]
    later = [trial for trial in trials if stopped and trial["number"] > stopped[0]["number"] and trial["metrics"]]
    winner = next(trial for trial in trials if trial["number"] == verdict["trial"])
    findings = {
        "A launch crossed the floor and was stopped": any(each["lowest_memory"] < floor for each in stopped),
        "The study measured more after that": bool(stopped) and bool(later or verdict["confirmed"]),
        f"The recommendation (trial {winner['number']}) stayed above the floor": winner["lowest_memory"] >= floor,
    }
    print()
    for finding, holds in findings.items():
        print(f"{finding}: {'yes' if holds else 'no'}")
    return all(findings.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=1, help="studies")
    parser.add_argument(
        "--confirm", type=positive, default=1, help="confirmation rounds, which follow the stopped launch"
    )
    options = parser.parse_args()
    if min(available_memory(), cgroup_room() or available_memory()) < NEEDED:
        parser.error(f"this needs {format_size(NEEDED)} of free memory")
    print(machine())
    start, met = time.monotonic(), True
    for _ in range(options.runs):
        with tempfile.TemporaryDirectory() as folder:
            met &= run(options.confirm, Path(folder))
    print(f"It took {time.monotonic() - start:.0f} s.")
    return conclude(met)


if __name__ == "__main__":
    sys.exit(main())
