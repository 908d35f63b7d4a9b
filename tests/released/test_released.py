"""What a release stored opens whole, prints what it printed and resumes. What it offered is still offered."""

import contextlib
import csv
import gzip
import io
import json
import multiprocessing
import os
import re
import shutil
import signal
import sqlite3
import sys
from pathlib import Path

import pin
import pytest
import sqlalchemy as sa
from fake_vllm import EXECUTABLE
from inprocess import invoke

import autotune
from autotune.guard.machine import Machine
from autotune.store import database, tables
from autotune.store.format import FORMAT
from autotune.store.location import open_database
from autotune.store.store import Store

RELEASE = Path(__file__).with_name("format-1")
PRINTED = json.loads((RELEASE / "printed.json").read_text())
STUDIES = PRINTED["studies"]


@pytest.fixture
def released(project, monkeypatch):
    """The folder in which the release ran, with its database."""
    for name in ("work.jsonl", "recording.jsonl"):
        shutil.copy(RELEASE / name, project.folder)
    (project.folder / "autotune.db").write_bytes(gzip.decompress((RELEASE / "studies.db.gz").read_bytes()))
    (project.folder / "tiny/config.json").write_text(json.dumps(pin.TINY_MODEL))
    (project.folder / "vllm").symlink_to(EXECUTABLE)
    project.env |= {"PATH": f"{project.folder}:{os.environ['PATH']}", "LOGNAME": "vllm"}
    project.fake(step_s=0.01)
    monkeypatch.setattr(Machine, "hardware", pin.HARDWARE)
    return project


@pytest.fixture(params=["SQLite", "PostgreSQL"])
def db(request, released):
    path = released.folder / "autotune.db"
    return path if request.param == "SQLite" else copied_to_postgres(path, request.getfixturevalue("postgres"))


def copied_to_postgres(path, server):
    """The same rows, in the tables of the release's revision."""
    url = server.new_database()
    source, target = sa.create_engine(f"sqlite:///{path}"), sa.create_engine(url.replace(":", "+psycopg:", 1))
    with source.connect() as old, target.begin() as new:
        database.migrate(new, old.scalar(sa.text("select version_num from autotune_alembic_version")))
        for table in tables.metadata.sorted_tables:
            if sa.inspect(old).has_table(table.name) and (rows := old.execute(table.select()).mappings().all()):
                new.execute(table.insert(), rows)
    source.dispose()
    target.dispose()
    return url


