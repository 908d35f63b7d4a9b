"""The stored format is explicit, and nothing that does not fit it loads."""

import json
from pathlib import Path

import pytest
from made_up import made_up_study
from simulated.pool import Simulation
from simulated.scenarios import Traffic, with_worth

from autotune import InputError
from autotune.core.spec import Spec
from autotune.store import format
from autotune.store.location import open_database
from autotune.store.store import Store


def test_the_schema_is_the_one_that_is_written_down():
    """If this fails, stored studies may no longer fit: see the top of format.py."""
    assert format.schema() == json.loads(Path(format.__file__).with_name("schema.json").read_text())


def test_a_renamed_field_does_not_load_as_its_default():
    row = format.encode(made_up_study().spec)
    row["objective"]["limits"] = row["objective"].pop("slos")
    with pytest.raises(InputError, match=r"Spec\.objective\.limits"):
        format.decode(Spec, row)


def test_a_newer_format_is_refused():
    with pytest.raises(InputError, match="newer autotune"):
        format.format_of({"format": format.FORMAT + 1})


def test_a_whole_study_comes_back_with_its_decision(tmp_path):
    study = Simulation(with_worth({16: 2}, traffic=Traffic(400, 200, 30, per_second=3), engine={"drops": 0.01})).run(
        loads=(1, 2)
    )
    store = Store(open_database(tmp_path / "a.db", create=True), study.name)
    store.append(
        store.create(study.spec), [study.work, *study.launches, *study.trials, *study.checks, *study.confirmations]
    )
    assert store.load() == study
    assert store.load().confirmations[-1].decision.finding == "gain"
