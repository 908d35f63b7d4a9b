"""Bad input to `autotune study` gets its cause and a remedy, with status 2 and before any launch."""

import json
import shlex

import pytest
from fake_vllm import EXECUTABLE
from harness import ROOT, TINY_MODEL
from inprocess import invoke, packaged_engine, show, study
from models import model_folder


def assert_refused(project, result, *words):
    message, remedy = result.stderr[result.stderr.index("Error: ") :].splitlines()
    assert all(each in f"{message} {remedy}" for each in words), result.stderr
    assert remedy
    assert not project.events("launch")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--workload absent.jsonl", "absent.jsonl"),
        ("--workload tiny", "tiny"),
        ("--vllm ./absent/vllm", "does not exist"),
        ("--model other", "Give one of them"),
        ("--config absent.toml", "No such file"),
        ("--config serve.yaml", "after `--`"),
        ("--db work.jsonl", "not an autotune database"),
        ("--db absent/a.db", "a folder that exists"),
        ("--budget soon", "--budget"),
        ("--stall-timeout 0", "--stall-timeout"),
        ("--memory-floor 8", "8GiB"),
        ("--memory-floor 900TiB", "lower --memory-floor"),
        ("--concurrency 0", "--concurrency"),
        ("--gpus 0,0", "--gpus"),
        ("--slo fast", "fast"),
        ("--goal best", "--goal"),
        ("--template '{absent}'", "absent"),
        ("--tune max-model-len=1024,2048", "never tuned"),
        ("--tune swap-space=1,2", "--kv-offloading-size"),
        ("--tune max-num-sqes=1,2", "Did you mean --max-num-seqs?"),
        ("--tune max-num-seqs=8..2", "not a range"),
    ],
)
def test_a_bad_option(project, options, words):
    assert_refused(project, study(project, *shlex.split(options), status=2), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--swap-space 4", "--kv-offloading-size"),
        ("--max-num-sqes 4", "Did you mean --max-num-seqs?"),
        ("--max-num-seqs 64 --max-num-batched-tokens 32", "below max-num-seqs"),
        ("--config absent.yaml", "absent.yaml"),
    ],
)
def test_a_bad_engine_flag(project, flags, words):
    assert_refused(project, study(project, serve=flags.split(), status=2), words)


def test_a_broken_line_of_the_workload(project):
    lines = (project.folder / "work.jsonl").read_text().splitlines()
    lines[6] = '{"text": "cut off'
    (project.folder / "work.jsonl").write_text("\n".join(lines))
    assert_refused(project, study(project, status=2), "line 7")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "--workload"),
        ("--workload work.jsonl", "--model MODEL"),
        ("--workload work.jsonl -- absent-vllm serve ./tiny", "--vllm"),
        ("--workload work.jsonl --vllm venv --model ./tiny", "--vllm"),
        ("--workload work.jsonl --vllm ./venv --model ./absent", "./absent does not exist"),
    ],
)
def test_something_is_missing(project, arguments, words):
    packaged_engine(project.folder / "venv")
    assert_refused(project, invoke(project, "study", *arguments.split(), status=2), words)


def test_a_model_that_cannot_fit(project):
    model_folder(project.folder / "tiny", TINY_MODEL, 2**50)
    assert_refused(project, study(project, "--unified-memory", status=2), "cannot fit", "smaller")


def test_a_model_that_only_the_engine_misses_ends_the_study_after_one_launch(project):
    project.fake(faults=[{"kind": "exit", "log": "OSError: x is not a local folder and is not a valid model"}])
    result = study(project, "--trials", "5", status=2)
    assert "cannot find the model" in result.stderr
    assert len(project.events("launch")) == 1


def from_file(project, content, status=2):
    (project.folder / "autotune.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return invoke(project, "study", "--workload", "work.jsonl", "--vllm", EXECUTABLE, status=status)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("stall-timeout = 8h", ["line 3"]),
        ("trails = 3", ["line 3", "Did you mean `trials`?"]),
        ("Trails = 3", ["line 3", "Did you mean `trials`?"]),
        pytest.param("slo = " + "[" * 5000, ["too deeply"], id="deep lists"),
        pytest.param("env = " + "{a = " * 5000, ["too deeply"], id="deep tables"),
        pytest.param("[env" + ".a" * 3000 + "]", ["`env`"], id="deep keys"),
        pytest.param("trials = " + "9" * 5000, ["too long"], id="long number"),
        ("trials = 0", ["line 3", "`trials`"]),
        ("trials = true", ["line 3", "`trials`"]),
        ("goal = 'best'", ["line 3", "throughput"]),
        ("max-tokens = 5\nmax_tokens = 9", ["max-tokens"]),
        ("[env]\n'A; touch hit' = 1", ["cannot be a variable"]),
        ("[tune]\nmax-num-seqs = 4.5", ["tune"]),
    ],
)
def test_a_bad_study_file(project, line, words):
    text = f"model = './tiny'\nbudget = '1s'\n{line}\n"
    assert_refused(project, from_file(project, text), *words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_file_from_windows(project, encoding):
    text = 'command = """\nvllm serve ./tiny\n  # 説明\n  --seed 7\n"""\ntrials = 1\nconfirm = 0\noutput-tokens = 2\n'
    from_file(project, (text + "requests = 4\n").replace("\n", "\r\n").encode(encoding), status=0)
    assert project.events("launch")[0]["flags"]["seed"] == 7


def test_a_study_file_finds_the_model_beside_it(project):
    (inner := project.folder / "inner").mkdir()
    (project.folder / "tiny").rename(inner / "tiny")
    (inner / "a.toml").write_text("model = './tiny'\nworkload = '../work.jsonl'\ntrials = 1\nconfirm = 0\n")
    invoke(project, "study", "--config", "inner/a.toml", "--vllm", EXECUTABLE, "--requests", "4", "--max-tokens", "2")
    assert str(inner.resolve() / "tiny") in show(project)["verdict"]["command"]


def test_a_study_runs_in_a_folder_whose_name_is_not_utf8(project):
    odd = project.folder / "caf\udce9"
    odd.mkdir()
    for name in ("tiny", "work.jsonl"):
        (project.folder / name).rename(odd / name)
    project.folder = odd
    study(project)
    assert show(project)["verdict"]


@pytest.mark.parametrize("name", ["dgx-spark-batch", "h100-chat"])
def test_the_example_study_files_run(project, monkeypatch, name):
    # The hub's client reads the variable once, on import, and would stay offline for the tests that follow.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    project.env["HF_HUB_OFFLINE"] = "1"
    options = ["--trials", "1", "--confirm", "0", "--requests", "8", "--memory-floor", "1GiB", "--no-unified-memory"]
    options += ["--config", ROOT / f"studies/{name}.toml", "--vllm", EXECUTABLE]
    invoke(project, "study", *options, status=None)
    assert show(project)["trials"][0]["state"] == "complete"
    assert "Qwen" in json.dumps(project.events("launch")[0]["argv"])
