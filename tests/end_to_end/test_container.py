"""Studies of a container, through a fake Docker whose containers outlive their client."""

import os
import signal
import subprocess

import fake_docker
import psutil
import pytest
import yaml
from fake_vllm import EXECUTABLE
from harness import serving, wait_for

KEY = "sk-container-0123456789"
STUDY = ("study", "--workload", "work.jsonl", "--requests", 8, "--output-tokens", 6, "--concurrency", 4, "--confirm", 0)


@pytest.fixture
def docker(project):
    with fake_docker.daemon(EXECUTABLE, dict(project.env)) as daemon:
        project.env |= daemon.env | {"XDG_CACHE_HOME": str(project.folder / "cache")}
        yield daemon


def pasted(project, *options, image=("serves",)):
    return (
        "--",
        "docker",
        "run",
        "-v",
        f"{project.folder}/tiny:/model",
        *options,
        *image,
        "/model",
        "--served-model-name=m",
    )


@pytest.mark.parametrize("image", [("serves",), pytest.param(("plain", "vllm", "serve"), marks=pytest.mark.full)])
@pytest.mark.full
def test_a_study_runs_in_containers_and_exports_the_same_form(project, docker, image):
    project.env["VLLM_ON_THE_HOST"] = "1"
    options = ("-dit", "--name", "mine", "-p", "8000:8000", "-e", f"VLLM_API_KEY={KEY}", "-e", f"MINE=a{KEY}")
    done = project.run(*STUDY, "--tune", "max-num-seqs=1,2", *pasted(project, *options, image=image))
    study = project.show()
    assert [trial["mode"] for trial in study["trials"]] == ["launched", "live", "live"]
    assert study["engine_version"] == "0.32.0"
    assert "Cannot read the size" not in done.stderr
    assert not docker.running
    assert len({run.name for run in docker.runs} - {"mine", None}) == len(docker.runs) - 1 == 3
    trial = docker.runs[-1]
    assert [each.split(":")[0] for each in trial.publish] == ["127.0.0.1"]
    assert any(volume.startswith("autotune-cache-") for volume in trial.volume)
    assert "PYTHONPATH=/opt/own:/autotune" in trial.env
    env = project.events("launch")[0]["env"]
    assert (env["VLLM_API_KEY"], env["MINE"], env.get("VLLM_ON_THE_HOST")) == (KEY, f"a{KEY}", None)
    assert KEY not in f"{docker.calls}{done.stdout}{study}"
    assert KEY.encode() not in (project.folder / "autotune.db").read_bytes()

    shell = project.run("export", "--trial", 2).stdout
    assert shell.startswith('VLLM_API_KEY="${VLLM_API_KEY:?}" MINE="${MINE:?}" docker run -v ')
    assert "--name mine -p 8000:8000 -e VLLM_API_KEY" in shell
    assert f" {' '.join(image)} /model " in shell
    assert "autotune" not in shell.replace(str(project.folder), "")
    with serving(shell, project.folder / "log", env=project.env | {"VLLM_API_KEY": KEY, "MINE": KEY}):
        assert list(docker.running) == ["mine"]


@pytest.mark.full
def test_every_export_keeps_the_container(project, docker):
    options = ("--gpus", "device=1", "--ipc=host", "--restart", "always", "--pull", "never", "-d", "-e", "A=$x")
    project.run(*STUDY, "--trials", 1, *pasted(project, *options))
    text = project.run("export", "--format", "compose").stdout
    service = yaml.safe_load(text)["services"]["vllm"]
    assert (service["image"], service["command"][0], service["ipc"]) == ("serves", "/model", "host")
    assert service["environment"]["A"] == "$$x"
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] == ["1"]
    assert "not written here: --pull never" in text
    unit = project.run("export", "--format", "systemd").stdout
    assert "docker run -v" in unit
    assert " -d " not in unit
    assert "After=docker.service" in unit
    assert "--restart" not in unit
    assert "serve.yaml:/serve.yaml:ro serves --config /serve.yaml" in project.run("export", "--format", "yaml").stdout


@pytest.mark.full
def test_flags_are_learnt_once_for_an_image_and_a_new_image_is_a_new_study(project, docker):
    command = (*STUDY, "--trials", 1, *pasted(project))
    assert "no flag --max-nmu-seqs" in project.run(*command, "--max-nmu-seqs", "4", status=2).stderr
    project.run(*command)
    assert len(project.events("help")) == 1
    docker.image_id = "sha256:2"
    assert "the image changed" in project.run(*command).stdout


@pytest.mark.parametrize(
    ("options", "image", "said"),
    [
        ((), "absent", "docker pull absent"),
        ((), "plain", "`vllm serve` after the image"),
        (("--gups", "all"), "serves", "--gups"),
    ],
)
def test_a_container_that_cannot_run_is_bad_input(project, docker, options, image, said):
    assert said in project.run(*STUDY, *pasted(project, *options, image=(image,)), status=2).stderr


@pytest.mark.parametrize(
    "victims", ["autotune", *(pytest.param(killed, marks=pytest.mark.full) for killed in ("the watchdog", "both"))]
)
def test_the_container_ends_whatever_is_killed(project, docker, victims):
    project.fake(step_s=0.02, faults=[{"kind": "stall", "in_flight": 4, "once": str(project.folder / "once")}])
    command = (*STUDY, "--trials", 1, *pasted(project))
    running = project.start(*command)
    wait_for((project.folder / "once").exists)
    (name,), (watchdog,) = docker.running, psutil.Process(running.pid).children()
    if victims == "both":
        running.send_signal(signal.SIGSTOP)
    if victims != "autotune":
        watchdog.kill()
    if victims != "the watchdog":
        running.kill()
    running.communicate()
    if victims == "both":
        wait_for(lambda: not docker.running)
        project.run(*command)
    wait_for(lambda: not docker.running)
    # The switch has ended it by now. The daemon is told as well, perhaps later, for an image that has no shell.
    wait_for(lambda: ["kill", name] in docker.calls)


def test_the_guard_command_ends_its_own_container_and_no_other(project, docker):
    command = ("docker", "run", "--name", "mine", "plain", "sleep", "600")
    theirs = subprocess.Popen(command, env={**os.environ, **project.env})
    wait_for(lambda: docker.running)
    assert "running already" in project.run("guard", "--", *command, status=2).stderr
    assert "foreground" in project.run("guard", "--", "docker", "run", "-d", "plain", "true", status=2).stderr
    guard = project.start("guard", "--", "docker", "run", "plain", "sleep", "600")
    wait_for(lambda: any(name.startswith("autotune-") for name in list(docker.running)))
    guard.kill()
    wait_for(lambda: list(docker.running) == ["mine"])
    theirs.terminate()
    theirs.wait()
