"""autotune as a package: it starts quickly, and works when installed away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from harness import ROOT

HEAVY = {"aiohttp", "alembic", "numpy", "openai", "optuna", "plotly", "scipy", "sqlalchemy", "torch"}
EVERY_HELP = """
import sys, typer
from autotune.cli import app
for words in [[], *([name] for name in typer.main.get_command(app).commands)]:
    assert app([*words, "--help"], standalone_mode=False) == 0
print(*sys.modules, file=sys.stderr)
"""


def run(*command, **keywords):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **keywords)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_help_imports_nothing_heavy():
    result = run(sys.executable, "-c", EVERY_HELP)
    assert "--workload" in result.stdout
    assert HEAVY.intersection(result.stderr.split()) == set()


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_study_runs_from_an_installed_copy(project, tmp_path_factory, source):
    scratch = tmp_path_factory.mktemp("install")
    copy, venv = scratch / "source", scratch / "venv"
    shutil.copytree(ROOT / "autotune", copy / "autotune", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", scratch, copy)
        (target,) = scratch.glob("*.whl")
    else:
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
        for words in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
            run("git", *words, cwd=copy)
        target = f"git+{copy.as_uri()}"

    # The new environment borrows the locked dependencies, so the test needs no network.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (packages,) = venv.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python = venv / "bin/python"
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(copy)

    here = {"cwd": project.folder, "env": os.environ | project.env}
    found = run(python, "-c", "import autotune; print(autotune.__file__)", **here).stdout
    assert Path(found.strip()).is_relative_to(venv)
    run(venv / "bin/autotune", *project.study_arguments("--trials", "4"), **here)
    shown = json.loads(run(venv / "bin/autotune", "show", "--json", **here).stdout)
    assert {trial["state"] for trial in shown["trials"]} <= {"complete", "stopped", "invalid"}
    assert shown["verdict"]
    assert f"{venv}/bin/autotune guard" in run(venv / "bin/autotune", "export", "--format", "systemd", **here).stdout
