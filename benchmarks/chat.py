"""Records a chat on the real engine, finds its capacity, starts the export, and replays the whole recording.

The limits must hold at the stated capacity, and not at a quarter more. The prefix cache's hit rate in a replay must be
within 5 points of the original traffic's, with the text and with lengths only. It takes about 40 minutes on two cores.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common
from common import harness

from autotune.engine.endpoint import Endpoint

SYSTEM = "You are a patient tutor. Answer in one or two short sentences, in plain words, and never use a list."
FOLLOW_UPS = ("Why is that so?", "Give me an example.", "What should I read next?", "Who found that out?")
LIMITS = ("--slo", "ttft.p95<=1s", "--slo", "tpot.p95<=250ms")
TURNS, SESSIONS_A_SECOND = 3, 0.5


@contextlib.contextmanager
def recording(upstream: str, out: Path, *options: str) -> Iterator[str]:
    port = harness.free_port()
    command = ["record", "--upstream", upstream, "--out", str(out), "--port", str(port), *options]
    with subprocess.Popen([sys.executable, "-m", "autotune", *command]) as recorder:
        try:
            harness.wait_for(Endpoint(url := f"http://127.0.0.1:{port}/v1").models)
            yield url
        finally:
            recorder.terminate()


def converse(url: str, number: int, topic: str) -> None:
    """As a chat client does: each answer goes back in the next request."""
    chance, messages = random.Random(number), [{"role": "system", "content": SYSTEM}]
    time.sleep((number + chance.random()) / SESSIONS_A_SECOND)
    for question in (f"Pupil {number} asks about this: {topic[:120]}", *chance.sample(FOLLOW_UPS, TURNS - 1)):
        messages.append({"role": "user", "content": question})
        body = {"model": common.REAL_MODEL, "messages": messages, "max_tokens": chance.randint(12, 32)}
        answer = json.loads(harness.fetch(f"{url}/chat/completions", body | {"temperature": 0.8}))
        messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
        time.sleep(chance.uniform(0.5, 2))


def record(folder: Path, sessions: int) -> float:
    """Returns the traffic's hit rate."""
    topics = [json.loads(line)["text"] for line in common.TOPICS.read_text().splitlines()]
    with (
        common.serve(common.REAL_COMMAND) as url,
        recording(url, folder / "chat.jsonl") as inner,
        recording(inner, folder / "lengths.jsonl", "--lengths-only") as outer,
    ):
        with ThreadPoolExecutor(sessions) as pool:
            list(pool.map(lambda number: converse(outer, number, topics[number % len(topics)]), range(sessions)))
        counters = Endpoint(url).counters()
    return counters.cache_hits / counters.cache_queries


def replay(url: str, workload: Path, speed: float) -> tuple[bool, float]:
    """Whether the limits held, and the hit rate."""
    options = ["--url", url, "--workload", str(workload), "--speed", f"{speed:.3g}", *LIMITS, "--json"]
    done = subprocess.run([sys.executable, "-m", "autotune", "replay", *options], stdout=subprocess.PIPE)
    figures = json.loads(done.stdout)
    limits = ", ".join(f"{each['limit']}: {each['seconds']:.3f} s" for each in figures["limits"])
    hits = figures["engine"]["cache_hit_rate"]
    print(f"{workload.name} at {speed:.3g}x: exit status {done.returncode}; {limits}; {hits:.1%} cached", flush=True)
    return done.returncode == 0, hits


def run(folder: Path, sessions: int) -> bool:
    original, db = record(folder, sessions), folder / "autotune.db"
    print(f"The original traffic: {original:.1%} cached")
    common.autotune(
        *("study", "--workload", folder / "chat.jsonl", "--db", db, "--vllm", common.REAL_VLLM, "--goal", "capacity"),
        *(*LIMITS, "--tune", "max-num-seqs=16", "--target-rate", 50, "--price", 0.1),
        *("--", *common.REAL_COMMAND, "--max-num-seqs", 2),
        show=True,
    )
    capacity = json.loads(common.autotune("show", "--json", "--db", db))["verdict"]["load"]
    with harness.serving(common.autotune("export", "--db", db), folder / "export.log") as url:
        (holds, hits), (holds_more, _) = (replay(url, folder / "chat.jsonl", share * capacity) for share in (1, 1.25))
        _, hits_of_lengths = replay(url, folder / "lengths.jsonl", capacity)
    return holds and not holds_more and max(abs(hits - original), abs(hits_of_lengths - original)) <= 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=common.positive, default=90)
    parser.add_argument("--keep", type=Path, help="An empty folder to leave the recordings and the study in.")
    arguments = parser.parse_args()
    print(common.machine())
    with tempfile.TemporaryDirectory() as folder:
        return common.conclude(run(arguments.keep or Path(folder), arguments.sessions))


if __name__ == "__main__":
    sys.exit(main())
