"""A job carries on when requests or the engine fail."""

import pytest
from fake_vllm import EXECUTABLE
from harness import serving, wait_for
from inprocess import invoke, show
from jobs import assert_each_row_once, job, lines, sent, whole_lines

from autotune.guard.guarded import available_memory
from autotune.units import GIB

URL_JOB = ("run", "--workload", "work.jsonl", "--out", "out.jsonl", "--url")


@pytest.mark.parametrize("fault", [{"kind": "http_error", "status": 503}, {"kind": "drop"}])
def test_a_dropped_request_is_sent_again(project, fault):
    project.fake(faults=[fault | {"text": "Passage 7 ", "once": str(project.folder / "once")}])
    job(project)
    assert_each_row_once(project)
    assert len(project.events("launch")) == 1


@pytest.mark.parametrize("kind", ["crash", "stall"])
@pytest.mark.full
def test_one_loss_of_the_engine_fails_no_row_and_lowers_the_load(project, kind):
    project.fake(step_s=0.01, faults=[{"kind": kind, "after": 30, "once": str(project.folder / "once")}])
    job(project, "--stall-timeout", "2s", "--max-concurrency", 16)
    assert_each_row_once(project)
    second = project.events("launch")[1]["pid"]
    assert max(each["in_flight"] for each in project.events("request") if each["pid"] == second) <= 12
    assert show(project)["verdict"]["keep_baseline"]


def test_a_row_that_kills_the_engine_is_isolated(project):
    project.fake(faults=[{"kind": "crash", "text": "Passage 20 ", "log": "RuntimeError: illegal memory access"}])
    assert "The row at line 21 kills the engine" in job(project, status=1).stderr
    assert_each_row_once(project, failed=[21])
    (error,) = [line["error"] for line in lines(project) if line["error"]]
    assert "illegal memory access" in error["message"]
    launches = len(project.events("launch"))
    assert launches <= 4
    job(project, status=1)
    assert len(project.events("launch")) == launches + 1
    project.fake()
    job(project)
    assert_each_row_once(project)


@pytest.mark.full
def test_an_engine_that_every_row_kills_ends_the_job(project):
    project.fake(faults=[{"kind": "crash"}])
    assert "again and again" in job(project, status=1).stderr
    assert len(project.events("launch")) < 10


def test_an_engine_that_does_not_start_ends_the_job_until_it_does(project):
    project.fake(faults=[{"kind": "exit", "log": "RuntimeError: something odd"}])
    assert "something odd" in job(project, status=1).stderr
    assert len(project.events("launch")) == 2
    project.fake()
    job(project)
    assert_each_row_once(project)


@pytest.mark.serial
def test_after_a_trip_it_goes_on_at_half_the_load(project):
    project.write_workload({"text": f"Row {number}"} for number in range(200))
    project.fake(step_s=0.02, faults=[{"kind": "hog", "in_flight": 16, "bytes": 3 * GIB}])
    floor = available_memory() - 2 * GIB
    job(project, "--memory-floor", floor, "--no-unified-memory", "--max-concurrency", 16)
    assert_each_row_once(project, 200)
    assert [(each["state"], each["load"]) for each in show(project)["trials"]] == [("unsafe", 16), ("complete", 8)]


def test_a_server_that_runs_already(project):
    project.fake(
        faults=[{"kind": "http_error", "status": 400, "text": "Passage 9 ", "log": "Bad key sk-0123456789abc"}]
    )
    project.env["VLLM_API_KEY"] = "sk-0123456789abc"
    with serving(
        f"{EXECUTABLE} serve ./tiny --served-model-name m", project.folder / "log", project.env, project.folder
    ) as url:
        invoke(project, *URL_JOB, url, status=1)
    assert_each_row_once(project, failed=[10])
    assert {body["model"] for body in sent(project)} == {"m"}
    assert len(sent(project)) == 64
    assert "0123456789" not in (project.folder / "out.jsonl").read_text()
    assert "The job ran best with the server" in invoke(project, "show").stdout
    invoke(project, "report")
    for command in ("export", "confirm", "check"):
        assert "whose command autotune does not know" in invoke(project, command, status=2).stderr


@pytest.mark.full
def test_a_server_that_goes_away_ends_the_job_with_no_row_failed(project):
    project.write_workload({"text": f"Row {number}"} for number in range(3000))
    project.fake(step_s=0.01)
    with serving(f"{EXECUTABLE} serve ./tiny", project.folder / "log", project.env, project.folder) as url:
        process = project.start(*URL_JOB, url, "--stall-timeout", "1s", "--max-concurrency", "8")
        wait_for(lambda: whole_lines(project))
    assert "Start the server" in process.communicate()[1]
    assert process.returncode == 1
    assert not [line for line in lines(project) if line["error"]]
