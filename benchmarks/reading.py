"""Time and peak memory of reading and sampling large workloads.

    python benchmarks/reading.py [--rows 1000000] [--kinds plain mooncake]

Each file is read by a fresh process, at a quarter of the rows and at all of them. The exit status is 1
if a process passes 300 MB, or if a row costs over 1.5 times as much in the larger file.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

from autotune.workload import ReadOptions, read_workload

MEMORY_LIMIT_MB = 300
GROWTH_LIMIT = 1.5
FILLER = "The committee met on Tuesday and agreed to put off the vote until the survey was in. " * 12


def passages(rows: int) -> Iterator[str]:
    """Ten questions on each document, the case in which sampling has most to do."""
    rng = random.Random(0)
    for row in range(rows):
        document = row % max(1, rows // 10)
        yield f"Document {document}. {FILLER[: 200 + document * 37 % 800]} Question {rng.getrandbits(32)}?"


def plain(rows: int) -> Iterator[str]:
    return (json.dumps({"text": text}) + "\n" for text in passages(rows))


def sharegpt(rows: int) -> Iterator[str]:
    """One JSON array on one line."""
    for row, text in enumerate(passages(rows)):
        turns = [{"from": "human", "value": text}, {"from": "gpt", "value": FILLER[: 20 + row % 200]}]
        yield ("," if row else "[") + json.dumps({"conversations": turns})
    yield "]"


def mooncake(rows: int) -> Iterator[str]:
    rng = random.Random(0)
    for row in range(rows):
        ids = [0, *range(row // 4 * 32 + 1, row // 4 * 32 + rng.randint(2, 30))]
        lengths = {"input_length": 512 * len(ids), "output_length": rng.randint(1, 800)}
        yield json.dumps({"timestamp": row * 40, **lengths, "hash_ids": ids}) + "\n"


def azure(rows: int) -> Iterator[str]:
    rng = random.Random(0)
    moment = datetime(2024, 5, 1)
    yield "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
    for _ in range(rows):
        moment += timedelta(seconds=rng.expovariate(20))
        yield f"{moment:%Y-%m-%d %H:%M:%S.%f}0,{rng.randint(1, 4000)},{rng.randint(1, 600)}\r\n"


def chats(rows: int) -> Iterator[str]:
    """A recording of chats of four turns, a thousand at a time, which are linked by their prefixes."""
    for row in range(rows):
        chat, turn = row // 4000 * 1000 + row % 1000, row // 1000 % 4
        texts = [f"Chat {chat}, message {i}. {FILLER[:40]}" for i in range(2 * turn + 1)]
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        call = {"recorded_at": 1.7e9 + row / 50, "url": "/v1/chat/completions", "duration_s": 2.5}
        yield json.dumps({**call, "output_tokens": 20 + row % 200, "body": {"messages": messages}}) + "\n"


def ids(rows: int) -> Iterator[str]:
    """Rows of text with a session id, read with --sessions."""
    for row, text in enumerate(passages(rows)):
        yield json.dumps({"text": text, "session_id": f"s{row % max(1, rows // 4)}", "latency_ms": 900}) + "\n"


KINDS: dict[str, Callable[[int], Iterator[str]]] = {
    kind.__name__: kind for kind in (plain, sharegpt, mooncake, azure, chats, ids)
}


def measure(path: Path, kind: str) -> dict[str, float]:
    """CPU seconds, which other work on the machine disturbs less than it does the clock."""
    start = time.process_time()
    workload = read_workload(path, ReadOptions(sessions=True if kind == "ids" else None))
    read = time.process_time()
    workload.prefix_sharing()
    workload.sample(256, seed=0)
    # `ru_maxrss` would include the parent's peak, which a child inherits.
    peak = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]
    return {"read_s": read - start, "sample_s": time.process_time() - read, "peak_mb": int(peak) * 1024 / 1e6}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure, arguments.kinds[0])))
        return 0
    passed = True
    print("kind           rows  file MB  read s  µs a row  sample s  peak MB")
    for kind in arguments.kinds:
        costs = []
        for rows in (arguments.rows // 4, arguments.rows):
            with tempfile.NamedTemporaryFile("w", newline="") as file:
                file.writelines(KINDS[kind](rows))
                file.flush()
                command = [sys.executable, __file__, "--measure", file.name, "--kinds", kind]
                result = json.loads(subprocess.check_output(command))
                costs.append(result["read_s"] / rows * 1e6)
                print(
                    f"{kind:<9}{rows:>10,}{file.tell() / 1e6:>9.0f}{result['read_s']:>8.1f}{costs[-1]:>10.1f}"
                    f"{result['sample_s']:>10.1f}{result['peak_mb']:>9.0f}",
                    flush=True,
                )
            passed &= result["peak_mb"] < MEMORY_LIMIT_MB
        passed &= costs[1] < GROWTH_LIMIT * costs[0]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
