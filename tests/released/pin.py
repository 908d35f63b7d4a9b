"""Pins a release: runs small studies with it on the fake engine, and keeps what it stored and printed.

    export PYTHONPATH=RELEASE:RELEASE/tests/support:RELEASE/tests/fakes
    python tests/released/pin.py tests/released/format-N /srv/demo

RELEASE is a checkout of the released commit. The last argument is a new folder to work in, whose name gets stored.
"""

import contextlib
import dataclasses
import gzip
import inspect
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

HARDWARE = "a test's machine"
FORMATS = ("shell", "yaml", "json", "compose", "systemd")
TINY_MODEL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 1000}
COMMON = "--workload work.jsonl --requests 8 --output-tokens 12 --memory-floor 1GiB --no-unified-memory"
SERVE = "-- vllm serve ./tiny --max-model-len 2048 --max-num-seqs"
HANG = {"kind": "hang", "when": {"max-num-seqs": 8}}
# Each study's arguments, the fake engine's faults, and the signal that ends it when a launch hangs.
STUDIES = {
    "confirmed": (
        f"{COMMON} --concurrency 2,8 --tune max-num-seqs=4,8,16 --relaunch {SERVE} 1",
        [{"kind": "exit", "log": "torch.OutOfMemoryError: CUDA out of memory.", "when": {"max-num-seqs": 16}}],
        None,
    ),
    "kept": (f"{COMMON} --concurrency 8 --tune max-num-seqs=1 --confirm 2 {SERVE} 8", [], None),
    "unconfirmed": (
        f"{COMMON} --concurrency 2,8 --tune max-num-seqs=2,8 --tune max-num-batched-tokens=4,512 --confirm 0 {SERVE} 1",
        [],
        None,
    ),
    "interrupted": (
        f"{COMMON} --concurrency 8 --tune max-num-seqs=2,8 --confirm 3 --relaunch {SERVE} 1",
        [HANG],
        "INT",
    ),
    "killed": (f"{COMMON} --concurrency 8 --tune max-num-seqs=2,8 --confirm 0 --relaunch {SERVE} 1", [HANG], "KILL"),
    "timed": (
        "--workload recording.jsonl --requests 12 --memory-floor 1GiB --no-unified-memory --speed 1,2 "
        f"--slo e2e.p95<=5s --tune max-num-seqs=8 --confirm 3 {SERVE} 1",
        [],
        None,
    ),
    "lossy": (
        f"{COMMON} --concurrency 8 --allow-lossy --tune kv-cache-dtype=fp8 --tune max-num-seqs=8 --confirm 3 {SERVE} 1",
        [{"kind": "drift", "share": 0.02, "when": {"kv-cache-dtype": "fp8"}}],
        None,
    ),
}
# The release, with a name for the hardware that any machine can have.
LAUNCHER = f"""
from autotune.cli import main
from autotune.guard.machine import Machine
Machine.hardware = {HARDWARE!r}
main()
"""


def surface():
    """The commands with their options, and the public Python names with their arguments and members."""
    import typer.main

    import autotune
    from autotune.cli import app

    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [
            [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
            for each in parameters
        ]

    commands = {
        name: {
            spelling: {"switch": getattr(each, "is_flag", False), "repeats": each.multiple, "required": each.required}
            for each in command.params
            for spelling in (*each.opts, *each.secondary_opts)
        }
        for name, command in typer.main.get_command(app).commands.items()
    }
    names = {}
    for name in autotune.__all__:
        value = getattr(autotune, name)
        if inspect.isfunction(value) or dataclasses.is_dataclass(value) or name == "AutotuneError":
            names[name] = arguments(value)
        else:
            names[name] = []
            public = {key: member for key, member in vars(value).items() if not key.startswith("_")}
            names |= {f"{name}.{key}": arguments(each) if callable(each) else [] for key, each in public.items()}
    return {"commands": commands, "python": names}


def start(*words, **keywords):
    return subprocess.Popen([sys.executable, "-c", LAUNCHER, *words], stdout=subprocess.PIPE, text=True, **keywords)


def printed(*words):
    process = start(*words, stderr=subprocess.DEVNULL)
    text = process.communicate()[0]
    assert process.returncode == 0, (words, text)
    return text.replace(str(Path(sys.executable).parent), "/usr/local/bin")


def configure(faults):
    Path("events.jsonl").write_text("")
    config = {"step_s": 0.01, "faults": faults, "events": str(Path("events.jsonl").resolve())}
    Path("fake.json").write_text(json.dumps(config))


def record():
    from concurrent.futures import ThreadPoolExecutor

    import harness

    def call(number):
        time.sleep(0.06 * number)
        messages = [{"role": "user", "content": f"Question {number} is about {'rivers ' * (1 + number % 5)}"}]
        body = json.dumps({"model": "./tiny", "messages": messages, "max_tokens": 16}).encode()
        request = urllib.request.Request(f"{address}/chat/completions", body, {"Content-Type": "application/json"})
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    configure([])
    with harness.serving("vllm serve ./tiny", "engine.log") as url:
        recorder = start(
            "record", "--upstream", url, "--port", "0", "--out", "recording.jsonl", stderr=subprocess.STDOUT
        )
        addresses = (found for line in recorder.stdout for found in re.findall(r"http://[\d.:]+/v1", line))
        address = next(each for each in addresses if each != url)
        with ThreadPoolExecutor(24) as pool:
            list(pool.map(call, range(24)))
        recorder.send_signal(signal.SIGINT)
        recorder.communicate()


def run(name, arguments, faults, ending):
    configure(faults)
    process = start("study", "--name", name, *arguments.split())
    if ending:
        while '"max-num-seqs": 8,' not in Path("events.jsonl").read_text():
            time.sleep(0.1)
        process.send_signal(signal.Signals[f"SIG{ending}"])
    print(process.communicate()[0])


def main():
    from fake_vllm import EXECUTABLE

    target, folder = Path(sys.argv[1]).resolve(), Path(sys.argv[2])
    (folder / "tiny").mkdir(parents=True)
    os.chdir(folder)
    Path("tiny/config.json").write_text(json.dumps(TINY_MODEL))
    rows = ({"text": f"Passage {n} is about {'rivers and hills ' * (1 + n % 7)}"} for n in range(32))
    Path("work.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("vllm").symlink_to(EXECUTABLE)
    kept = {"PYTHONPATH": os.environ["PYTHONPATH"], "PATH": f"{folder}:{Path(sys.executable).parent}:/usr/bin:/bin"}
    os.environ.clear()
    os.environ.update(kept, HOME=str(folder), LOGNAME="vllm", FAKE_VLLM_CONFIG=str(folder / "fake.json"))

    record()
    outputs = {"inspect": json.loads(printed("inspect", "recording.jsonl", "--json")), "studies": {}}
    for name, (arguments, faults, ending) in STUDIES.items():
        run(name, arguments, faults, ending)
        outputs["studies"][name] = {
            "arguments": arguments,
            "show": json.loads(printed("show", "--json", "--name", name)),
            "csv": printed("report", "--name", name, "--format", "csv", "--out", "-"),
            "exports": {each: printed("export", "--name", name, "--format", each) for each in FORMATS},
        }
    with contextlib.closing(sqlite3.connect("autotune.db")) as connection:
        connection.execute("VACUUM")
    (target / "studies.db.gz").write_bytes(gzip.compress(Path("autotune.db").read_bytes(), mtime=0))
    (target / "printed.json").write_text(json.dumps(outputs, indent=1) + "\n")
    (target / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    for name in ("work.jsonl", "recording.jsonl"):
        shutil.copy(name, target)


if __name__ == "__main__":
    main()
