"""Measures the watchdog against real memory: how fast it kills, whether it cries wolf, and what it costs.

    python benchmarks/watchdog.py [--runs 100]

The floor is set a little under what is free and each hog is capped, so the host is never short. Times come
from the hog's own log of /proc/meminfo and not from the watchdog. Exits with 1 if a target is missed.
"""

import argparse
import os
import platform
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from autotune.guard.guarded import Ending, Guarded, available_memory, cgroup_room, default_floor, total_memory
from autotune.units import GIB, MIB

sys.path.append(str(Path(__file__).parents[1] / "tests/fakes"))
import hog

HEADROOM_MIB = 384
# MemAvailable leaves out the free pages on per-CPU lists, so a hog needs more than the headroom.
CAP_MIB = 2048
SPEEDS = {"0.25 GiB/s": 256, "0.5 GiB/s": 512, "1 GiB/s": 1024, "2 GiB/s": 2048, "flat out": "inf"}
# For each kind: the MiB between the start and the floor, and the hog.
HEALTHY: dict[str, tuple[int, dict[str, Any]]] = {
    "1 GiB flat out, ending 256 MiB above the floor": (1280, {"size": 1024}),
    "512 MiB at 1 GiB/s, ending 256 MiB above the floor": (768, {"size": 512, "speed": 1024}),
    "512 MiB taken and freed three times, likewise": (768, {"size": 512, "rounds": 3}),
    "1 GiB of page cache, with 512 MiB of headroom": (512, {"size": 1024, "cached": "sparse"}),
}
# The hog's own interpreter accounts for about 10 MiB of this.
DISTURBANCE = 64 * MIB


@dataclass(frozen=True)
class Run:
    kind: str
    ending: Ending
    floor: int
    records: list[hog.Record]
    ended: float
    # The most that other processes' memory moved, in bytes.
    disturbance: int

    @property
    def disturbed(self) -> bool:
        return self.disturbance > DISTURBANCE

    @property
    def tripped(self) -> bool:
        return self.ending.cause == "tripped"

    @property
    def crossed(self) -> float:
        """The last moment at which the hog saw memory above the floor."""
        below = (n for n, record in enumerate(self.records) if record.available < self.floor)
        return self.records[max(0, next(below, len(self.records)) - 1)].time

    @property
    def overshoot(self) -> int:
        return max(0, self.floor - min(record.available for record in self.records))


def run(kind: str, headroom: int, options: dict[str, Any]) -> Run:
    # /var/tmp is on a disk even where /tmp is in memory, and page cache needs one.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        files = {key: Path(folder, key) for key in ("log", "cached") if key == "log" or key in options}
        before = hog.observe()
        floor = before.available - headroom * MIB
        options = options | files
        with Guarded(hog.command(**options), floor=floor) as command:
            ending = command.wait(None)
            after = hog.observe()
        records = hog.read_log(files["log"])
    assert ending is not None
    disturbance = max(abs(record.others - before.others) for record in [*records, after])
    return Run(kind, ending, floor, records, after.time, disturbance)


def report_hogs(runs: list[Run]) -> bool:
    print(
        "| Hog | Stopped | By the rate rule | Disturbed | Measured speed, GiB/s "
        "| Floor to kill, ms | Floor to all gone, ms | Overshoot, MiB |"
    )
    print("|---" * 8 + "|")
    for kind in [*SPEEDS, "all"]:
        group = [run for run in runs if kind in (run.kind, "all")]
        timed = [run for run in group if run.tripped and not run.disturbed and len(run.records) > 1]
        delays = [(run.records[-1].time - run.crossed) * 1000 for run in timed]
        cells = [
            kind,
            f"{sum(run.tripped for run in group)} of {len(group)}",
            sum("falling" in run.ending.reason for run in group),
            sum(run.disturbed for run in group),
            spread([_speed(run) for run in timed], 2),
            spread(delays, 1),
            spread([(run.ended - run.crossed) * 1000 for run in timed], 0),
            spread([run.overshoot / MIB for run in timed], 0),
        ]
        print("| " + " | ".join(map(str, cells)) + " |")
    print("\nFigures are the median / the highest, over the undisturbed runs.")
    print("The kill is the end of the hog's log, good to a millisecond or two. All gone is an upper bound.")
    print("The rate rule acts only when all memory is about to run out, which a raised floor prevents.\n")
    return all(run.tripped for run in runs) and bool(delays) and statistics.median(delays) <= 50


