"""Finding the engine, learning its flags, and refusing what it would."""

import os

import pytest
from fake_vllm import EXECUTABLE
from inprocess import packaged_engine
from models import QWEN_MOE

from autotune.engine.command import ServeCommand
from autotune.engine.flags import parse_help, problems_in
from autotune.engine.installation import (
    carried_variables,
    engine_environment,
    find_executable,
    inspect_installation,
    tool_path,
)
from autotune.engine.parse import parse_command
from autotune.engine.rules import why_invalid
from autotune.engine.shape import shape_from_config
from autotune.engine.spelling import spelt_out
from autotune.errors import InputError

HELP = """\
options:
  --port PORT           Port number. (default: 8000)
  --headless            Run without an API server.
  --api-key API_KEY [API_KEY ...]
                        Keys. They cannot be combined with
                        --only-in-prose, which starts this line.
  --hf-token [HF_TOKEN]
  --dtype {auto,bfloat16,float32}
  --moe-backend {auto,deep_gemm}
  --tool-call-parser {hermes,mistral} or name registered in --tool-parser-plugin
  --enforce-eager, --no-enforce-eager
  --enable-prefix-caching, --disable-prefix-caching
  --disable-custom-all-reduce, --enable-custom-all-reduce
  --tensor-parallel-size, -tp TENSOR_PARALLEL_SIZE
  --max-num-seqs MAX_NUM_SEQS
  --max-model-len MAX_MODEL_LEN
  --gpu-memory-utilization GPU_MEMORY_UTILIZATION
  --limit-mm-per-prompt LIMIT_MM_PER_PROMPT
  --swap-space SWAP_SPACE
"""


def problems(flags, catalogue=HELP):
    command = parse_command(f"vllm serve m {flags}")[0]
    flags = catalogue and parse_help(catalogue)
    return [str(problem) for problem in problems_in(spelt_out(command, flags or ()), flags)]


@pytest.mark.parametrize(
    "flags",
    [
        "--port 8000 --headless --api-key a b --hf-token -tp 2",
        "--no-enforce-eager --no-enable-prefix-caching",
        "--moe-backend DEEP-GEMM",
        "--no-disable-custom-all-reduce",
        "--gpu-mem 0.5 --tool-call-p hermes",
        "--tool-call-parser from_my_plugin",
        "--limit-mm-per-prompt.image 0",
        "--max-model-len 32K --max-model-len auto --max-model-len -1",
    ],
)
def test_flags_that_the_engine_takes_pass(flags):
    assert problems(flags) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--swap-space 4", "--kv-offloading-size"),
        ("--scheduler-delay-factor 0.1", "--prefill-schedule-interval"),
        ("--max-num-partial-prefills 2", "--long-prefill-token-threshold"),
        ("--max_long_partial_prefills=2", "--long-prefill-token-threshold"),
        ("--num-scheduler-steps 8", "--async-scheduling"),
        ("--max-nmu-seqs 8", "Did you mean --max-num-seqs?"),
        ("--limit-mm-per-prompt image=4", "takes JSON"),
        ("--no-disable-prefix-caching", "has no flag"),
        ("--only-in-prose", "has no flag"),
        ("--enforce-eager true", "takes no value"),
        ("--port", "needs a value"),
        ("--port 1 2", "takes one value"),
        ("--port 80a", "65535"),
        ("--limit-mm-per-prompt.image", "takes one value"),
        ("--dtype bf16", "auto, bfloat16, float32"),
        ("--max-num-seqs 0", "whole number"),
        ("--max-model-len 32,768", "number of tokens"),
        ("--gpu-memory-utilization 90", "like 0.8"),
        ("--gpu-memory-utilization 0,9", "like 0.8"),
    ],
)
def test_a_dead_or_misspelt_flag_gets_its_remedy(flags, words):
    (problem,) = problems(flags)
    assert words in problem


