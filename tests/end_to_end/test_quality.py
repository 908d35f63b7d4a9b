"""The quality gate for flags that change answers."""

import json
import math

import pytest
from harness import REAL_COMMAND, REAL_ENV, ROOT, real_vllm
from inprocess import invoke, show, study

from autotune.replay.answers import Reply, Step
from autotune.replay.drift import compare, worst_drift

LOSSY = ("--allow-lossy", "--tune", "kv-cache-dtype=auto,fp8", "--tune", "max-num-seqs=1,2", "--trials", "9")


def step(**chances):
    return Step(max(chances, key=chances.get), {token: math.log(chance) for token, chance in chances.items()})


def test_answers_are_compared_until_they_part():
    same, theirs, ours = step(a=0.9, b=0.1), step(a=0.6, b=0.4), step(a=0.4, b=0.6)
    drift = compare([(same, theirs, same), (same,)], [(same, ours, step(x=1.0)), (same,)], noise=0.01)
    assert (drift.distance, drift.net, drift.agreement, drift.steps) == pytest.approx((0.05, 0.04, 2 / 3, 3))


def test_a_close_call_that_flips_is_little_drift_and_nonsense_is_much():
    assert compare([(step(a=0.501, b=0.499),)], [(step(a=0.499, b=0.501),)]).distance < 0.01
    assert compare([(step(a=0.9, b=0.05),)], [(step(x=0.001, y=0.001),)]).distance > 0.9


SURE, MOVED, LOST = step(a=0.9, b=0.05), step(a=0.6, b=0.35), step(x=0.1, y=0.1)
SOUND = {
    "beginnings": Reply((SURE,) * 32),
    "long answers": Reply((SURE,) * 192),
    "long prompts": Reply((SURE,) * 32),
    "structured output": Reply((), parses=True),
    "a repeated prefix": Reply((SURE,) * 32),
}


@pytest.mark.parametrize(
    ("part", "damaged"),
    [
        ("long prompts", Reply((MOVED,) * 32)),
        ("a repeated prefix", Reply((LOST,) * 32)),
        ("long answers", Reply((SURE,) * 100 + (MOVED,) * 92)),
        ("long answers", Reply((SURE,) * 40 + (step(b=0.48, a=0.47),) + (LOST,) * 151)),
        ("structured output", Reply((), parses=False)),
    ],
)
def test_damage_to_one_part_is_not_averaged_away(part, damaged):
    drift = worst_drift(list(SOUND), list(SOUND.values()), list((SOUND | {part: damaged}).values()), 0)
    assert (drift.part, drift.net > 0.1) == (part, True)


def test_long_answers_that_part_at_a_close_call_have_not_drifted():
    def replies(close_call):
        return list(
            (SOUND | {"long answers": Reply((SURE,) * 40 + (close_call,) + (step(c=0.8, d=0.1),) * 151)}).values()
        )

    assert worst_drift(list(SOUND), replies(step(a=0.48, b=0.47)), replies(step(b=0.48, a=0.47)), 0).net < 0.01


def test_too_much_drift_is_infeasible_and_not_launched_again(project):
    project.fake(faults=[{"kind": "drift", "share": 0.2, "when": {"kv-cache-dtype": "fp8"}}])
    done = study(project, *LOSSY)
    found = show(project)
    (lossy,) = (trial for trial in found["trials"] if trial["settings"].get("kv-cache-dtype") == "fp8")
    assert (lossy["state"], lossy["feasible"]) == ("complete", False)
    assert lossy["drift"]["net"] == pytest.approx(0.2)
    assert lossy["number"] not in found["front"]
    assert "--kv-cache-dtype fp8 is ruled out: its answers drift 20.0%" in done.stdout
    assert "misses the study's limits" in invoke(project, "export", "--trial", lossy["number"]).stderr
    assert b"river" not in (project.folder / "autotune.db").read_bytes()

    study(project, *LOSSY, "--max-drift", "25%")
    again = [trial for trial in show(project)["trials"] if trial["settings"].get("kv-cache-dtype") == "fp8"]
    assert [trial["feasible"] for trial in again] == [True, True]


@pytest.mark.full
def test_the_verdict_states_the_drift_beyond_the_baselines_own(project):
    noise = {"kind": "drift", "share": 0.04, "in_flight": 2, "when": {"kv-cache-dtype": "auto"}}
    slow = {"kind": "http_error", "in_flight": 8, "when": {"kv-cache-dtype": "auto"}}
    project.fake(step_s=0.01, faults=[noise, slow, {"kind": "drift", "share": 0.1, "when": {"kv-cache-dtype": "fp8"}}])
    done = study(
        project,
        "--allow-lossy",
        "--tune",
        "kv-cache-dtype=fp8",
        "--concurrency",
        "4,32",
        "--requests",
        "64",
        "--trials",
        "4",
    )
    drift = show(project)["verdict"]["drift"]
    assert drift["distance"] > 0.05 > drift["net"] > 0
    assert f"Its answers drift {drift['net']:.1%} from the baseline's, beyond the {drift['noise']:.1%}" in done.stdout
    assert "no test of accuracy" in done.stdout


@pytest.mark.full
def test_an_engine_without_log_probabilities_never_passes(project):
    project.fake(faults=[{"kind": "no_logprobs", "when": {"kv-cache-dtype": "fp8"}}])
    study(project, *LOSSY)
    states = {trial["state"] for trial in show(project)["trials"] if trial["settings"].get("kv-cache-dtype") == "fp8"}
    assert states == {"interrupted", "failed"}
    project.fake(faults=[{"kind": "no_logprobs"}])
    assert "cannot be checked" in study(project, *LOSSY, "--seed", "1", status=2).stderr


@pytest.mark.real
@pytest.mark.full
def test_a_real_engine_passes_a_harmless_change_and_fails_a_damaged_model(project):
    harmless, damaged = {"rms_norm_eps": 1.1e-5}, {"rms_norm_eps": 30.0}
    project.env = REAL_ENV
    project.run(
        *("study", "--workload", ROOT / "studies/topics.jsonl", "--template", "Summarise: {text}"),
        *("--vllm", real_vllm(), "--requests", 2, "--output-tokens", 4, "--concurrency", 2, "--confirm", 0),
        *("--allow-lossy", "--tune", f"hf-overrides={json.dumps(harmless)},{json.dumps(damaged)}", "--", *REAL_COMMAND),
    )
    trials = {trial["settings"].get("hf-overrides"): trial for trial in project.show()["trials"]}
    passed, failed = trials[json.dumps(harmless)], trials[json.dumps(damaged)]
    assert (passed["feasible"], failed["feasible"], failed["state"]) == (True, False, "complete")
    assert passed["drift"]["net"] < 0.01
    assert failed["drift"]["net"] > 0.1