def report_healthy(runs: list[Run]) -> bool:
    print("| Healthy load | Stopped | Disturbed | Closest to the floor, MiB |\n|---|---|---|---|")
    for kind in [*HEALTHY, "all"]:
        group = [run for run in runs if kind in (run.kind, "all")]
        gaps = [record.available - run.floor for run in group for record in run.records]
        closest = f"{min(gaps) / MIB:.0f}" if gaps else "-"
        stopped, disturbed = sum(run.tripped for run in group), sum(run.disturbed for run in group)
        print(f"| {kind} | {stopped} of {len(group)} | {disturbed} | {closest} |")
    print()
    return all(run.ending.status == 0 for run in runs)


def report_cost(seconds: float) -> bool:
    print("| Watchdog | Share of a core | Peak RSS, MB |\n|---|---|---|")
    met = True
    for name in ("default floor", "400 MiB above the floor"):
        floor = default_floor(total_memory()) if name == "default floor" else available_memory() - 400 * MIB
        try:
            share, peak = _cost(floor, seconds)
        except ProcessLookupError:
            print(f"| {name} | disturbed: other processes crossed the floor | - |")
            met = False
        else:
            print(f"| {name} | {share:.2%} | {peak / 1e6:.1f} |")
            met &= share < 0.01 and peak < 25e6
    print()
    return met


def _cost(floor: int, seconds: float) -> tuple[float, int]:
    with Guarded(["sleep", str(seconds + 60)], floor=floor) as command:
        if command.wait(0.5):
            raise ProcessLookupError
        folder = Path(f"/proc/{psutil.Process(command.pids()[0]).ppid()}")
        before = _cpu_seconds(folder)
        if command.wait(seconds):
            raise ProcessLookupError
        peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        return (_cpu_seconds(folder) - before) / seconds, peak


def _cpu_seconds(folder: Path) -> float:
    # The scheduler's count is exact, where the usual one is in steps of 10 ms.
    if files := list(folder.glob("task/*/schedstat")):
        return sum(int(path.read_text().split()[0]) for path in files) / 1e9
    return sum(psutil.Process(int(folder.name)).cpu_times()[:2])


def _speed(run: Run) -> float:
    """GiB a second over the last 200 MiB."""
    last = run.records[-1]
    first = next((r for r in reversed(run.records) if r.available > last.available + 200 * MIB), run.records[0])
    return (first.available - last.available) / GIB / (last.time - first.time)


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} / {max(values):.{digits}f}" if values else "-"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100, help="hog runs, and as many healthy ones")
    parser.add_argument("--seconds", type=float, default=20, help="length of each measurement of cost")
    options = parser.parse_args()
    if options.runs < 1 or options.seconds <= 0:
        parser.error("--runs and --seconds must be positive")
    if min(available_memory(), cgroup_room() or available_memory()) < 4 * GIB:
        parser.error("this needs 4 GiB of free memory")
    print(
        f"{os.cpu_count()} cores, {total_memory() / GIB:.1f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}\n"
    )
    start = time.monotonic()
    chance = random.Random(0)
    hogs, healthy = [], []
    for number in range(options.runs):
        kind = list(SPEEDS)[number % len(SPEEDS)]
        # The delay makes the crossing fall at any point between two of the watchdog's samples.
        delay = chance.uniform(0.05, 0.25)
        hogs.append(run(kind, HEADROOM_MIB, {"size": CAP_MIB, "speed": SPEEDS[kind], "delay": delay}))
        kind = list(HEALTHY)[number % len(HEALTHY)]
        healthy.append(run(kind, HEALTHY[kind][0], HEALTHY[kind][1] | {"hold": 0.1}))
    met = [report_hogs(hogs), report_healthy(healthy), report_cost(options.seconds)]
    for each in hogs + healthy:
        if each.disturbed or each.tripped != (each.kind in SPEEDS):
            moved = f"other processes moved {each.disturbance / MIB:.0f} MiB"
            print(f"{'Disturbed' if each.disturbed else 'Wrong'}: {each.kind}; {moved}. {each.ending.reason}")
    print(f"{'Every target was met' if all(met) else 'A target was missed'} ({time.monotonic() - start:.0f} s).")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
