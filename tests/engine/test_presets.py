"""Which flags the presets offer, and studies that search them or variables."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fake_vllm.flags import build_parser
from inprocess import invoke, show, study
from made_up import SITE, made_up_study

from autotune.engine.command import UNSET
from autotune.engine.flags import parse_help
from autotune.engine.layers import Attention, Recurrent
from autotune.engine.parameters import PRESETS, offered
from autotune.engine.parse import parse_command
from autotune.engine.shape import ModelShape
from autotune.guard.budget import Accountant
from autotune.guard.machine import described_machine
from autotune.study.widening import situation_of
from autotune.units import GIB

FLAGS = parse_help(build_parser([]).format_help())
SHAPE = ModelShape(stored_bytes=16 * GIB, layers=((Attention(8, 256), 36),), heads=32, hidden=4096, context=8192)
HYBRID = replace(SHAPE, layers=((Attention(8, 256), 9), (Recurrent(2**20), 27)))


def offers(flags="", machine="h100", shape=SHAPE, catalogue=FLAGS, **changes):
    spec = made_up_study(baseline=parse_command(f"vllm serve m {flags}")[0], floor=8 * GIB).spec
    site = replace(SITE, flags=catalogue, accountant=Accountant(described_machine(machine), spec.floor, shape))
    workload = SimpleNamespace(prefix_sharing=lambda: 0.4)
    situation = situation_of(spec, site, workload, {"max-num-batched-tokens": (2048, 8192)}, longest_prompt=4000)
    space, left_out = offered(PRESETS, replace(situation, **changes))
    return space | dict(text.split(": ", 1) for text in left_out)


@pytest.mark.parametrize(
    ("name", "situation", "expected"),
    [
        ("gpu-memory-utilization", {"flags": "--gpu-memory-utilization 0.8"}, (0.8, 0.9, 0.96)),
        ("gpu-memory-utilization", {"flags": "--gpu-memory-utilization 0.7", "machine": "spark"}, (0.7, 0.75, 0.8)),
        ("gpu-memory-utilization", {"flags": "--gpu-memory-utilization 0.8", "machine": "spark"}, "guard's budget"),
        ("gpu-memory-utilization", {"kv_pressure": 0.1}, "already holds"),
        ("gpu-memory-utilization", {"flags": "--kv-cache-memory-bytes 1G"}, "overrides"),
        ("long-prefill-token-threshold", {}, (UNSET, 512, 1024, 2048)),
        ("long-prefill-token-threshold", {"shape": HYBRID}, (UNSET, 2048)),
        ("long-prefill-token-threshold", {"longest_prompt": 100}, "no prompt"),
        ("enable-chunked-prefill", {}, (UNSET, False)),
        ("enable-chunked-prefill", {"flags": "--max-model-len 32K"}, "whole context"),
        ("block-size", {"flags": "--block-size 32"}, (32, 64)),
        ("block-size", {"shape": HYBRID}, "hybrid"),
        ("enable-prefix-caching", {}, "share 40%"),
        ("enable-prefix-caching", {"prefix_sharing": 0}, (UNSET, False)),
        ("enable-prefix-caching", {"flags": "--no-enable-prefix-caching"}, (False, True)),
        ("async-scheduling", {}, (UNSET, False)),
        ("async-scheduling", {"on_cpu": True}, "CPU"),
        ("max-cudagraph-capture-size", {}, (UNSET, 512, 1024)),
        ("max-cudagraph-capture-size", {"flags": "--enforce-eager"}, "no CUDA graphs"),
        ("kv-offloading-size", {}, (UNSET, 64)),
        ("kv-offloading-size", {"machine": "spark"}, "host RAM already"),
        ("speculative-config", {"real_text": False}, "real text"),
        ("speculative-config", {"flags": "--async-scheduling"}, "--async-scheduling"),
        ("speculative-config", {"sampling_keys": frozenset({"min_p"})}, "min_p"),
        ("tensor-parallel-size", {}, "one GPU"),
        ("tensor-parallel-size", {"flags": "-tp 4"}, (4, 1, 2)),
        ("tensor-parallel-size", {"flags": "-tp 4", "shape": replace(SHAPE, stored_bytes=100 * GIB)}, (4, 2)),
        ("kv-cache-dtype", {}, "--allow-lossy"),
        ("kv-cache-dtype", {"allow_lossy": True}, (UNSET, "fp8")),
    ],
)
def test_a_flag_is_offered_only_where_it_could_help(name, situation, expected):
    found = offers(**situation)[name]
    assert expected in found if isinstance(expected, str) else found == expected


def test_a_flag_that_the_engine_lacks_is_left_out():
    assert offers(catalogue={})["async-scheduling"] == "this vLLM lacks it"


def test_each_value_that_needs_a_launch_is_tried_alone_first(project):
    presets = ("--preset", "block-size,async", "--preset", "ngram", "--preset", "cuda-graphs")
    done = study(project, *presets, "--tune", "max-num-seqs=2", "--trials", "7")
    assert "speculative-config: it can be judged only on real text" in done.stdout
    seen, news = set(), []
    for trial in show(project)["trials"]:
        news.append(set(trial["settings"].items()) - seen - {("max-num-seqs", 2)})
        seen |= news[-1]
    assert [len(new) for new in news if new] == [1] * 5
    assert any(launch["flags"]["async-scheduling"] is False for launch in project.events("launch"))


@pytest.mark.parametrize("flag", ["-tp", "-dp"])
def test_tensor_and_data_parallelism_divide_a_fixed_count(project, flag):
    options = ("--preset", "parallelism", "--tune", "max-num-seqs=2", "--trials", "9", "--gpus", "0,1,2,3")
    done = study(project, *options, "--no-unified-memory", serve=(flag, "4", "--max-num-seqs", "2"))
    flags = [launch["flags"] for launch in project.events("launch")]
    splits = sorted((each["tensor-parallel-size"], each["data-parallel-size"]) for each in flags)
    assert splits == [(1, 4), (2, 2), (4, 1)]
    assert "for each of 4 GPUs" in done.stdout
    for trial in show(project)["trials"]:
        assert trial["output_tokens_per_s_per_gpu"] == pytest.approx(trial["metrics"]["output_tokens_per_s"] / 4)


def test_variables_are_tuned_and_exported(project):
    project.env["VLLM_KERNEL"] = "old"
    invoke(project, *project.study_arguments("--concurrency", "2", "--tune", "VLLM_KERNEL=old,new one,unset"))
    assert {launch["env"].get("VLLM_KERNEL") for launch in project.events("launch")} == {"old", "new one", None}
    numbers = {trial["settings"]["VLLM_KERNEL"]: trial["number"] for trial in show(project)["trials"]}
    assert "VLLM_KERNEL='new one' " in invoke(project, "export", "--trial", numbers["new one"]).stdout
    exported = json.loads(invoke(project, "export", "--format", "json", "--trial", numbers[UNSET]).stdout)
    assert "VLLM_KERNEL" not in exported["env"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--preset", "ngrams"), "Did you mean ngram?"),
        (("--tune", "CUDA_VISIBLE_DEVICES=0,1"), "never tuned"),
        (("--tune", "HF_TOKEN=a,b"), "secret"),
        (("--tune", "no-such-flag=unset"), "no flag"),
        (("--tune", "kv-cache-dtype=auto,fp8"), "--allow-lossy"),
        (("--tune", "load-format=dummy"), "--allow-lossy"),
        (("--allow-lossy", "--max-drift", "5"), "like 2%"),
    ],
)
def test_a_wrong_search_is_refused_before_any_launch(project, options, said):
    assert said in study(project, *options, status=2).stderr
    assert not project.events("launch")
