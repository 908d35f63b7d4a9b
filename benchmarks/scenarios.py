"""What a default study costs and finds in each simulated scenario. No engine runs, and no figure is an engine's.

python benchmarks/scenarios.py [--seeds 20] [NAME ...]
"""

import argparse
import time
from collections import Counter

import numpy as np
from common import positive
from simulated.pool import Simulation
from simulated.scenarios import SCENARIOS

from autotune.verdict.judge import judge


def spread(values: list[float], form: str, worst: int = 90) -> str:
    return f"{np.median(values):{form}} ({np.percentile(values, worst):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=positive, default=20)
    parser.add_argument("--budget-hours", type=float)
    args = parser.parse_args()
    print("Medians, and in brackets the worse end of the middle 80%.\n")
    print(
        "| Scenario | Engine hours | Launches | Baseline's share of the best | Verdict's | Verdicts | Seconds to run |"
    )
    print("|---|---|---|---|---|---|---|")
    for scenario in (each for each in SCENARIOS if each.name in args.names or not args.names):
        best, hours, launches, shares, seconds, answers = scenario.best_merit(), [], [], [], [], Counter[str]()
        for seed in range(args.seeds):
            began = time.process_time()
            study = Simulation(scenario, seed).run(budget_s=args.budget_hours and 3600 * args.budget_hours)
            seconds.append(time.process_time() - began)
            verdict = judge(study)
            hours.append(study.engine_s / 3600)
            launches.append(len(study.launches))
            shares.append(scenario.merit(verdict.winner.command, verdict.winner.load) / best if verdict else 0)
            answers[f"{verdict.answer}{'' if verdict.confirmed else ', unconfirmed'}" if verdict else "none"] += 1
        own = max(scenario.merit(study.spec.baseline, load) for load in ([1] if study.fixed_load else study.loads))
        cells = [scenario.name, spread(hours, ".1f"), spread(launches, ".0f"), f"{own / best:.1%}"]
        cells += [
            spread(shares, ".1%", 10),
            "; ".join(f"{number} {answer}" for answer, number in answers.most_common()),
        ]
        print(f"| {' | '.join(cells)} | {np.median(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    main()