def within(old, new):
    """The part of `new` that `old` has keys for."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(value, new[key]) for key, value in old.items() if key in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return old if isinstance(old, float) and new == pytest.approx(old, rel=1e-9) else new


def without_advice(text):
    """The release had no `autotune confirm` to name."""
    return re.sub(r'To confirm it, run[^"\n]*', "", text)


def assert_prints_the_same(project, name, db):
    def printed(*words):
        text = invoke(project, *words, "--name", name, "--db", db).stdout
        return text.replace(str(Path(sys.executable).parent), "/usr/local/bin").replace(
            str(project.folder), "/srv/demo"
        )

    old, shown = STUDIES[name], json.loads(printed("show", "--json"))
    # The logs lie beside the database, wherever that is.
    for trial, before in zip(shown["trials"], old["show"]["trials"], strict=True):
        trial["log"] = trial["log"] and str(Path(before["log"]).with_name(Path(trial["log"]).name))
    # The release printed its 96% and 99% intervals as 95% ones.
    for verdict in (shown["verdict"], old["show"]["verdict"]):
        verdict["summary"] = verdict["summary"].replace("96% interval", "95% interval")
    for verdict in (shown["verdict"], old["show"]["verdict"]):
        verdict["caveats"] = list(map(without_advice, verdict["caveats"]))
    assert within(old["show"], shown) == old["show"]
    exports = {format: printed("export", "--format", format) for format in pin.FORMATS}
    # The release's unit lacked a PATH.
    exports["systemd"] = re.sub(r"Environment=PATH=.*\n", "", exports["systemd"])
    for format, text in exports.items():
        assert without_advice(text) == without_advice(old["exports"][format])
    rows, old_rows = (
        list(csv.reader(io.StringIO(text))) for text in (autotune.open_study(db, name).to_csv(), old["csv"])
    )
    assert rows == old_rows


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_prints_what_it_did_before_and_after_its_migration(released, db, name):
    assert_prints_the_same(released, name, db)
    store = Store(open_database(db, create=True), name)
    assert store.upgrade() == store.load()
    with store.database.reading() as connection:
        assert connection.scalar(sa.select(tables.studies.c.spec).filter_by(name=name))["format"] == FORMAT
    assert_prints_the_same(released, name, db)


def test_reading_writes_nothing(released):
    before = (released.folder / "autotune.db").read_bytes()
    for command in ("show", "export", "report"):
        invoke(released, command, "--name", "confirmed")
    assert (released.folder / "autotune.db").read_bytes() == before


@pytest.mark.parametrize(
    "name",
    [each if each == "confirmed" else pytest.param(each, marks=pytest.mark.full) for each in STUDIES],
)
def test_a_study_resumes(released, db, name):
    old = STUDIES[name]
    assert "Resuming" in invoke(released, "study", "--name", name, "--db", db, *old["arguments"].split()).stdout
    shown, before = json.loads(invoke(released, "show", "--json", "--name", name, "--db", db).stdout), old["show"]
    kept = [(each["state"], each["settings"], each["load"]) for each in shown["trials"]][: len(before["trials"])]
    assert kept == [(each["state"], each["settings"], each["load"]) for each in before["trials"]]
    if before["verdict"]["confirmed"]:
        assert (shown["verdict"]["trial"], shown["verdict"]["confirmed"]) == (before["verdict"]["trial"], True)
        assert not released.events("launch")
    elif name == "interrupted":
        assert (shown["verdict"]["settings"], shown["verdict"]["confirmed"]) == ({"max-num-seqs": 8}, True)


@pytest.mark.full
def test_its_studies_are_listed_compared_confirmed_and_checked(released, monkeypatch):
    # The release ran on another machine, and the fake engine takes none of the memory that its command asks for.
    monkeypatch.setattr("autotune.tuner.recheck._require_room", lambda intake: None)
    listed = {each["name"]: each["state"] for each in json.loads(invoke(released, "list", "--json").stdout)}
    assert (listed.keys(), listed["confirmed"]) == (STUDIES.keys(), "confirmed")
    assert "Verdict" in invoke(released, "compare", "confirmed", "interrupted").stdout
    assert "Confirmed in" in invoke(released, "confirm", "--name", "confirmed").stdout
    assert not released.events("launch")
    assert "The recommendation stands" in invoke(released, "check", "--name", "confirmed").stdout


def test_a_secret_that_the_release_stored_is_hidden_and_its_study_resumes(released):
    path, secret = released.folder / "autotune.db", '"REDIS_PASS": "SEKRETpass"'
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        for table, column in {"studies": "spec", "launches": "record", "trials": "record", "checks": "record"}.items():
            for old, new in (('"env": {"', f'"env": {{{secret}, "'), ('"env": {}', f'"env": {{{secret}}}')):
                connection.execute(f"update autotune_{table} set {column} = replace({column}, ?, ?)", (old, new))
    exported = invoke(released, "export", "--name", "confirmed").stdout
    assert exported.startswith('REDIS_PASS="${REDIS_PASS:?}" ')
    arguments = STUDIES["confirmed"]["arguments"].replace("-- vllm", "-- REDIS_PASS=SEKRETpass vllm").split()
    assert "Resuming" in invoke(released, "study", "--name", "confirmed", *arguments).stdout
    assert not released.events("launch")
    assert invoke(released, "export", "--name", "confirmed").stdout == exported


def migrate_until(path, statements):
    """Dies at that many statements, as under `kill -9`."""

    @sa.event.listens_for(sa.Engine, "after_cursor_execute")
    def count(*_):
        nonlocal statements
        if (statements := statements - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    Store(open_database(path, create=True), "confirmed").upgrade()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.full)])
def test_a_kill_at_any_statement_of_a_migration_damages_nothing(released, stride):
    path = released.folder / "autotune.db"
    original, expected = path.read_bytes(), Store(open_database(path), "confirmed").load()
    open_database(path, create=True)  # So that each child finds the imports done.
    for statements in range(0, 1000, stride):
        path.write_bytes(original)
        child = multiprocessing.get_context("fork").Process(target=migrate_until, args=(path, statements))
        child.start()
        child.join()
        assert Store(open_database(path), "confirmed").load() == expected
        with contextlib.closing(sqlite3.connect(path)) as connection:
            assert connection.execute("pragma integrity_check").fetchall() == [("ok",)]
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
    assert 30 < statements < 900


def test_a_recording_reads_as_it_did(released):
    found = json.loads(invoke(released, "inspect", "recording.jsonl", "--json").stdout)
    assert within(PRINTED["inspect"], found) == PRINTED["inspect"]


def test_the_commands_options_and_python_names_are_all_there():
    old, new = json.loads((RELEASE / "surface.json").read_text()), pin.surface()
    assert within(old["commands"], new["commands"]) == old["commands"]
    for name, arguments in old["python"].items():
        known = {argument[0] for argument in arguments}
        assert [each for each in new["python"][name] if each[0] in known] == arguments, name
        assert all(
            default and kind == "KEYWORD_ONLY" for each, kind, default in new["python"][name] if each not in known
        )
