"""An engine's log, when the engine floods it."""

import os

import pytest

from autotune.engine.logs import read_facts
from autotune.engine.secrets import Scrubber
from autotune.runner import log as logs
from autotune.runner.log import EngineLog, Follower

CAP = 200_000
NOISE = "Some line that comes again and again.\n" * 20_000


@pytest.fixture(autouse=True)
def small_cap(monkeypatch):
    monkeypatch.setattr(logs, "KEPT_BYTES", CAP)


def logged(path, text):
    log = EngineLog(path, Scrubber(["sesame-4f9a1c77"], {}))
    with os.fdopen(log.descriptor, "w") as engine:
        engine.write(text)
    log._thread.join()
    return log


def test_a_flood_keeps_its_start_its_end_and_the_size_of_the_cache(tmp_path):
    log = logged(tmp_path / "log", f"first\n{NOISE}GPU KV cache size: 12,345 tokens\n{NOISE}last\n")
    for text in (log.text(), (tmp_path / "log").read_text()):
        assert (text[:6], text[-5:], read_facts(text).kv_tokens) == ("first\n", "last\n", 12_345)
        assert len(text) < 3 * CAP
    assert "autotune left out" in (tmp_path / "log").read_text()
    assert (log.lines, log.text(log.lines - 1)) == (40_003, "last\n")


def test_a_line_without_end_is_cut_and_leaves_no_half_of_a_secret(tmp_path):
    text = logged(tmp_path / "log", "x" + "sesame-4f9a1c77" * 100_000 + "\nlast\n").text()
    assert text.replace("*", "") == "x [autotune cut this line.]\nlast\n"


def test_a_follower_starts_again_when_the_log_is_cut(tmp_path):
    follower = Follower(path := tmp_path / "log")
    assert follower.read() == (b"", False)
    logged(path, "old\n")
    assert follower.read() == (b"old\n", True)
    with path.open("a") as file:
        file.write("more\n")
    assert follower.read() == (b"more\n", False)
    logged(path, NOISE)
    assert follower.read() == (path.read_bytes(), True)
    follower.close()