def test_without_an_engine_only_known_dead_flags_are_refused():
    (problem,) = problems("--swap-space 4 --something-new 1", None)
    assert "--swap-space" in problem


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-num-seqs 512 --max-num-batched-tokens 256", "below max-num-seqs"),
        ("--max-num-seqs 4 --max-num-active-seqs 8", "above max-num-seqs"),
        ("--no-enable-chunked-prefill --max-num-batched-tokens 8K", "must hold the context (40960)"),
        ("--max-model-len 1K --long-prefill-token-threshold 2048", "above the context"),
        ("-tp 3", "do not divide"),
        ("-tp 2 -dp 2", "needs 4 GPUs"),
        ("-tp 4 --distributed-executor-backend ray", None),
        ("-tp 2 --max-num-seqs 256 --max-num-batched-tokens 256", None),
    ],
)
def test_combinations_that_vllm_refuses(flags, words):
    reason = why_invalid(parse_command(f"vllm serve m {flags}")[0], shape_from_config(QWEN_MOE, None), gpus=2)
    assert words in reason if words else reason is None


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/autotune"


def test_flags_are_learnt_once_and_again_when_the_engine_behind_a_wrapper_changes(project, cache):
    first, second = (
        inspect_installation(ServeCommand("m", env=project.env, executable=str(EXECUTABLE))) for _ in range(2)
    )
    assert first == second
    assert len(project.events("help")) == 1
    project.fake(version="0.40.0", extra_flags=["--brand-new"])
    upgraded = inspect_installation(ServeCommand("m", env=project.env, executable=str(EXECUTABLE)))
    assert (upgraded.version, upgraded.flags.keys() - first.flags.keys()) == ("0.40.0", {"brand-new"})


def test_a_packaged_engine_is_not_started_to_learn_its_version(project, cache):
    packaged_engine(project.folder / "venv", "0.32.0+cpu")
    found = inspect_installation(ServeCommand("m", env=project.env, executable=str(project.folder / "venv")))
    assert (found.version, found.packaged, project.events("version")) == ("0.32.0+cpu", True, [])


def test_a_damaged_or_unwritable_cache_only_costs_time(project, cache, monkeypatch):
    first = inspect_installation(ServeCommand("m", env=project.env, executable=str(EXECUTABLE)))
    (file,) = cache.iterdir()
    file.write_bytes(b"\xff\0")
    assert inspect_installation(ServeCommand("m", env=project.env, executable=str(EXECUTABLE))) == first
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert inspect_installation(ServeCommand("m", env=project.env, executable=str(EXECUTABLE))) == first


@pytest.mark.parametrize(
    ("script", "mode", "words"),
    [
        ("#!/bin/sh\necho 'ImportError: libcudart.so.13'; exit 1\n", 0o755, "ImportError: libcudart.so.13"),
        ("#!/moved/venv/bin/python\n", 0o755, "Cannot run"),
        ("#!/bin/sh\n", 0o644, "not executable"),
    ],
)
def test_a_broken_engine_is_explained_and_not_cached(tmp_path, cache, script, mode, words):
    (tmp_path / "vllm").write_text(script)
    (tmp_path / "vllm").chmod(mode)
    with pytest.raises(InputError, match=words):
        inspect_installation(ServeCommand("m", env={}, executable=str(tmp_path / "vllm")))
    assert not cache.exists()


@pytest.mark.parametrize("name", ["no-such-vllm", "~no-such-user/vllm", "./" + "x" * 300])
def test_a_missing_engine_is_explained(name):
    with pytest.raises(InputError, match="--vllm"):
        find_executable(name)


def test_a_launch_has_only_the_variables_that_the_export_carries(monkeypatch):
    monkeypatch.setattr(os, "environ", {"VLLM_A": "1", "NCCL_B": "", "CUDA_VISIBLE_DEVICES": "", "TERM": "xterm"})
    assert carried_variables() == {"CUDA_VISIBLE_DEVICES": "", "VLLM_A": "1"}
    launched = engine_environment({"VLLM_C": "2"})
    assert [launched.get(name) for name in ("VLLM_A", "VLLM_C", "TERM")] == [None, "2", "xterm"]


def test_an_engine_outside_the_path_gets_its_own_build_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    (tmp_path / "vllm").touch(0o755)
    assert tool_path(str(tmp_path / "vllm")) == {}
    (tmp_path / "ninja").touch(0o755)
    assert tool_path(str(tmp_path / "vllm")) == {"PATH": f"{tmp_path}:/nowhere"}
