"""Optuna's copy of a study, and the dashboard that shows it."""

import json
import re
import threading
import urllib.error
import urllib.request
from dataclasses import replace

import optuna
import optuna_dashboard
import pytest
from browser import browsing
from harness import Project, fetch, wait_for
from made_up import limited
from report_studies import MARKUP, add_launch, confirm, empty_study, measured, searched_study

from autotune.report.dashboard.mirror import Mirror
from autotune.report.dashboard.server import dashboard_server

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
OUTLINES = """Object.fromEntries([...document.querySelectorAll('#graph-pareto-front .point')].map(point => [
    JSON.parse(point.__data__.tx.replaceAll('<br>', '')).number,
    parseFloat(getComputedStyle(point).strokeWidth) > 1 ? getComputedStyle(point).stroke : '']))"""
# The page asks again every ten seconds, which is too long to wait.
HURRY = """for (const name of ['setTimeout', 'setInterval']) {
    const plain = window[name];
    window[name] = (run, ms, ...more) => plain(run, ms == 10000 ? 1000 : ms, ...more) }"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("dashboard"))
    confirm(searched_study(project.folder, slo="e2e.p95<=2s"))
    line = project.start("dashboard", "--port", "0").stdout.readline()
    yield re.search(r"http://\S+", line)[0]
    project.end_what_was_started()


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    with browsing(tmp_path_factory.mktemp("browser")) as page:
        page.call("Page.addScriptToEvaluateOnNewDocument", source=HURRY)
        yield page


@pytest.fixture
def served(tmp_path, page):
    """A small study with its dashboard's address. A later one keeps the database from reusing its id."""
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 2}, {4: measured(4, 2), 16: measured(16, 2)}, baseline=True)
    add_launch(stored, {"max-num-seqs": 4}, {4: measured(4, 4), 16: measured(16, 4)})
    Mirror(stored.store).update(stored.study)
    empty_study(tmp_path, name="later")
    server, address = dashboard_server(stored.store, 0)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield stored, address
        page.evaluate("window.onbeforeunload = null")
        page.open("about:blank")
        server.shutdown()


def attributes(owner):
    return {each["key"]: each["value"] for each in owner["user_attrs"]}


def detail(address):
    return json.loads(fetch(address.replace("/dashboard/", "/api/")))


def copy_of(stored):
    Mirror(stored.store).update(stored.study)
    return optuna.load_study(study_name="demo", storage=stored.store.database.optuna_storage())


def test_it_serves_names_constraints_attributes_and_logs(address):
    study = json.loads(fetch(address.replace("/dashboard/", "/api/")))
    trials = study["trials"]
    assert study["objective_names"] == ["throughput (output tokens/s)", "latency (e2e.p95, s)"]
    assert attributes(study)["verdict"].startswith("Use --max-num-seqs 16")
    assert {each["note"]["body"] for each in (study, *trials)} == {""}
    assert [trial["number"] for trial in trials if max(trial["constraints"]) > 0] == [2, 5, 8, 15, 16, 17, 18]
    assert "e2e.p95 3.41 s (misses e2e.p95 <= 2 s)" in attributes(trials[5])["outcome"]
    assert "below the floor" in attributes(trials[15])["reason"]
    assert "--max-num-seqs 512" in attributes(trials[15])["command"]
    root, _, number = address.partition("/dashboard/studies/")
    log = fetch(f"{root}/artifacts/{number}/{trials[15]['trial_id']}/{trials[15]['artifacts'][0]['artifact_id']}")
    assert log == "The engine's log of launch 5\n"


def test_it_refuses_pages_of_other_sites(address):
    request = urllib.request.Request(address, headers={"Origin": "http://other.invalid"})
    with pytest.raises(urllib.error.HTTPError, match="403"):
        DIRECT.open(request)


@pytest.mark.parametrize("headers", [{"Host": "[bad"}, {"Origin": "http://[::1"}])
def test_a_header_that_is_no_address_is_a_bad_request(address, headers):
    with pytest.raises(urllib.error.HTTPError, match="400"):
        DIRECT.open(urllib.request.Request(address, headers=headers))


def test_in_a_browser(address, page):
    page.open(address)
    wait_for(lambda: page.count(".js-plotly-plot .point"))
    wait_for(lambda: "throughput (output tokens/s)" in page.text())
    wait_for(lambda: "Confirmed in 4 rounds" in page.text())
    page.open(f"{address}/trials?numbers=16")
    wait_for(lambda: "engine-log.txt" in page.text())
    wait_for(lambda: f"failed. =1+1 {MARKUP}" in page.text())
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("window.ran") is None
    assert page.errors == []


def test_the_front_tells_the_verdict_and_feasible_trials_from_infeasible_ones(address, page):
    page.open(address)
    study = detail(address)
    winner = attributes(study)["verdict's trial"]
    wait_for(lambda: f"Green: the verdict, trial {winner}." in page.text())
    outlines = page.evaluate(OUTLINES)
    assert [number for number, colour in outlines.items() if colour == "rgb(0, 158, 115)"] == [winner]
    assert {number for number, colour in outlines.items() if not colour} == {"2", "5", "8"}


