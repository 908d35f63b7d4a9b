"""How often a verdict is right, over seeded synthetic studies whose truth is known. No engine is involved.

    python benchmarks/verdicts.py [--runs 1000] [--rounds N]

Each study measures a baseline and seven other settings at four loads. The product's own Field and Judge then pick
a finalist and ask for rounds until the verdict is confirmed. Noise is the standard deviation of one measurement.
The machine's speed also drifts: by a trend of up to 30% over a study, and by a random walk of 1% a measurement.
Exits with 1 if a target is missed.
"""

import argparse
import math
import random
import sys
from dataclasses import dataclass, replace
from statistics import median

from common import conclude, positive

from autotune.engine.command import ServeCommand
from autotune.replay.metrics import Spread, summarise
from autotune.runner.outcome import Outcome
from autotune.store.records import Check, Trial
from autotune.study.front import Field
from autotune.study.options import Goal
from autotune.study.rule import Rule
from autotune.study.verdict import DEFAULT_ROUNDS, Judge, Verdict

FLAG, VALUES = "max-num-seqs", (8, 16, 32, 64, 96, 128, 192)
LOADS = (1, 4, 16, 64)
MEASUREMENTS = (len(VALUES) + 1) * len(LOADS) + 10
TREND, WALK = 0.3, 0.01
BASELINE = ServeCommand("model")
BLANK = summarise([], steady=None, scheduled=False, peak_in_flight=0, cpu_s=0)


@dataclass(frozen=True)
class Scenario:
    name: str
    gain: float = 1
    winners: int = 0
    """How many of the settings have the gain."""
    noise: float = 0.05
    saturation: float = math.inf
    """The load past which throughput grows no more."""
    goal: Goal = "throughput"
    drift: bool = True
    has_target: bool = True


SCENARIOS = (
    Scenario("No flag matters"),
    Scenario("No flag matters, 15% noise", noise=0.15),
    Scenario("No flag matters, two loads tie", saturation=16),
    Scenario("No flag matters, latency goal", goal="latency"),
    Scenario("Three settings gain 20%", 1.2, 3),
    Scenario("Three settings gain 20%, two loads tie", 1.2, 3, saturation=16),
    Scenario("Three settings gain 20%, latency goal", 1.2, 3, goal="latency"),
    Scenario("One setting gains 20%, no drift", 1.2, 1, drift=False),
    Scenario("One setting gains 20%", 1.2, 1, has_target=False),
    Scenario("Three settings gain 10%", 1.1, 3, has_target=False),
)


class World:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self._scenario, self._chance = scenario, random.Random(f"{scenario.name} {seed}")
        self._winners = self._chance.sample(VALUES, scenario.winners)
        self._trend = self._chance.uniform(-1, 1) * math.log(1 + TREND) / MEASUREMENTS
        self._drift = 0.0

    def truth(self, side: Trial | Check) -> dict[str, float]:
        """Higher is better in both."""
        busy = min(side.load, self._scenario.saturation)
        speed = 400 * busy / (busy + 8) * (self._scenario.gain if side.command.number(FLAG) in self._winners else 1)
        return {"throughput": speed, "latency": speed / (100 * side.load)}

    def measure(self, side: Trial | Check) -> Outcome:
        if self._scenario.drift:
            self._drift += self._chance.gauss(self._trend, WALK)
        truth, factor = self.truth(side), math.exp(self._chance.gauss(self._drift, self._scenario.noise))
        e2e = Spread(*[1 / (truth["latency"] * factor)] * 4)
        return Outcome("complete", metrics=replace(BLANK, output_tokens_per_s=truth["throughput"] * factor, e2e=e2e))


def study(world: World, goal: Goal, rounds: int | None) -> Verdict:
    trials: list[Trial] = []
    for settings in [{}, *({FLAG: value} for value in VALUES)]:
        for load in LOADS:
            planned = Outcome("interrupted", "Not measured yet.")
            trial = Trial(len(trials), settings, BASELINE.with_settings(settings), load, planned, baseline=not settings)
            trials.append(replace(trial, outcome=world.measure(trial)))
    field, checks = Field(tuple(trials), Rule(goal)), []
    judge = Judge(field, checks, rounds or DEFAULT_ROUNDS, second_look=rounds is None)
    while (verdict := judge.verdict()) and (todo := verdict.second_look or verdict.todo):
        checks += [replace(check, outcome=world.measure(check)) for check in todo]
    assert verdict
    return verdict


def report(scenario: Scenario, runs: int, rounds: int | None) -> bool:
    right, wrong, covered, widths, looks = 0, 0, [], [], 0
    for seed in range(runs):
        world = World(scenario, seed)
        verdict = study(world, scenario.goal, rounds)
        contest, gain = verdict.contest, verdict.gain
        if not contest.baseline or not gain:
            continue
        ours, theirs = (world.truth(side)[contest.metric] for side in (contest.finalist, contest.baseline))
        covered.append(gain.low <= ours / theirs <= gain.high)
        widths.append(math.sqrt(gain.high / gain.low) - 1)
        real = world.truth(contest.finalist) != world.truth(replace(contest.finalist, command=BASELINE))
        looks += len(verdict.figures) > contest.rounds
        right += verdict.claimed and real
        wrong += verdict.claimed and not real
    coverage = sum(covered) / max(1, len(covered))
    met = wrong <= 0.05 * runs and (not scenario.winners or right >= 0.9 * runs)
    # Coverage is itself a sample, so it may fall short of 95% by three of its standard errors.
    met &= coverage >= 0.95 - 3 * math.sqrt(0.95 * 0.05 / max(1, len(covered)))
    cells = [
        scenario.name,
        f"{wrong / runs:.1%}",
        f"{right / runs:.1%}" if scenario.winners else "-",
        f"{coverage:.1%} of {len(covered)}",
        f"±{median(widths or [0]):.1%}",
        f"{looks / runs:.0%}",
        "none" if not scenario.has_target else "met" if met else "missed",
    ]
    print("| " + " | ".join(cells) + " |")
    return met or not scenario.has_target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=positive, default=1000, help="studies of each kind")
    parser.add_argument("--rounds", type=positive, help="as `autotune study --confirm`, at least 2")
    options = parser.parse_args()
    if options.rounds == 1:
        parser.error("an interval needs at least 2 rounds")
    print(f"{options.runs} studies a row, with 5% noise and drift unless the row says otherwise.\n")
    print("| Truth | False gain | True gain found | Intervals that cover | Median interval | Second looks | Targets |")
    print("|---" * 7 + "|")
    return conclude(all([report(scenario, options.runs, options.rounds) for scenario in SCENARIOS]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
