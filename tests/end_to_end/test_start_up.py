"""A launch's start-up, on the fake engine."""

import os
import re
import subprocess

import pytest
from harness import ROOT
from inprocess import show, study

from autotune.runner.driver import Driver


@pytest.mark.full
def test_its_phase_is_shown_and_its_limit_can_be_set(project, monkeypatch):
    shown = []
    monkeypatch.setattr(Driver, "doing", lambda _, activity: shown.append(activity))
    project.fake(faults=[{"kind": "hang"}])
    study(project, "--start-timeout", "3s", status=1)
    assert "Launching the baseline: loading weights" in shown
    assert "still loading weights after 3" in show(project)["trials"][-1]["reason"]


def test_a_killed_compiler_halves_their_number(project, monkeypatch):
    monkeypatch.setattr("autotune.guard.budget.Accountant.compiler_jobs", lambda *_: 8)
    project.fake(faults=[{"kind": "exit", "log": "FAILED: [code=137] a.cuda.o", "once": str(project.folder / "once")}])
    study(project, "--trials", "2")
    assert [launch["env"]["MAX_JOBS"] for launch in project.events("launch")] == ["8", "4"]
    assert show(project)["trials"][-1]["state"] == "complete"


def test_what_no_setting_cures_ends_the_study_after_one_launch_and_it_resumes_once_cured(project):
    log = "ptxas fatal   : Value 'sm_121a' is not defined for option 'gpu-name'"
    project.fake(faults=[{"kind": "exit", "log": log}])
    said = " ".join(study(project, "--trials", "9", status=1).stderr.split())
    assert "The CUDA toolchain does not know this GPU" in said
    assert log in (project.folder / re.search(r"log is (\S+)\.", said)[1]).read_text()
    assert len(project.events("launch")) == 1
    project.fake()
    study(project)
    assert [(trial["baseline"], trial["state"]) for trial in show(project)["trials"]] == [(True, "complete")]


@pytest.mark.parametrize(
    ("programs", "status", "words"),
    [
        ({"vllm": "", "nvidia-smi": "GPU 0"}, 0, "vllm\n"),
        ({}, 0, "cpu\n"),
        ({"nvidia-smi": "GPU 0", "docker": "vllm/vllm-openai:v1"}, 0, "--entrypoint vllm vllm/vllm-openai:v1 serve"),
        ({"nvidia-smi": "GPU 0", "docker": "nvcr.io/nvidia/vllm:26.01-py3"}, 0, "26.01-py3 vllm serve"),
        ({"nvidia-smi": "GPU 0", "docker": "postgres:15"}, 2, "docker pull vllm/vllm-openai"),
    ],
)
def test_the_demo_finds_an_engine_or_says_in_one_line_what_to_install(tmp_path, programs, status, words):
    for name, output in ({"nvidia-smi": "", "docker": ""} | programs).items():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {output}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    done = subprocess.run([ROOT / "scripts/demo-engine"], env=env, capture_output=True, text=True)
    said = done.stdout + done.stderr
    assert (done.returncode, words in said, said.count("\n")) == (status, True, 1)
