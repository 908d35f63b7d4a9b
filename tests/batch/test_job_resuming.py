"""A job loses no answer and repeats none, however it ends, and mixes in no other job's."""

import json
import resource
import signal
import subprocess

import pytest
from harness import wait_for
from jobs import assert_each_row_once, job, job_arguments, lines, sent, whole_lines

SLOW = {"step_s": 0.01, "answer_tokens": [20, 60]}
ROWS = [{"text": f"Row {number}"} for number in range(300)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_a_signal(project, number):
    project.write_workload(ROWS)
    project.fake(**SLOW)
    process = project.start(*job_arguments("--max-concurrency", "16"))
    wait_for(lambda: whole_lines(project) > 20)
    assert "is writing to out.jsonl" in job(project, "--db", "other.db", status=2).stderr
    process.send_signal(number)
    assert process.wait() == (130 if number == signal.SIGINT else -number)
    wait_for(lambda: not project.living_engines())
    before = lines(project)
    assert len(before) < 300
    (project.folder / "events.jsonl").unlink()
    project.fake()
    job(project)
    assert lines(project)[: len(before)] == before
    assert len(sent(project)) == 300 - len(before)
    assert_each_row_once(project, 300)


@pytest.mark.full
def test_in_the_background(project):
    project.write_workload(ROWS * 10)
    project.fake(**SLOW)
    assert "autotune stop" in project.run(*job_arguments("--detach", "--max-concurrency", "8")).stdout
    try:
        activity = wait_for(lambda: "rows" in (text := project.show()["activity"] or "") and text)
    finally:
        project.run("stop")
    assert " of 3,000 rows" in activity
    assert "to spare" in activity
    assert not project.living_engines()
    assert f"{len(lines(project))} of 3,000 rows succeeded" in project.run("show").stdout
    assert "`autotune run`" in project.show()["ending"]["text"]


@pytest.mark.full
def test_after_a_full_disk(project):
    """A limit on the size of files stands in for it. The store stays below that."""
    project.write_workload(ROWS)
    project.fake(step_s=0, answer_tokens=[1500, 1500], events="/dev/null")

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_500_000, 1_500_000))

    process = project.start(*job_arguments(), preexec_fn=limited, stderr=subprocess.STDOUT)
    said = process.communicate()[0]
    assert (process.returncode, "Cannot write out.jsonl" in said, "Free some space" in said) == (1, True, True), said
    assert 0 < len(lines(project)) < 300
    job(project)
    assert_each_row_once(project, 300)


DAMAGE = {
    "a torn line": lambda text: text[:-40],
    "the very start of a line": lambda text: text + b'{"i',
    "no last line break": lambda text: text[:-1],
    "zeros at the end": lambda text: text[:-300] + bytes(4096),
    "zeros in the middle": lambda text: text[:900] + bytes(1000) + text[1900:],
    "zeros alone": lambda text: bytes(4096),
    "lines that were doubled": lambda text: text * 2,
    "as Windows saves it": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_after_damage(project, damage):
    job(project, "--limit", 10)
    out = project.folder / "out.jsonl"
    out.write_bytes(DAMAGE[damage](out.read_bytes()))
    out.chmod(0o640)
    whole = {line["id"]: line for line in map(_parsed, out.read_bytes().splitlines()) if line}
    job(project, "--limit", 12)
    out.write_text(out.read_text("utf-8-sig").rstrip() + "\n") if damage.endswith("saves it") else None
    assert_each_row_once(project, 12)
    assert [line for line in lines(project) if line["id"] in whole] == list(whole.values())
    assert len(sent(project)) == 10 + 12 - len(whole)
    assert out.stat().st_mode & 0o777 == 0o640


def _parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"options": ("--template", "Say: {text}")}, "has changed"),
        ({"options": ("--system", "Be brief.")}, "has changed"),
        ({"options": ("--max-tokens", "9")}, "has changed"),
        ({"options": ("--extra-body", '{"newest_field": 1}')}, "has changed"),
        ({"rows": [ROWS[1], ROWS[0], *ROWS[2:]]}, "row 1,"),
        ({"rows": ROWS[:2]}, "which the input lacks"),
        ({"serve": ("--quantization", "fp8")}, "another model"),
        ({"weights": b"x" * 100}, "another model"),
        ({"out": b'{"id": "batch_req_1", "custom_id": "1", "response": null, "error": null}\n'}, "left alone"),
        ({"out": b"my notes"}, "left alone"),
        ({"out": b"\0\1binary"}, "left alone"),
    ],
)
def test_what_is_not_this_job_is_refused_and_left_alone(project, change, cause):
    project.write_workload(ROWS)
    job(project, "--limit", 4)
    out = project.folder / "out.jsonl"
    out.write_bytes(before := change.get("out") or out.read_bytes() + b'{"id": "autotune-')
    project.write_workload(change.get("rows", ROWS))
    if "weights" in change:
        (project.folder / "tiny/model.safetensors").write_bytes(change["weights"])
    assert cause in job(project, *change.get("options", ()), serve=change.get("serve", ()), status=2).stderr
    assert out.read_bytes() == before
    assert len(project.events("launch")) == 1
