"""Trials needed to reach 95% of the best hypervolume, on the tables that `grid.py` measured.

    python benchmarks/search.py [--seeds 20]

autotune's own search is run against random search and Optuna's TPE, none of which repeats a point. Its count
includes the baseline's trials, which calibrate its model. It is run from two baselines: vLLM's defaults, and the
grid's lowest limits. The area is that of throughput against the logarithm of e2e.p95, up to the table's worst.
"""

import argparse
import csv
import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean, median

import common
import optuna
from grid import FIGURES, FOLDER, GRIDS, Grid
from made_up import measured, memory_record

from autotune.engine.command import ServeCommand
from autotune.engine.live import SEQS, TOKENS
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.replay.calls import Slot
from autotune.replay.metrics import Spread
from autotune.runner.outcome import Outcome
from autotune.study.rule import Axis, throughput
from autotune.study.search import Search
from autotune.study.volume import hypervolume

Place = tuple[int, int, int]
Table = dict[Place, Outcome]


def read(grid: Grid) -> Table:
    table = {}
    with (FOLDER / f"{grid.name}.csv").open() as file:
        for row in csv.DictReader(file):
            spreads = {
                k: Spread(float(row[f"{k}.p50"]), float(row[f"{k}.p95"]), None, None) for k in ("ttft", "tpot", "e2e")
            }
            place = int(row[SEQS]), int(row[TOKENS]), int(row["load"])
            table[place] = measured(1, 1, **{name: float(row[name]) for name in FIGURES}, **spreads)
    return table


def point(outcome: Outcome) -> tuple[float, float]:
    return throughput(outcome), Axis().of(outcome)


def at_random(grid: Grid, table: Table, seed: int) -> Iterator[Place]:
    places = list(itertools.product(grid.seqs, grid.tokens, grid.loads))
    random.Random(seed).shuffle(places)
    yield from places


def with_tpe(grid: Grid, table: Table, seed: int) -> Iterator[Place]:
    study = optuna.create_study(directions=["maximize", "minimize"], sampler=optuna.samplers.TPESampler(seed=seed))
    axes, seen = {SEQS: grid.seqs, TOKENS: grid.tokens, "load": grid.loads}, set()
    for _ in range(400):
        trial = study.ask()
        seqs, tokens, load = (values[trial.suggest_int(name, 0, len(values) - 1)] for name, values in axes.items())
        study.tell(trial, point(table[seqs, tokens, load]))
        if (seqs, tokens, load) not in seen:
            seen.add((seqs, tokens, load))
            yield seqs, tokens, load
    yield from (place for place in at_random(grid, table, seed) if place not in seen)


def with_autotune(grid: Grid, table: Table, seed: int, baseline: tuple[int, int]) -> Iterator[Place]:
    slots = [Slot(each.index, each.line, each.size, each.output_tokens) for each in grid.requests()]
    command = ServeCommand("model").with_settings(dict(zip((SEQS, TOKENS), baseline, strict=True)))
    record = memory_record(command, {SEQS: grid.seqs, TOKENS: grid.tokens}, grid.loads, slots, seed=seed)
    search = Search(record, Accountant(described_machine("h100"), 0, None), 0)
    while trial := search.next(live=True, served=lambda _: True):
        place = int(trial.settings[SEQS]), int(trial.settings[TOKENS]), int(trial.load)
        record.trials.append(replace(trial, outcome=table[place], launch=0))
        yield place


def trials_needed(places: Iterator[Place], table: Table, grid: Grid) -> int:
    points = [point(table[place]) for place in itertools.product(grid.seqs, grid.tokens, grid.loads)]
    worst = max(latency for _, latency in points)
    enough, found = 0.95 * hypervolume(points, worst), []
    for place in places:
        found.append(point(table[place]))
        if hypervolume(found, worst) >= enough:
            break
    return len(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=common.positive, default=20)
    seeds = range(parser.parse_args().seeds)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    met = True
    for grid in GRIDS:
        table = read(grid)
        defaults, lowest = max(table)[:2], min(table)[:2]
        runs = {
            "random search": [at_random(grid, table, seed) for seed in seeds],
            "Optuna's TPE": [with_tpe(grid, table, seed) for seed in seeds],
            "autotune, from the defaults": [with_autotune(grid, table, seed, defaults) for seed in seeds],
            "autotune, from the lowest limits": [with_autotune(grid, table, seed, lowest) for seed in seeds],
        }
        print(f"{grid.name} ({len(table)} points)")
        medians = []
        for name, searches in runs.items():
            counts = [trials_needed(places, table, grid) for places in searches]
            medians.append(median(counts))
            print(f"  {name:34} median {medians[-1]:5.1f}, mean {fmean(counts):5.1f}, {min(counts)} to {max(counts)}")
            sys.stdout.flush()
        met &= max(medians[2:]) <= min(medians[0] / 3, medians[1] / 2)
    return common.conclude(met)


if __name__ == "__main__":
    sys.exit(main())
