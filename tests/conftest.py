"""Fixtures for the whole suite."""

import os
import shlex
import sys
from pathlib import Path

import containers
import pytest
import servers
from harness import REAL_COMMAND, REAL_ENV, REAL_KEY, ROOT, Project, real_vllm, serving


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        slow = [item for item in items if item.get_closest_marker("full")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keeps the tests out of the user's cache, and the models where they are."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(cache / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        yield


@pytest.fixture
def project(tmp_path):
    """An empty folder with a workload, in which autotune runs against the fake engine."""
    made = Project(tmp_path)
    yield made
    made.end_what_was_started()


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres() as server:
        yield server


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """The base URL of a real vLLM."""
    log = tmp_path_factory.mktemp("real") / "engine.log"
    command = shlex.join([real_vllm(), *REAL_COMMAND[1:]])
    with serving(command, log, env=REAL_ENV) as url:
        yield url


@pytest.fixture(scope="session")
def real_study(tmp_path_factory):
    """The database of a small study on a real vLLM, run from the command line."""
    project = Project(tmp_path_factory.mktemp("real-study"))
    project.env = REAL_ENV
    project.run(
        *("study", "--workload", ROOT / "studies/topics.jsonl", "--template", "Summarise: {text}"),
        *("--vllm", real_vllm(), "--requests", 16, "--max-tokens", 8, "--temperature", 0),
        *("--concurrency", "2,16", "--tune", "max-num-seqs=2", "--confirm", 0),
        *("--", *REAL_COMMAND, "--no-enable-prefix-caching", "--api-key", REAL_KEY),
    )
    return project.folder / "autotune.db"


@pytest.fixture(scope="session")
def _images():
    if reason := containers.why_no_daemon():
        pytest.skip(reason)
    made = containers.Images()
    yield made
    made.remove()


@pytest.fixture
def images(_images):
    """The tests' own, on the machine's Docker daemon."""
    yield _images
    _images.tidy()


@pytest.fixture(scope="session")
def _fake_engines_image(_images):
    return _images.built()


@pytest.fixture
def image(_fake_engines_image, images):
    return _fake_engines_image
