"""The memory budget, and `autotune doctor`."""

import shlex
from dataclasses import replace

import pytest
from fake_vllm import EXECUTABLE
from inprocess import invoke, study
from models import HYBRID_BYTES, MOE_BYTES, QWEN_HYBRID, QWEN_MOE, model_folder

from autotune.engine.model import shape_from_config
from autotune.engine.parse import parse_command
from autotune.errors import InputError
from autotune.guard.budget import KV_BYTES, SHARE, Accountant
from autotune.guard.gpu import Gpu
from autotune.guard.machine import described_machine
from autotune.tuner.baseline import make_safe
from autotune.units import GIB

HYBRID, MOE = shape_from_config(QWEN_HYBRID, HYBRID_BYTES), shape_from_config(QWEN_MOE, MOE_BYTES)
# The flags of a command that froze a DGX Spark.
INCIDENT = (
    "--served-model-name qwen3.5 --host 0.0.0.0 --port 8000 --gpu-memory-utilization 0.90 "
    "--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0 --max-model-len 32768 --async-scheduling"
)


def serve(flags=""):
    return parse_command(f"vllm serve m --max-model-len 32768 {flags}")[0]


def accountant(name="dgx-spark", shape=HYBRID, **changes):
    machine = replace(described_machine(name), **changes)
    return Accountant(machine, machine.floor(None), shape)


@pytest.mark.parametrize("flags", ["", "--gpu-memory-utilization 0.90", "--kv-cache-memory-bytes 60G"])
def test_an_unsafe_command_becomes_the_nearest_safe_one(flags):
    spark = accountant()
    safe, (change,) = make_safe(serve(flags), spark, None)
    budget = spark.budget(safe)
    assert 0 <= budget.room - budget.need < 1.5 * GIB
    assert safe.changes_from(serve(flags)).keys() == {KV_BYTES if "kv" in flags else SHARE, "MAX_JOBS"}
    assert "unsafe" in change
    assert "109.2 GiB" in change


@pytest.mark.parametrize(("machine", "flags"), [("dgx-spark", "--gpu-memory-utilization 0.7"), ("h100", "")])
def test_a_safe_command_is_left_alone(machine, flags):
    safe, changes = make_safe(serve(flags), accountant(machine), None)
    assert (safe.argv, changes) == (serve(flags).argv, [])


def test_a_gpu_that_is_partly_taken_lowers_the_share():
    busy = accountant("h100", gpus=(Gpu("H100", 80 * GIB, 65 * GIB),))
    assert make_safe(serve(), busy, None)[0].get(SHARE) == 0.8


@pytest.mark.parametrize("machine", ["unified:48GiB", "gpu:24GiB"])
def test_a_model_that_cannot_fit_is_refused_with_the_figures(machine):
    with pytest.raises(InputError, match=r"need 52\.2 GiB"):
        make_safe(serve(), accountant(machine), None)


@pytest.mark.parametrize("flags", ["", "--kv-cache-memory-bytes 2200M"])
def test_a_command_that_no_cap_makes_safe_is_not_called_safe(flags):
    _, (change,) = make_safe(serve(flags), accountant("unified:64GiB"), None)
    assert "no memory cap cures that" in change


@pytest.mark.parametrize(
    ("machine", "shape", "flags", "share"),
    [
        ("h100", HYBRID, "-tp 2", 1 / 2),
        ("h100", HYBRID, "-dp 2", 1),
        ("h100", MOE, "-dp 4 -ep", 1 / 4),
        ("dgx-spark", HYBRID, "-tp 2 --nnodes 2", 1 / 2),
        ("unified:256GiB", HYBRID, "-tp 2", 1),
        ("unified:256GiB", HYBRID, "-dp 2", 2),
    ],
)
def test_weights_count_where_they_are_held(machine, shape, flags, share):
    assert accountant(machine, shape).budget(serve(flags)).weights == pytest.approx(shape.stored_bytes * share)