@pytest.mark.parametrize("place", ["note", pytest.param("trials?numbers=1", marks=pytest.mark.full)])
def test_a_note_is_saved_while_the_verdict_and_the_limits_move(served, page, place):
    stored, address = served
    page.open(f"{address}/{place}")
    page.click("button:has([data-testid=EditIcon])")
    page.click("textarea:not([aria-hidden])")
    page.type("My own remark.")
    add_launch(stored, {"max-num-seqs": 16}, {16: measured(16)})
    stored.resume_with(objective=limited("ttft.p95<=500ms"))
    copy_of(stored)
    asked = len(page.requests)
    wait_for(lambda: sum("after=" in url for url in page.requests[asked:]) > 1)
    page.click("button", "Save")
    wait_for(lambda: not page.count("textarea") and "My own remark." in page.text())
    assert "Failed" not in page.text()
    study = detail(address)
    assert (study if place == "note" else study["trials"][1])["note"]["body"] == "My own remark."
    assert "--max-num-seqs 16" in attributes(study)["verdict"]


@pytest.mark.full
def test_an_open_tab_its_address_and_uploads_survive_other_limits(served, page, tmp_path):
    stored, address = served
    (tmp_path / "remarks.txt").write_text("Mine")
    page.open(address)
    wait_for(lambda: page.count("input[type=file]") and "Green: the verdict" in page.text())
    page.upload("input[type=file]", tmp_path / "remarks.txt")
    wait_for(lambda: "remarks.txt" in page.text())
    assert all(page.evaluate(OUTLINES).values())
    stored.resume_with(objective=limited("ttft.p95<=2s"))
    copy_of(stored)
    wait_for(lambda: {number for number, colour in page.evaluate(OUTLINES).items() if not colour} == {"1", "3"})
    wait_for(lambda: "remarks.txt" in page.text())
    assert "Best Trial (number=2)" in page.text()
    (upload,) = detail(address)["artifacts"]
    assert fetch(f"{address.replace('dashboard/studies', 'artifacts')}/{upload['artifact_id']}") == "Mine"
    page.click("button[aria-label='delete artifact']")
    page.click("button", "Yes")
    wait_for(lambda: "remarks.txt" not in page.text())


def test_deleting_the_copy_works_and_spares_the_study(served, page):
    stored, address = served
    page.open(address.partition("/studies")[0])
    page.click(".MuiCard-root:has(a[href$='/1']) button[aria-label='delete study']")
    page.click("button", "Yes")
    wait_for(lambda: "Success to delete" in page.text())
    assert [each.study_name for each in stored.store.database.optuna_storage().get_all_studies()] == ["later"]
    assert stored.store.log_path(0).exists()
    assert len(copy_of(stored).trials) == 4


def test_the_copy_follows_new_trials_and_objectives_in_place(tmp_path):
    stored = empty_study(tmp_path, slo="e2e.p95<=2s")
    assert copy_of(stored).trials == []
    for seqs in (4, 16):
        add_launch(stored, {"max-num-seqs": seqs}, {16: measured(16, seqs)})
        before = copy_of(stored).trials
    assert [trial.params["max-num-seqs"] for trial in before] == [4, 16]
    assert [max(trial.constraints.values()) > 0 for trial in before] == [True, False]
    stored.resume_with(objective=limited("tpot.p95<=22ms", latency="ttft.p50"))
    after = copy_of(stored).trials
    assert [max(trial.constraints.values()) > 0 for trial in after] == [False, True]
    assert [trial.user_attrs["feasible"] for trial in after] == [True, False]
    assert [trial.values[1] for trial in after] == [each.result.metrics.ttft.p50 for each in stored.study.trials]
    assert after[0].user_attrs["tpot.p95 (s)"] == stored.study.trials[0].result.metrics.tpot.p95
    for old, new in zip(before, after, strict=True):
        assert (old._trial_id, old.state, old.datetime_complete) == (new._trial_id, new.state, new.datetime_complete)


def test_a_trial_that_falls_behind_has_no_capacity(tmp_path):
    stored, result = empty_study(tmp_path), measured(16)
    stored.resume_with(objective=limited("e2e.p95<=9s", goal="capacity"))
    add_launch(stored, {"max-num-seqs": 16}, {16: replace(result, metrics=replace(result.metrics, kept_up=False))})
    assert copy_of(stored).best_trials == []


def test_the_notes_of_an_earlier_release_lose_its_text_and_keep_the_users(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 4}, {4: measured(4)})
    copy = copy_of(stored)
    copy.set_user_attr("judged by", "e2e.p95")
    line = "\n\n---\n\n*autotune rewrites the text above this line, and keeps what you add below it.*\n"
    owners = {copy: "My own remark.", optuna.Trial(copy, copy.trials[0]._trial_id): ""}
    for owner, own in owners.items():
        optuna_dashboard.save_note(owner, f"TOKEN=SEKRET vllm serve{line}{own}")
    copy_of(stored)
    assert {owner: optuna_dashboard.get_note(owner) for owner in owners} == owners
    assert b"SEKRET" not in stored.store.database.path.read_bytes()


def test_a_tuned_value_that_the_study_no_longer_shows_leaves_the_copy(tmp_path):
    shown, hidden = (empty_study(tmp_path, db=tmp_path / name) for name in ("shown.db", "hidden.db"))
    for stored, value in ((shown, "SEKRET"), (hidden, "${KEY}")):
        stored.append(replace(stored.study.work, space={"KEY": (value,)}))
        add_launch(stored, {"KEY": value}, {4: measured(4)})
    copy_of(shown).set_user_attr("judged by", "e2e.p95")
    assert copy_of(replace(shown, study=hidden.study)).trials[0].params["KEY"] == "${KEY}"
