"""What a default study finds where levers win and lose, beside Optuna's plain TPE. No figure is an engine's.

    python benchmarks/levers.py [--seeds 20] [NAME ...]

The best available is the best of every combination of the study's levers, over a grid of limits and loads. TPE gets
the same flags, values and loads, and as many engine hours as the study took with its confirmation. Each of its trials
costs a warm launch and the study's median trial, and it recommends its best without confirming it.
"""

import argparse
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from statistics import median

import optuna
from common import positive
from scenarios import spread
from simulated.levers import LEVER_SCENARIOS
from simulated.pool import Simulation

from autotune.core.study import Study
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.space import Space, every_setting
from autotune.verdict.judge import judge

LOADS = (8, 16, 24, 32, 48, 64, 96, 128, 192)


@cache
def merit(index: int, settings: tuple, load: float) -> float:
    scenario = LEVER_SCENARIOS[index]
    return scenario.merit(scenario.spec().baseline.with_settings(dict(settings)), load)


def levers_of(study: Study) -> Space:
    return {name: (study.spec.baseline.setting(name), *values) for name, values in study.work.levers.items()}


def best_available(index: int, study: Study, pool: ProcessPoolExecutor) -> float:
    # No scenario has a kernel that beats the engine's own choice.
    space = {name: values for name, values in levers_of(study).items() if name != "attention-backend"}
    loads = [study.fixed_load] if study.fixed_load else study.spec.loads or LOADS
    settings = [tuple(each.items()) for each in every_setting(space | {SEQS: (256,), TOKENS: (1024, 2048, 8192)})]
    return max(max(pool.map(partial(merit, index, load=load), settings, chunksize=4)) for load in loads)


def with_tpe(index: int, study: Study, seed: int) -> float:
    engine, chance, space = LEVER_SCENARIOS[index].engine, random.Random(seed), study.work.space | levers_of(study)
    trial_s = engine.warm_s + median(trial.result.metrics.duration_s for trial in study.measured)
    loads = [study.fixed_load] if study.fixed_load else study.loads
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for _ in range(max(1, int((study.engine_s - engine.cold_s + engine.warm_s) / trial_s))):
        trial = search.ask()
        settings = {name: values[trial.suggest_int(name, 0, len(values) - 1)] for name, values in space.items()}
        truth = merit(index, tuple(settings.items()), loads[trial.suggest_int("load", 0, len(loads) - 1)])
        trial.set_user_attr("truth", truth)
        search.tell(trial, truth * chance.lognormvariate(0, engine.launch_noise))
    return search.best_trial.user_attrs["truth"]


def study(index: int, seed: int) -> tuple[Study, float, float, str]:
    done = Simulation(LEVER_SCENARIOS[index], seed).run()
    verdict = judge(done)
    found = merit(index, tuple(done.changes(verdict.winner.command).items()), verdict.winner.load) if verdict else 0
    answer = f"{verdict.answer}{'' if verdict.confirmed else ', unconfirmed'}" if verdict else "none"
    return done, found, with_tpe(index, done, seed), answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=positive, default=20)
    args = parser.parse_args()
    print("Medians, and in brackets the worse end of the middle 80%.\n")
    print(
        "| Scenario | Minutes | The baseline's share of the best | The verdict's | TPE's | Verdicts |\n"
        + "|---" * 6
        + "|"
    )
    with ProcessPoolExecutor() as pool:
        for index, scenario in enumerate(LEVER_SCENARIOS):
            if args.names and scenario.name not in args.names:
                continue
            studies, found, by_tpe, answers = zip(*pool.map(partial(study, index), range(args.seeds)), strict=True)
            first = studies[0]
            best = max(best_available(index, first, pool), *found, *by_tpe)
            own = max(merit(index, (), trial.load) for trial in first.measured if trial.baseline)
            cells = [scenario.name, spread([each.engine_s / 60 for each in studies], ".0f"), f"{own / best:.0%}"]
            cells += [spread([each / best for each in merits], ".1%", 10) for merits in (found, by_tpe)]
            cells.append("; ".join(f"{number} {answer}" for answer, number in Counter(answers).most_common()))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
