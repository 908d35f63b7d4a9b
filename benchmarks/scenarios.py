"""What a default study costs and finds in each simulated scenario. No engine runs, and no figure is an engine's.

    python benchmarks/scenarios.py [--seeds 20] [NAME ...]

The grid has a launch and a pass for each setting of the study's own space, at the load that fills it, and confirms
nothing. Its passes are of the whole workload, or of 512 requests.
"""

import argparse
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from common import positive
from simulated.pool import Simulation
from simulated.scenarios import SCENARIOS

from autotune.core.study import Study
from autotune.verdict.judge import judge

COLUMNS = (
    *("Scenario", "First answer, minutes", "Verdict, minutes", "The plan's error", "Launches"),
    *(
        "The baseline's share of the best",
        "The verdict's",
        "The grid's hours, times these",
        "With passes of 512",
        "Verdicts",
    ),
)


class Ending(NamedTuple):
    first_answer_s: float
    verdict_s: float
    planned_s: float
    launches: int
    merit: float
    answer: str
    study: Study


def spread(values: Sequence[float], form: str, worst: int = 90) -> str:
    return f"{np.median(values):{form}} ({np.percentile(values, worst):{form}})"


def study(index: int, budget_s: float | None, seed: int) -> Ending:
    scenario, answered_s, planned_s = SCENARIOS[index], math.inf, None
    simulation = Simulation(scenario, seed)

    def watch(now: Study) -> None:
        nonlocal answered_s, planned_s
        if now.work and planned_s is None:
            planned_s = now.spent_s + simulation.planner.budget(now).remaining_s()
        if math.isinf(answered_s) and (so_far := judge(now)) and so_far.answer != "no answer yet":
            answered_s = now.spent_s

    done = simulation.run(budget_s=budget_s, watch=watch)
    verdict = judge(done)
    merit = scenario.merit(verdict.winner.command, verdict.winner.load) if verdict else 0
    answer = f"{verdict.answer}{'' if verdict.confirmed else ', unconfirmed'}" if verdict else "none"
    return Ending(answered_s, done.engine_s, planned_s or 0, len(done.launches), merit, answer, done)


def row(index: int, endings: Sequence[Ending]) -> list[str]:
    scenario, first = SCENARIOS[index], endings[0].study
    best, loads = scenario.best_merit(), [1] if first.fixed_load else first.loads
    own = max(scenario.merit(first.spec.baseline, load) for load in loads)
    grids = (scenario.grid_s(first, requests) for requests in (None, 512))
    return [
        scenario.name,
        spread([each.first_answer_s / 60 for each in endings], ".0f"),
        spread([each.verdict_s / 60 for each in endings], ".0f"),
        spread([abs(each.planned_s / each.verdict_s - 1) for each in endings], ".0%"),
        spread([each.launches for each in endings], ".0f"),
        f"{own / best:.1%}",
        spread([each.merit / best for each in endings], ".1%", 10),
        *(spread([grid_s / each.verdict_s for each in endings], ".0f", 10) for grid_s in grids),
        "; ".join(f"{number} {answer}" for answer, number in Counter(each.answer for each in endings).most_common()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=positive, default=20)
    parser.add_argument("--budget-hours", type=float)
    args = parser.parse_args()
    print("Medians, and in brackets the worse end of the middle 80%.\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    with ProcessPoolExecutor() as pool:
        for index, scenario in enumerate(SCENARIOS):
            if not args.names or scenario.name in args.names:
                runs = pool.map(
                    partial(study, index, args.budget_hours and 3600 * args.budget_hours), range(args.seeds)
                )
                print(f"| {' | '.join(row(index, list(runs)))} |", flush=True)


if __name__ == "__main__":
    main()
