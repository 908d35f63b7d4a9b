"""Optuna's copy of a study, and the dashboard that shows it."""

import json
import re
import threading
import urllib.error
import urllib.request

import optuna
import optuna_dashboard
import pytest
from browser import browsing
from harness import Project, fetch, wait_for
from report_studies import MARKUP, add_launch, confirm, empty_study, measured, searched_study

from autotune.report.dashboard.mirror import Mirror
from autotune.report.dashboard.server import dashboard_server

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("dashboard"))
    confirm(searched_study(project.folder, slo="e2e.p95<=2s"))
    line = project.start("dashboard", "--port", "0").stdout.readline()
    yield re.search(r"http://\S+", line)[0]
    project.end_what_was_started()


def test_it_serves_names_constraints_notes_and_logs(address):
    study = json.loads(fetch(address.replace("/dashboard/", "/api/")))
    trials = study["trials"]
    assert study["objective_names"] == ["throughput (output tokens/s)", "latency (e2e.p95, s)"]
    assert study["note"]["body"].startswith("## Use --max-num-seqs 16")
    assert [trial["number"] for trial in trials if max(trial["constraints"]) > 0] == [2, 5, 8, 15, 16, 17, 18]
    assert "**Infeasible:** e2e.p95 was 3.41 s" in trials[5]["note"]["body"]
    assert "below the floor" in trials[15]["note"]["body"]
    assert "--max-num-seqs 512" in trials[15]["note"]["body"].partition("```")[2]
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


def test_in_a_browser(address, tmp_path):
    with browsing(tmp_path) as page:
        page.open(address)
        wait_for(lambda: page.count(".js-plotly-plot .point"))
        wait_for(lambda: "throughput (output tokens/s)" in page.text())
        wait_for(lambda: "Infeasible" in page.text())
        page.open(f"{address}/trials?numbers=16")
        wait_for(lambda: "engine-log.txt" in page.text())
        wait_for(lambda: f"failed. =1+1 {MARKUP}" in page.text())
        assert page.evaluate("window.ran") is None
        page.open(f"{address}/note")
        wait_for(lambda: "Confirmed in 4 rounds" in page.text())
        assert page.errors == []


def test_deleting_the_copy_spares_the_study(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 4}, {4: measured(4)})
    server, address = dashboard_server(stored.store, 0)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    body, headers = b'{"remove_associated_artifacts": true}', {"Content-Type": "application/json"}
    with server:
        request = urllib.request.Request(address.replace("/dashboard/", "/api/"), body, headers, method="DELETE")
        try:
            assert DIRECT.open(request).status == 204
        finally:
            server.shutdown()
    assert stored.store.log_path(0).exists()
    Mirror(stored.store).update(stored.store.load())
    assert len(optuna.load_study(study_name="demo", storage=stored.store.database.optuna_storage()).trials) == 1


def test_the_copy_follows_new_trials_and_limits_and_keeps_notes(tmp_path):
    stored = empty_study(tmp_path)
    mirror = Mirror(stored.store)

    def copy():
        mirror.update(stored.study)
        return optuna.load_study(study_name="demo", storage=stored.store.database.optuna_storage())

    assert copy().trials == []
    for seqs in (4, 16):
        add_launch(stored, {"max-num-seqs": seqs}, {16: measured(16, seqs)})
        study = copy()
    assert [trial.params["max-num-seqs"] for trial in study.trials] == [4, 16]
    optuna_dashboard.save_note(study, optuna_dashboard.get_note(study) + "My own remark.")
    stored = stored.limited_to("e2e.p95<=2s")
    study = copy()
    assert [max(trial.system_attrs["constraints"]) > 0 for trial in study.trials] == [True, False]
    assert "Infeasible" in optuna_dashboard.get_note(optuna.Trial(study, study.trials[0]._trial_id))
    assert optuna_dashboard.get_note(study).endswith("My own remark.")
