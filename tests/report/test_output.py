"""Writing a report, and choosing again, when things go wrong."""

import resource

import pytest
from inprocess import invoke
from report_studies import add_launch, empty_study, measured

from autotune.api import Study
from autotune.errors import InputError


@pytest.fixture
def study(tmp_path):
    stored = empty_study(tmp_path)
    add_launch(stored, {"max-num-seqs": 4}, {4: measured(4)})
    return Study(stored.store.load(), stored.store)


def test_a_full_disk_leaves_the_old_report_whole(study, tmp_path):
    path = study.report(tmp_path / "trials.csv")
    old, files, limits = path.read_bytes(), set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write"):
            study.report(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), set(tmp_path.iterdir())) == (old, files)


def test_a_report_goes_through_a_link_and_keeps_the_files_mode(study, tmp_path):
    (path := tmp_path / "private.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    study.report(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o600)
    assert path.read_bytes() == study.to_csv().encode()


@pytest.mark.parametrize("given", [{"slo": 2}, {"slo": [2]}, {"slo": b"e2e"}, {"latency": 95}, {"goal": 1}])
def test_a_choice_of_the_wrong_type_is_bad_input(study, given):
    with pytest.raises(InputError, match=f"--{next(iter(given))}"):
        study.choose(**given)


@pytest.mark.parametrize("name", ["r.PDF", "r.json", "r.xlsx", "r.html.gz"])
def test_an_ending_that_names_another_format_is_refused_with_the_choices(project, study, name):
    stderr = invoke(project, "report", "--out", name, status=2).stderr
    assert ("End its name with .html, .htm, .csv or .md" in stderr, (project.folder / name).exists()) == (True, False)


def test_a_comparison_is_only_a_page(project, study):
    empty_study(project.folder, "other")
    assert "with .html or .htm" in invoke(project, "compare", "demo", "other", "--out", "r.csv", status=2).stderr


def test_a_format_that_is_named_goes_to_any_file_and_a_version_is_no_ending(project, study):
    invoke(project, "report", "--format", "csv", "--out", "r.txt")
    assert (project.folder / "r.txt").read_bytes() == study.to_csv().encode()
    assert study.report(project.folder / "vllm-0.35").read_bytes().startswith(b"<!doctype html>")
