"""Runs `autotune run` on the fake engine, and reads what it wrote."""

import json

from fake_vllm import EXECUTABLE
from inprocess import invoke


def job_arguments(*options, serve=(), workload="work.jsonl"):
    return [
        *("run", "--workload", workload, "--out", "out.jsonl", "--vllm", str(EXECUTABLE), *options),
        *("--", "vllm", "serve", "./tiny", *serve),
    ]


def job(project, *options, status=0, **keywords):
    return invoke(project, *job_arguments(*options, **keywords), status=status)


def lines(project):
    return [json.loads(line) for line in (project.folder / "out.jsonl").read_text("utf-8").splitlines()]


def whole_lines(project):
    path = project.folder / "out.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def sent(project):
    return [event["body"] for event in project.events("request")]


def assert_each_row_once(project, rows=64, failed=()):
    found = lines(project)
    assert sorted(int(line["custom_id"]) for line in found) == list(range(1, rows + 1))
    assert sorted(int(line["custom_id"]) for line in found if line["error"]) == list(failed)
