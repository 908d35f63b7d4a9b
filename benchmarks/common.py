"""What the benchmarks share: the real and the fake engine, and `vllm bench serve` as a second opinion."""

import contextlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

sys.path += [str(Path(__file__).resolve().parents[1] / "tests" / name) for name in ("support", "fakes")]
import harness
from fake_vllm import EXECUTABLE as FAKE_VLLM

from autotune.guard.guarded import total_memory
from autotune.units import GIB

Json = dict[str, Any]

ROOT = harness.ROOT
REAL_VLLM = harness.real_vllm()
REAL_MODEL = harness.REAL_MODEL
# Starts with the word `vllm`, as a user writes it after `--`.
REAL_COMMAND = harness.REAL_COMMAND
REAL_ENV = harness.REAL_ENV | {"HF_HUB_DISABLE_TELEMETRY": "1"}
TOPICS = ROOT / "studies/topics.jsonl"


def machine() -> str:
    return (
        f"{os.cpu_count()} cores, {total_memory() / GIB:.1f} GiB, Linux {platform.release()}, "
        f"Python {platform.python_version()}, load average {os.getloadavg()[0]:.1f}"
    )


def conclude(met: bool) -> int:
    print("\nEvery target was met." if met else "\nA target was missed.")
    return 0 if met else 1


def positive(text: str) -> int:
    """An argparse type."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def write_rows(path: Path, rows: Iterable[Json]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@contextlib.contextmanager
def serve(command: Sequence[str], env: Mapping[str, str] = REAL_ENV) -> Iterator[str]:
    """Yields the base URL of the command on a free loopback port. A first word `vllm` means the real engine."""
    argv = [REAL_VLLM if command[0] == "vllm" else command[0], *command[1:]]
    with tempfile.TemporaryDirectory() as folder, harness.serving(shlex.join(argv), Path(folder, "log"), env) as url:
        yield url


def serve_fake(*flags: str, **config: object) -> contextlib.AbstractContextManager[str]:
    """The fake engine, under the real model's name so that `vllm bench serve` finds a tokenizer."""
    return serve([str(FAKE_VLLM), "serve", REAL_MODEL, *flags], {"FAKE_VLLM_CONFIG": json.dumps(config)})


def autotune(*arguments: object, env: Mapping[str, str] = REAL_ENV, show: bool = False) -> str:
    """Runs a command of autotune that must succeed. Returns its output, unless that is shown as it comes."""
    command = [sys.executable, "-m", "autotune", *map(str, arguments)]
    sys.stdout.flush()
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=not show, text=True)
    if done.returncode:
        sys.exit(f"autotune {arguments[0]} exited with {done.returncode}.\n{done.stderr or ''}")
    return done.stdout or ""


def bench_serve(url: str, *options: object, launcher: Sequence[str] = (REAL_VLLM,)) -> Json:
    """The result of `vllm bench serve` on the chat route, with answers of fixed length and no warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [
            *(*launcher, "bench", "serve", "--base-url", url.removesuffix("/v1"), "--model", REAL_MODEL),
            *("--backend", "openai-chat", "--endpoint", "/v1/chat/completions", "--ignore-eos", "--disable-tqdm"),
            *("--num-warmups", "0", "--ready-check-timeout-sec", "0"),
            *("--percentile-metrics", "ttft,tpot,e2el", "--metric-percentiles", "50,95,99"),
            *("--save-result", "--result-filename", str(result), *map(str, options)),
        ]
        env = {**os.environ, **REAL_ENV, "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"vllm bench serve exited with {done.returncode}.\n{done.stderr[-3000:]}")
        figures = json.loads(result.read_text())
    if figures["failed"]:
        sys.exit(f"{figures['failed']} requests of vllm bench serve failed.\n{done.stdout[-3000:]}")
    return figures


def bench_prompts(url: str, prompts: Sequence[str], output_tokens: int, *options: object, **keywords: Any) -> Json:
    """`vllm bench serve` on these user messages in this order, none of them in the server's prefix cache."""
    with tempfile.TemporaryDirectory() as folder:
        rows = write_rows(Path(folder, "prompts.jsonl"), ({"prompt": prompt} for prompt in prompts))
        return bench_serve(
            url,
            *("--dataset-name", "custom", "--dataset-path", rows, "--num-prompts", len(prompts)),
            *("--custom-output-len", output_tokens, "--skip-chat-template", "--disable-shuffle"),
            *("--extra-body", json.dumps({"cache_salt": os.urandom(8).hex()}), *options),
            **keywords,
        )
