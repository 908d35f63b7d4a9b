"""Measures how far a hog in a real container passes the floor before it is killed, beside a bare one.

    python benchmarks/hogs_in_containers.py [--runs 100]

Each run has a bare hog, and the same hog in a container as `autotune guard` starts it. Every fifth round of speeds also
has a container that is ended through the daemon alone, as one is whose image has no shell. The method is that of
watchdog.py. It needs a Docker daemon, and builds its own image. Exits with 1 if a hog or a container survives.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from common import conclude, machine, positive  # isort: skip
import containers
import hog
from watchdog import CAP_MIB, HEADROOM_MIB, SPEEDS, Run, spread

from autotune.engine.container import container_name, removal
from autotune.engine.switch import switched
from autotune.guard.guarded import Guarded, mark_of, new_identity
from autotune.units import MIB

WAYS = BARE, SWITCH, DAEMON = "A bare process", "A container", "A container with no shell"


def run(way: str, kind: str, delay: float, image: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        identity, log = new_identity(), Path(folder, "log")
        argv, farewells = hog.command(CAP_MIB, speed=SPEEDS[kind], delay=delay, log=log), []
        if way != BARE:
            name = container_name(identity)
            options = ["--rm", "--name", name, "--network", "none", "--volume", f"{folder}:{folder}"]
            argv = ["docker", "run", *options, "--entrypoint", "python3", image, "/opt/hog.py", *argv[4:]]
            farewells = removal("docker", name)
        if way == SWITCH:
            argv = switched(argv, Path(folder, "switch"), mark_of(identity))
        floor = hog.observe().available - HEADROOM_MIB * MIB
        with Guarded(argv, floor=floor, identity=identity, farewells=farewells) as command:
            ending = command.wait(None)
        assert ending
        records = hog.read_log(log)
        disturbance = max((abs(each.others - records[0].others) for each in records), default=0)
        return Run(kind, ending, floor, records, hog.observe().time, disturbance)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=100, help="hogs in containers, and as many bare ones")
    count, chance, images = parser.parse_args().runs, random.Random(0), containers.Images()
    if reason := containers.why_no_daemon():
        parser.error(reason)
    print(machine() + "\n")
    runs, left = {way: [] for way in WAYS}, 0
    try:
        image = images.built()
        for number in range(count):
            turn, speed = divmod(number, len(SPEEDS))
            for way in WAYS[: 2 if turn % 5 else 3]:
                runs[way].append(run(way, list(SPEEDS)[speed], chance.uniform(0.05, 0.25), image))
                left += len(images.containers(running=True))
        left += len(images.containers())
    finally:
        images.remove()
    print(
        "| Hog | Stopped | Disturbed | Floor to kill, ms | Overshoot, MiB | That, flat out |\n|---|---|---|---|---|---|"
    )
    for way, group in runs.items():
        timed = [each for each in group if each.tripped and each.records and not each.disturbed]
        delays = spread([(each.records[-1].time - each.crossed) * 1000 for each in timed], 1)
        overshoots = [
            spread([each.overshoot / MIB for each in timed if each.kind in kinds], 0)
            for kinds in (SPEEDS, ["flat out"])
        ]
        stopped, disturbed = sum(each.tripped for each in group), sum(each.disturbed for each in group)
        print(f"| {way} | {stopped} of {len(group)} | {disturbed} | {delays} | {' | '.join(overshoots)} |")
    print(f"\nFigures are the median / the highest, where no other process moved memory. Containers left: {left}.")
    return conclude(not left and all(each.tripped for way in (BARE, SWITCH) for each in runs[way]))


if __name__ == "__main__":
    sys.exit(main())
