"""How long the reading commands take on a study of 10,000 trials.

    python benchmarks/large.py [--trials 10000] [--requests 100] [--postgres]

The trials are made up, and stored through autotune's own store: five loads for each setting, and a launch for every
ten settings. Each command is timed as a user runs it, imports included.
"""

import argparse
import contextlib
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import common
import report_studies
import servers

from autotune.core.launch import LaunchRecord
from autotune.core.measurement import Attempt
from autotune.units import GIB

LOADS = (1, 4, 16, 32, 64)
TARGET_S = 10


def fill(folder: Path, db: str, trials: int, requests: int) -> None:
    stored, noise, entries = report_studies.empty_study(folder, db=db), random.Random(0), []
    memory = tuple((float(second), 9 * GIB + second) for second in range(600))
    grid = itertools.product(range(256, 10**6, 64), range(2, 52), LOADS)
    for number, (tokens, seqs, load) in enumerate(itertools.islice(grid, trials)):
        settings = {"max-num-seqs": seqs, "max-num-batched-tokens": tokens}
        command, (launch, served) = stored.study.command_for(settings), divmod(number, 50)
        if not served:
            entries.append(
                LaunchRecord(
                    number=launch,
                    command=command,
                    floor=2 * GIB,
                    started=launch * 600,
                    seconds=600,
                    memory=memory,
                    ended=True,
                )
            )
        outcome = report_studies.measured(load, seqs, slower=noise.uniform(1, 1.2), requests=requests)
        trial = Attempt(settings=settings, command=command, load=load, baseline=number < len(LOADS))
        entries.append(trial.ended(outcome, launch))
    stored.append(*entries)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=common.positive, default=10_000)
    parser.add_argument("--requests", type=common.positive, default=100, help="a trial")
    parser.add_argument("--postgres", action="store_true")
    arguments = parser.parse_args()
    print(common.machine(), flush=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        db = stack.enter_context(servers.postgres()).new_database() if arguments.postgres else str(folder / "large.db")
        fill(folder, db, arguments.trials, arguments.requests)
        page, slowest = folder / "report.html", 0.0
        for words in (("show",), ("show", "--json"), ("export",), ("report", "--out", page)):
            began = time.monotonic()
            common.autotune(*words, "--db", db)
            slowest = max(slowest, seconds := time.monotonic() - began)
            print(f"{' '.join(words[:2]).removesuffix(' --out')}: {seconds:.1f} s", flush=True)
        print(f"The report has {page.stat().st_size / 1e6:.0f} MB. Target: each under {TARGET_S} s.")
    return common.conclude(slowest < TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
