"""Measures every (settings, load) point of two unlike workloads on the real engine, into `grids/`.

    python benchmarks/grid.py

One launch serves all points, in random order so that drift follows no flag. `search.py` reads the tables.
"""

import csv
import itertools
import random
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

import common
import engine

from autotune.engine.live import SEQS, TOKENS
from autotune.workload import Request

FOLDER = Path(__file__).with_name("grids")
FIGURES = ("output_tokens_per_s", "overall_tokens_per_s", "duration_s")


@dataclass(frozen=True)
class Grid:
    name: str
    size: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]
    seqs: tuple[int, ...]
    tokens: tuple[int, ...]
    loads: tuple[int, ...]

    def requests(self) -> list[Request]:
        """Lengths only, with more short requests than long ones."""
        draw = random.Random(self.name)

        def length(low: int, high: int) -> int:
            return round(low * (high / low) ** draw.random())

        lengths = [(length(*self.prompt_tokens), length(*self.output_tokens)) for _ in range(self.size)]
        return [
            Request(line=at + 1, index=at, input_tokens=prompt, size=prompt, output_tokens=answer)
            for at, (prompt, answer) in enumerate(lengths)
        ]


GRIDS = (
    Grid("long-answers", 24, (8, 28), (6, 24), (2, 3, 4, 6, 8, 12), (12, 16, 32, 64, 128, 256), (3, 6, 12)),
    Grid("long-prompts", 16, (50, 400), (2, 8), (1, 2, 3, 4, 6, 8), (32, 64, 128, 256, 512, 1024), (2, 4, 8)),
)


def main() -> int:
    print(common.machine(), flush=True)
    with engine.launched(engine.BASELINE, live=True) as launch:
        defaults = launch.status().limits
        assert defaults
        for grid in GRIDS:
            calls = engine.calls_for(launch, grid.requests())
            engine.measure(launch, engine.BASELINE, calls, grid.loads[-1])
            settings = [*itertools.product(grid.seqs, grid.tokens), (defaults[SEQS], defaults[TOKENS])]
            points = [(*each, load) for each in settings for load in grid.loads]
            random.Random(0).shuffle(points)
            rows = []
            for seqs, tokens, load in points:
                command = engine.BASELINE.with_settings({SEQS: seqs, TOKENS: tokens})
                metrics = asdict(engine.measure(launch, command, calls, load).metrics)
                figures = {name: metrics[name] for name in FIGURES}
                figures |= {f"{kind}.{p}": metrics[kind][p] for kind in ("ttft", "tpot", "e2e") for p in ("p50", "p95")}
                rows.append({SEQS: seqs, TOKENS: tokens, "load": load} | {k: f"{v:.5g}" for k, v in figures.items()})
                print(f"{grid.name}: {len(rows)} of {len(points)}", end="\r", flush=True)
            with (FOLDER / f"{grid.name}.csv").open("w") as file:
                writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
                writer.writeheader()
                writer.writerows(sorted(rows, key=lambda row: list(row.values())[:3]))
            print()
    return 0


if __name__ == "__main__":
    sys.exit(main())
