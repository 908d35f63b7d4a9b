"""Measures `autotune run`. Exits with 1 if a target is missed.

    python benchmarks/job.py simulated [--seeds 10]   jobs at a Spark's scale, against a full queue and the best setting
    python benchmarks/job.py cpu [--rounds 2]         the real CPU engine, against fixed batches and `vllm run-batch`
    python benchmarks/job.py kills [--kills 200]      SIGKILL at random moments, on the fake engine
    python benchmarks/job.py memory [--rows 1000000]  autotune's own memory as the answers pile up, on the fake engine

Every time includes its launches. On the CPU the sides take turns, and the order is reversed in each other round.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

import psutil
from common import (
    REAL_COMMAND,
    REAL_ENV,
    REAL_MODEL,
    REAL_VLLM,
    TOPICS,
    autotune,
    conclude,
    harness,
    machine,
    positive,
    serve,
    write_rows,
)
from jobs import job_arguments, whole_lines
from simulated.job import SimulatedJob, plain_job_s
from simulated.parameters import HYBRID, OWNER

from autotune.units import MIB

TASKS = ("Summarise this", "Give this a title", "Explain this to a child", "Ask a question about this")
FIXED_BATCH = 32


def simulated(seeds: int) -> bool:
    heads = [json.dumps({"method": "mtp", "num_speculative_tokens": depth}) for depth in (1, 2, 3, 4)]
    headless = OWNER.but(shape=replace(HYBRID, draft_layers=0))
    short = OWNER.but(traffic=replace(OWNER.traffic, requests=48, answer=300))
    poor_head = OWNER.but(engine={"acceptance": (0.05, 0.01, 0, 0, 0)})
    print(f"In batches of 256, the job with a head takes {plain_job_s(OWNER, (), 256, in_batches=True) / 60:.0f} min.")
    print(f"{'Minutes':<26}{'run':>6}{'worst':>7}{'queue':>7}{'best':>6}{'launches':>10}")
    met = True
    for name, scenario, of_best, of_queue in (
        ("With a head", OWNER, 1.15, 1),
        ("Nothing to gain", headless, 9, 1.05),
        ("A short job", short, 9, 1.05),
        ("A head that loses", poor_head, 9, 9),
        ("From --max-num-seqs 8", OWNER.but(baseline={"max-num-seqs": 8}), 9, 1),
    ):
        queue_s, drafts = plain_job_s(scenario), [{"speculative-config": each} for each in heads]
        settings = [{}, *drafts * bool(scenario.shape.draft_layers)]
        choices = (each | {"max-num-seqs": seqs} for each in settings for seqs in (48, 64, 96, 256))
        best_s = min(plain_job_s(scenario, each) for each in choices)
        jobs = [SimulatedJob(scenario, seed).run() for seed in range(seeds)]
        times, launches = [each.world.now for each in jobs], median(len(each.study.launches) for each in jobs)
        minutes = (each / 60 for each in (median(times), max(times), queue_s, best_s))
        print("{:<26}{:>6.1f}{:>7.1f}{:>7.1f}{:>6.1f}{:>10g}".format(name, *minutes, launches), flush=True)
        met &= median(times) <= min(of_best * best_s, of_queue * queue_s)
    return met


def cpu(rounds: int) -> bool:
    texts = [json.loads(line)["text"] for line in TOPICS.read_text().splitlines()]
    prompts = [f"{task}:\n{text}" for task in TASKS for text in texts]
    common = {"model": REAL_MODEL, "max_tokens": 256, "temperature": 0}
    bodies = [common | {"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
    calls = [
        {"custom_id": str(at), "method": "POST", "url": "/v1/chat/completions", "body": body}
        for at, body in enumerate(bodies)
    ]

    def read(out: Path) -> list[dict]:
        lines = sorted(map(json.loads, out.read_text().splitlines()), key=lambda line: int(line["custom_id"]))
        return [line["response"]["body"] for line in lines]

    def ours(folder: Path) -> list[dict]:
        files = ("--workload", folder / "in.jsonl", "--out", folder / "out.jsonl", "--db", folder / "autotune.db")
        autotune("run", *files, "--vllm", REAL_VLLM, "--", *REAL_COMMAND)
        return read(folder / "out.jsonl")

    def run_batch(folder: Path) -> list[dict]:
        flags = [word for word in REAL_COMMAND[3:] if word not in ("--host", "127.0.0.1")]
        files = ("-i", folder / "in.jsonl", "-o", folder / "out.jsonl")
        command = [REAL_VLLM, "run-batch", *files, "--model", REAL_MODEL, *flags]
        subprocess.run(command, env=os.environ | REAL_ENV, capture_output=True, check=True)
        return read(folder / "out.jsonl")

    def fixed_batches(_: Path) -> list[dict]:
        with serve(REAL_COMMAND) as url, ThreadPoolExecutor(FIXED_BATCH) as pool:
            batches = (bodies[at : at + FIXED_BATCH] for at in range(0, len(bodies), FIXED_BATCH))
            answers = (pool.map(lambda body: harness.fetch(f"{url}/chat/completions", body), each) for each in batches)
            return [json.loads(text) for batch in answers for text in batch]

    sides = {"autotune run": ours, "vllm run-batch": run_batch, f"Batches of {FIXED_BATCH}": fixed_batches}
    seconds, answers = defaultdict(list), defaultdict(list)
    for turn in range(rounds):
        for name in reversed(sides) if turn % 2 else sides:
            with tempfile.TemporaryDirectory() as folder:
                write_rows(Path(folder, "in.jsonl"), calls)
                began, replies = time.monotonic(), sides[name](Path(folder))
            seconds[name].append(time.monotonic() - began)
            answers[name].append([each["choices"][0]["message"]["content"] for each in replies])
            tokens = sum(each["usage"]["completion_tokens"] for each in replies)
            print(f"{name}: {seconds[name][-1]:.0f} s for {tokens:,} tokens", flush=True)
    ratios = {name: fmean(each) / fmean(seconds["autotune run"]) for name, each in seconds.items()}
    for name, ratio in ratios.items():
        same = sum(map(str.__eq__, answers[name][-1], answers["autotune run"][0]))
        print(f"{name}: {ratio:.2f} times autotune's time; {same} of {len(bodies)} answers as in autotune's first run")
    return ratios["vllm run-batch"] > 0.97 and ratios[f"Batches of {FIXED_BATCH}"] > 1


def kills(wanted: int) -> bool:
    """Some rows always fail, so that every resumption rewrites the file."""
    chance, faults, moments, rows = random.Random(0), Counter(), Counter(), 4000
    while moments.total() < wanted:
        with tempfile.TemporaryDirectory() as folder:
            project, kept = harness.Project(folder), dict[str, bytes]()
            project.write_workload({"text": f"Row {at}" * bool(at % 97)} for at in range(rows))
            project.fake(step_s=0.001)
            out = Path(folder, "out.jsonl")
            while True:
                process, is_last = project.start(*job_arguments()), moments.total() >= wanted
                moment = chance.choice(("start-up", "launch", "answers", "answers"))
                launches, lines = len(project.events("launch")), whole_lines(project)
                has_come = {
                    "start-up": lambda: True,
                    "launch": lambda: len(project.events("launch")) > launches,  # noqa: B023
                    "answers": lambda: whole_lines(project) > lines,  # noqa: B023
                }[moment]
                harness.wait_for(lambda: process.poll() is not None or has_come())  # noqa: B023
                time.sleep(chance.uniform(0, 2.5 if moment == "start-up" else 0.4))
                if not is_last and process.poll() is None:
                    process.kill()
                    moments[moment] += 1
                said = process.communicate()
                harness.wait_for(lambda: not project.living_engines())  # noqa: B023
                found = (
                    [(json.loads(line), line) for line in out.read_bytes().split(b"\n")[:-1]] if out.exists() else []
                )
                now = {line["custom_id"]: text for line, text in found if not line["error"]}
                faults["lost or changed"] += sum(now.get(name) != text for name, text in kept.items())
                faults["written twice"] += len(found) - len({line["custom_id"] for line, _ in found})
                done = {f"Row {int(name) - 1}" for name in kept}
                faults["sent again"] += sum(
                    each["body"]["messages"][0]["content"] in done for each in project.events("request")
                )
                Path(folder, "events.jsonl").unlink(missing_ok=True)
                kept = now
                if process.returncode >= 0:
                    faults["unfinished jobs"] += len(found) != rows or "failed." not in said[0]
                    break
    print(f"Kills: {dict(moments)}. Rows {dict(faults)}.")
    return not faults.total()


def memory(rows: int) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        project, out, seen = harness.Project(folder), Path(folder, "out.jsonl"), list[tuple[int, int]]()
        project.write_workload({"text": f"Row {at}"} for at in range(rows))
        project.fake(step_s=0, answer_tokens=[2, 4], events="/dev/null")
        with Path(folder, "log").open("w") as log:
            process = project.start(*job_arguments("--max-concurrency", "64"), stdout=log, stderr=log)
        while process.poll() is None:
            seen.append((out.stat().st_size if out.exists() else 0, psutil.Process(process.pid).memory_info().rss))
            time.sleep(1)
        size, lines = out.stat().st_size, whole_lines(project)
    tenths = [max(rss for written, rss in seen if written <= size * tenth / 10) / MIB for tenth in range(1, 11)]
    print(f"{lines:,} lines, {size / MIB:,.0f} MiB. The most MiB by each tenth: {[round(each) for each in tenths]}")
    return lines == rows and not process.returncode and tenths[-1] < 1.1 * tenths[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = parser.add_subparsers(required=True)
    for part, option, usual in (
        (simulated, "seeds", 10),
        (cpu, "rounds", 2),
        (kills, "kills", 200),
        (memory, "rows", 10**6),
    ):
        own = parts.add_parser(part.__name__)
        own.add_argument(f"--{option}", dest="size", type=positive, default=usual)
        own.set_defaults(part=part)
    arguments = parser.parse_args()
    print(machine())
    return conclude(arguments.part(arguments.size))


if __name__ == "__main__":
    sys.exit(main())