def test_candidates_that_cannot_fit_are_ruled_out():
    spark, baseline = accountant(), serve("--gpu-memory-utilization 0.8")
    assert spark.why_not(baseline.with_settings({"max-num-seqs": 256}), baseline) is None
    assert "above the floor" in spark.why_not(baseline.with_settings({SHARE: 0.9}), baseline)
    assert "the weights and one request" in spark.why_not(baseline.with_settings({SHARE: 0.3}), baseline)
    assert "above the floor" in spark.why_not(baseline.with_settings({"kv-offloading-size": 30}), baseline)
    assert "offloads" in accountant("h100").why_not(serve("--kv-offloading-size 600"), serve())


def test_a_retreat_halves_the_cache():
    spark, command = accountant(), serve("--gpu-memory-utilization 0.8")
    lower = command.with_settings(spark.retreat(command))
    assert spark.budget(lower).cache == pytest.approx(spark.budget(command).cache / 2, abs=1.3 * GIB)


def test_compiler_jobs_follow_the_free_memory_and_never_exceed_the_users():
    spark = accountant()
    assert [spark.compiler_jobs(serve(f"--{SHARE} {share}")) for share in (0.5, 0.8)] == [6, 1]
    assert spark.compiler_jobs(serve(f"--{SHARE} 0.5").with_env({"MAX_JOBS": "2"})) == 2
    assert spark.compiler_jobs(serve(f"--{SHARE} 0.5").with_env({"MAX_JOBS": "64"})) == 6


def test_where_memory_is_host_ram_every_launch_and_the_export_have_a_cap(project):
    project.fake(version="0.32.0+cpu")
    study(project)
    (launch,) = project.events("launch")
    assert f"--{SHARE}" in launch["argv"]
    exported = invoke(project, "export").stdout
    assert f"--{SHARE} {launch['flags'][SHARE]}" in exported
    assert f"MAX_JOBS={launch['env']['MAX_JOBS']} " in exported


def doctor(project, options, command, status=0):
    return invoke(project, "doctor", "--vllm", EXECUTABLE, *options.split(), "--", *shlex.split(command), status=status)


@pytest.mark.parametrize("model_is_here", [True, False])
def test_doctor_warns_of_the_incident_and_offers_a_command_that_it_then_accepts(project, model_is_here):
    model = project.folder / "Qwen3.5-27B"
    if model_is_here:
        model_folder(model, QWEN_HYBRID, HYBRID_BYTES)
    text = doctor(project, "--machine dgx-spark", f"vllm serve {model} {INCIDENT}").stdout
    assert "Warning: This command is unsafe. It would take 109.5 GiB" in text
    assert ("65,536 bytes a token and 147 MiB a sequence" in text) == model_is_here
    safer = text.split("A safer command:")[1].split("A budget is")[0]
    changes = parse_command(safer)[0].changes_from(parse_command(f"vllm serve m {INCIDENT}")[0])
    assert changes == {SHARE: 0.8, "MAX_JOBS": 1}
    assert "MAX_JOBS=1" in safer
    assert "Nothing is wrong" in doctor(project, "--machine dgx-spark", safer.replace("\\\n", " ")).stdout
    assert not project.events("launch")


def test_doctor_lists_every_dead_flag_and_drops_them(project):
    command = "vllm serve ./tiny --swap-space 4 --scheduler-delay-factor 1 --port 81"
    text = doctor(project, "--machine h100", command, status=2).stdout
    errors, safer = text.split("A safer command:")
    assert errors.count("is dead") == 2
    assert parse_command(safer.split("A budget is")[0])[0].argv[3:] == ["--port", "81"]


def test_doctor_needs_no_engine(project):
    text = invoke(project, "doctor", "--machine", "h100", "--", "absent-vllm", "serve", "./tiny").stdout
    assert "only flags that are known to be dead" in text


def test_doctor_does_not_approve_a_model_that_is_not_here(project):
    text = doctor(project, "", "vllm serve ./absent --kv-cache-memory-bytes 64M").stdout
    assert "Warning: The model ./absent does not exist." in text
    assert "Nothing is wrong" not in text


@pytest.mark.parametrize(
    ("options", "command", "words"),
    [("--machine a100", "vllm serve ./tiny", "dgx-spark"), ("", "", "no command")],
)
def test_doctor_refuses_bad_input(project, options, command, words):
    assert words in doctor(project, options, command, status=2).stderr
