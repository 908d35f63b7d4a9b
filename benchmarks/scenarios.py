"""What a default study costs and finds in each simulated scenario. No engine runs, and no figure is an engine's.

python benchmarks/scenarios.py [--seeds 20] [NAME ...]
"""

import argparse
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from common import positive
from simulated.pool import Simulation
from simulated.scenarios import SCENARIOS

from autotune.verdict.judge import judge


def spread(values: Sequence[float], form: str, worst: int = 90) -> str:
    return f"{np.median(values):{form}} ({np.percentile(values, worst):{form}})"


def study(index: int, budget_s: float | None, seed: int) -> tuple[float, int, float, float, float, str]:
    """Engine hours, launches, the baseline's true merit and the verdict's, the seconds that this took, the answer."""
    scenario, began = SCENARIOS[index], time.process_time()
    done = Simulation(scenario, seed).run(budget_s=budget_s)
    seconds, verdict = time.process_time() - began, judge(done)
    own = max(scenario.merit(done.spec.baseline, load) for load in ([1] if done.fixed_load else done.loads))
    merit = scenario.merit(verdict.winner.command, verdict.winner.load) if verdict else 0
    answer = f"{verdict.answer}{'' if verdict.confirmed else ', unconfirmed'}" if verdict else "none"
    return done.engine_s / 3600, len(done.launches), own, merit, seconds, answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=positive, default=20)
    parser.add_argument("--budget-hours", type=float)
    args = parser.parse_args()
    print("Medians, and in brackets the worse end of the middle 80%.\n")
    print("| Scenario | Engine hours | Launches | Baseline's share of the best | Verdict's | Verdicts | CPU seconds |")
    print("|---" * 7 + "|")
    with ProcessPoolExecutor() as pool:
        for index, scenario in enumerate(SCENARIOS):
            if args.names and scenario.name not in args.names:
                continue
            runs = pool.map(partial(study, index, args.budget_hours and 3600 * args.budget_hours), range(args.seeds))
            best = scenario.best_merit()
            hours, launches, own, merits, seconds, answers = zip(*runs, strict=True)
            cells = [scenario.name, spread(hours, ".1f"), spread(launches, ".0f"), f"{np.median(own) / best:.1%}"]
            cells.append(spread([merit / best for merit in merits], ".1%", 10))
            cells.append("; ".join(f"{number} {answer}" for answer, number in Counter(answers).most_common()))
            print(f"| {' | '.join(cells)} | {np.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
