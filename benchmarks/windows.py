"""Whether a window agrees with a pass that is about twenty times as long, on a real engine.

    python benchmarks/windows.py cpu|emulated [--passes 2] [--windows 3] [NAME ...]

One launch serves a workload's windows and its long passes in turns: some windows before each pass, and some after the
last. Each window starts at another moment, as the rounds of a confirmation do. A pass is compared with the median of
the windows on either side of it. Its throughput is counted plainly, from its first finish until its last request is
sent, and its latencies leave out its first and last waves. On the emulated GPU the speeds are made up.
"""

import argparse
import itertools
import json
import math
import random
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median

import common
import emulator
import engine
from made_up import made_up_study

from autotune.core.measurement import Attempt
from autotune.core.objective import Axis
from autotune.core.outcome import Result
from autotune.core.study import Study
from autotune.engine.command import ServeCommand
from autotune.estimates.windows import window_plan
from autotune.replay.calls import Sampling, cycle, make_calls
from autotune.replay.load import Load
from autotune.replay.metrics import values_of
from autotune.replay.wave import with_kin
from autotune.runner.calls import WARM_UP_TOKENS, must_complete, shortened
from autotune.runner.launch import Launch
from autotune.runner.sizing import pace_of
from autotune.runner.windows import measure_window, window_for
from autotune.workload import ReadOptions, Workload, read_workload

TIMES = 20
AXES = (Axis("ttft", 95), Axis("tpot", 95), Axis("e2e", 95))
WORDS = [word for line in common.TOPICS.read_text().splitlines() for word in json.loads(line)["text"].split()]


@dataclass(frozen=True)
class Case:
    """Lengths are the medians of log-normal ones."""

    name: str
    prompt_words: int
    answer_tokens: int
    in_flight: int
    window_s: float
    requests: int
    """A pass goes through all of them, as often as its length needs."""
    document_words: int = 0
    """Eight questions in a row share a document of this length."""

    def workload(self, folder: Path) -> Workload:
        draw, rows = random.Random(self.name), []

        def text(words: int) -> str:
            return " ".join(draw.choices(WORDS, k=math.ceil(words * draw.lognormvariate(0, 0.5))))

        for _ in range(self.requests // 8):
            document = [{"role": "system", "content": text(self.document_words)}] if self.document_words else []
            for _ in range(8):
                messages = [*document, {"role": "user", "content": text(self.prompt_words)}]
                rows.append(
                    {
                        "messages": messages,
                        "output_tokens": 1 + math.ceil(self.answer_tokens * draw.lognormvariate(0, 0.6)),
                    }
                )
        return read_workload(common.write_rows(folder / "work.jsonl", rows), ReadOptions())


CASES = {
    "cpu": (Case("long answers", 12, 60, 12, 10, 520), Case("shared documents", 10, 14, 6, 10, 720, 150)),
    "emulated": (Case("long answers", 500, 300, 48, 4, 600), Case("shared documents", 60, 60, 24, 4, 880, 1500)),
}


def figures_of_pass(result: Result, in_flight: int) -> list[float]:
    assert result.metrics.steady_tokens_per_s
    settled = result.timings[in_flight:-in_flight]
    return [result.metrics.steady_tokens_per_s, *(axis.over(values_of(settled, axis.measure)) for axis in AXES)]


def compare(
    launch: Launch, command: ServeCommand, case: Case, workload: Workload, passes: int, windows: int
) -> list[float]:
    """The windows' throughput and latencies over the passes'."""
    requests, load = workload.sample(case.requests, 0), Load("concurrency", case.in_flight)
    slots, sampling, facts = launch.count(requests, None), Sampling(temperature=0), launch.status().facts
    slots = with_kin(slots, workload.kin(slot.index for slot in slots))
    lone = make_calls(
        requests,
        [shortened(sorted(slots, key=lambda slot: slot.prompt_tokens)[len(slots) // 2], WARM_UP_TOKENS)],
        sampling,
    )
    pace = pace_of([must_complete(launch, lone, 1) for _ in range(2)][-1].timings[0])
    study: Study = made_up_study(baseline=command)
    work = replace(
        study.work, slots=tuple(slots), window_s=case.window_s, pace=pace, prefix_sharing=workload.prefix_sharing()
    )
    study, turns = replace(study, work=work), itertools.count()

    def window() -> Result:
        plan = window_plan(study, Attempt(purpose="round", round=next(turns), command=command, load=case.in_flight))
        made = window_for(plan, slots, load, facts.kv_tokens)
        result = measure_window(
            launch, make_calls(requests, [*made.start.wave, *made.start.fresh], sampling), load, made
        )
        show("window", result, [result.throughput, *map(result.latency, AXES)])
        return result

    window()
    before, ratios = [window() for _ in range(windows)], []
    for _ in range(passes):
        seconds, rate = (
            median(values) for values in zip(*((w.metrics.duration_s, w.throughput) for w in before), strict=True)
        )
        size = len(slots) * max(1, round(TIMES * seconds * rate / work.means.answer / len(slots)))
        whole = launch.measure(make_calls(requests, cycle(slots, size), sampling), load)
        show(f"pass of {size}", whole, theirs := figures_of_pass(whole, case.in_flight))
        after = [window() for _ in range(windows)]
        ours = zip(*([each.throughput, *map(each.latency, AXES)] for each in (*before, *after)), strict=True)
        ratios.append([median(values) / figure for values, figure in zip(ours, theirs, strict=True)])
        before = after
    return [geometric_mean(column) for column in zip(*ratios, strict=True)]


def show(what: str, result: Result, figures: list[float]) -> None:
    latencies = ", ".join(f"{axis} {figure:.3f} s" for axis, figure in zip(AXES, figures[1:], strict=True))
    hits = result.engine.cache_hit_rate or 0
    print(
        f"  {what}, {result.metrics.duration_s:.0f} s: {figures[0]:.1f} tokens/s, {latencies}, {hits:.0%} cached",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=CASES)
    parser.add_argument("names", nargs="*", metavar="NAME", help="parts of the workloads' names")
    parser.add_argument("--passes", type=common.positive, default=2)
    parser.add_argument("--windows", type=common.positive, default=3)
    options, met = parser.parse_args(), True
    print(common.machine(), flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder, command = Path(name), engine.BASELINE
        if options.engine == "emulated":
            model = emulator.weightless_model(folder / "model", emulator.MODELS["dense"])
            command = ServeCommand(
                model, executable=emulator.emulated_vllm(), env=emulator.environment(folder, step_s=0.012)
            )
            command = command.with_settings({"max-model-len": 16384, "max-num-batched-tokens": 2048})
        with engine.launched(command, live=False) as launch:
            for case in (
                case for case in CASES[options.engine] if any(part in case.name for part in options.names or [""])
            ):
                print(f"{case.name}, {case.in_flight} in flight:", flush=True)
                speed, *latencies = compare(
                    launch, command, case, case.workload(folder), options.passes, options.windows
                )
                apart = ", ".join(f"{axis} {ratio - 1:+.1%}" for axis, ratio in zip(AXES, latencies, strict=True))
                print(f"  The windows differ by: throughput {speed - 1:+.1%}, {apart}", flush=True)
                met &= abs(speed - 1) <= 0.03 and abs(latencies[-1] - 1) <= 0.1
    return common.conclude(met)


if __name__ == "__main__":
    sys.exit(main())
