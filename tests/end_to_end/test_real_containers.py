"""Real containers and real Compose, on the machine's own daemon. Without one, these skip."""

import json
import os
import secrets
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import yaml
from containers import compose_program, docker, relay
from harness import REAL_COMMAND, REAL_ENV, ROOT, free_port, is_alive, real_vllm, wait_for
from jobs import assert_each_row_once

from autotune.engine.endpoint import Endpoint
from autotune.guard.guarded import available_memory
from autotune.units import GIB

pytestmark = pytest.mark.serial
full = pytest.mark.full

KEY = "sk-container-0123456789"
STUDY = ("study", "--workload", "work.jsonl", "--requests", 8, "--output-tokens", 6, "--concurrency", 4, "--confirm", 0)
TUNE = ("--tune", "max-num-seqs=2")
HOG = ("/opt/hog.py", "3072", "--speed=2048", "--hold=20")
COMPOSE = """
services:
  other: {{image: "absent:1", profiles: [never], environment: {{DB_PASSWORD: other-secret-0123456789}}}}
  llm:
    image: {image}
    command: /model --served-model-name m --api-key ${{LLM_KEY}}
    env_file: more.env
    ports: ["127.0.0.1:{port}:8000"]
    volumes: ["./tiny:/model:ro", "./:{folder}", "compiled:/compiled"]
    networks: [back]
    labels: {{team: search}}
    stop_grace_period: 3s
    healthcheck: {{test: [CMD, ls, "${{PROBED}}"], interval: 1s}}
    deploy: {{resources: {{limits: {{memory: 4g}}}}}}
volumes: {{compiled: {{}}}}
networks: {{back: {{}}}}
"""


def run(project, *options, image):
    mounts = ("-v", f"{project.folder}/tiny:/model", "-v", f"{project.folder}:{project.folder}")
    return ("--", "docker", "run", *mounts, "-e", "FAKE_VLLM_CONFIG", *options, image)


def stored_bytes(project):
    return (
        b"".join(path.read_bytes() for path in project.folder.glob("autotune.db*/**/*") if path.is_file())
        + (project.folder / "autotune.db").read_bytes()
    )


def answers(port):
    def ask():
        return Endpoint(f"http://127.0.0.1:{port}/v1", api_key=KEY).fetch("/v1/completions", body)[1]

    body = {"prompt": "Hi", "max_tokens": 2}
    return json.loads(wait_for(ask, 300))["usage"]["completion_tokens"] == 2


def top_of(images):
    (name,) = wait_for(lambda: images.containers(running=True))
    return int(docker("inspect", "--format={{.State.Pid}}", name, check=False) or 0)


def test_a_study_and_its_exports(project, image, images):
    (project.folder / "vars.env").write_text(f"VLLM_API_KEY={KEY}\nVLLM_LOGGING_LEVEL=INFO\n")
    port, name = free_port(), f"autotune-test-{secrets.token_hex(4)}"
    options = ("--env-file", "vars.env", "--ipc=host", "--name", name, "-p", f"127.0.0.1:{port}:8000", "--rm")
    command = (*run(project, *options, image=image), "/model", "--served-model-name=m")
    project.run(*STUDY, *TUNE, *command)
    assert [(each["state"], each["mode"]) for each in project.show()["trials"]] == [
        ("complete", "launched"),
        ("complete", "live"),
    ]
    assert project.events("launch")[0]["env"]["VLLM_API_KEY"] == KEY
    assert KEY.encode() not in stored_bytes(project)
    assert not images.containers()
    env = os.environ | project.env | {"VLLM_API_KEY": KEY}
    with subprocess.Popen(["sh", "-c", project.run("export", "--trial", 1).stdout], env=env):
        try:
            assert answers(port)
        finally:
            docker("kill", name)
    assert project.events("launch")[-1]["flags"]["max-num-seqs"] == 2


@full
@pytest.mark.parametrize("kind", ["the host's network", "not root", "bash -c", "an init"])
def test_other_kinds_of_container(project, image, images, kind):
    project.folder.chmod(0o777)
    (project.folder / "events.jsonl").touch()
    (project.folder / "events.jsonl").chmod(0o666)
    command = {
        "the host's network": lambda: (*run(project, "--network=host", image=image), "/model"),
        "not root": lambda: (*run(project, image=images.derived(image, "USER vllm")), "/model"),
        "bash -c": lambda: (*run(project, "--entrypoint", "bash", image=image), "-c", "A_B=1 exec vllm serve /model"),
        "an init": lambda: (*run(project, "--init", "--read-only", image=image), "/model"),
    }[kind]()
    assert "vLLM 0.32.0 (autotune-test-" in project.run("doctor", *command, status=3).stdout
    project.run(*STUDY, *TUNE, *command)
    assert [each["mode"] for each in project.show()["trials"] if each["state"] == "complete"] == ["launched", "live"]
    launch = project.events("launch")[0]
    assert launch["flags"]["host"] == ("127.0.0.1" if kind == "the host's network" else "0.0.0.0")
    assert launch["env"].get("VLLM_CACHE_ROOT") == ("/var/tmp/vllm" if kind == "not root" else None)
    project.run("check")
    project.run("run", "--workload", "work.jsonl", "--out", "out.jsonl", *command)
    assert_each_row_once(project)
    assert not images.containers()


@pytest.fixture(params=["first", pytest.param("current", marks=full)])
def compose(request, project, image, images):
    if not (program := compose_program(request.param)):
        pytest.skip(f"the machine has no Compose of the {request.param} generation")
    port, name = free_port(), f"autotunetest{secrets.token_hex(4)}"
    (project.folder / "compose.yaml").write_text(COMPOSE.format(image=image, port=port, folder=project.folder))
    (project.folder / ".env").write_text(f"LLM_KEY={KEY}\nPROBED=/model\n")
    (project.folder / "more.env").write_text(f"FAKE_VLLM_CONFIG={project.env['FAKE_VLLM_CONFIG']}\n")
    project.env |= {"COMPOSE_PROJECT_NAME": name}
    yield program, port
    images.tidy()
    docker("volume", "rm", f"{name}_compiled", check=False)
    docker("network", "rm", f"{name}_back", f"{name}_default", check=False)


def test_a_compose_service_and_its_export(project, images, compose):
    program, port = compose
    done = project.run(*STUDY, *TUNE, "--", program, "up", "llm")
    assert [each["state"] for each in project.show()["trials"]] == ["complete"] * 2
    text = project.run("export", "--format", "compose", "--trial", 1).stdout
    for secret in (KEY, "other-secret"):
        assert secret.encode() not in stored_bytes(project) + f"{done.stdout}{done.stderr}{text}".encode()
    assert list(yaml.safe_load(text)["services"]) == ["llm"]
    (project.folder / "tuned.yaml").write_text(text)
    env = os.environ | project.env | {"VLLM_API_KEY": KEY}
    subprocess.run([program, "-f", "tuned.yaml", "up", "-d"], cwd=project.folder, env=env, check=True)
    assert answers(port)
    (found,) = json.loads(docker("inspect", *images.containers()))
    assert (found["Config"]["Labels"]["team"], found["Config"]["Healthcheck"]["Test"]) == (
        "search",
        ["CMD", "ls", "/model"],
    )
    assert found["HostConfig"]["Memory"] == 4 * GIB
    name = project.env["COMPOSE_PROJECT_NAME"]
    assert list(found["NetworkSettings"]["Networks"]) == [f"{name}_back"]
    assert f"{name}_compiled" in [each.get("Name") for each in found["Mounts"]]
    assert project.events("launch")[-1]["flags"]["max-num-seqs"] == 2


@full
def test_doctor_check_and_run_take_a_compose_service(project, images, compose):
    command = ("--", compose[0], "up", "llm")
    assert "4.0 GiB is the container's limit" in project.run("doctor", *command, status=3).stdout
    project.run("run", "--workload", "work.jsonl", "--out", "out.jsonl", *command)
    assert_each_row_once(project)
    project.run(*STUDY, *TUNE, *command)
    project.env["VLLM_API_KEY"] = KEY
    project.run("check")
    assert not images.containers()


@full
def test_the_guard_ends_a_compose_service(project, images, compose):
    program, port = compose
    guard = project.start("guard", "--", program, "up", "llm")
    assert answers(port)
    top = top_of(images)
    guard.kill()
    wait_for(lambda: not is_alive(top), 10)
    assert "foreground" in project.run("guard", "--", program, "up", "-d", status=2).stderr


@pytest.mark.parametrize("through", [pytest.param("its command", marks=full), "a script"])
def test_the_guard_ends_a_hog_though_the_daemon_does_not_answer(project, image, images, through):
    shared = Path("/dev/shm", f"autotune-test-{secrets.token_hex(4)}")
    words = [
        "docker",
        "run",
        "--rm",
        "--ipc=host",
        "--entrypoint=python3",
        image,
        *HOG,
        "--delay=3",
        f"--shared={shared}",
    ]
    with relay() as socket:
        project.env |= socket.env
        command = words if through == "its command" else ["sh", "-c", " ".join(words)]
        guard = project.start("guard", "--memory-floor", available_memory() - GIB, "--", *command)
        try:
            top = wait_for(lambda: _hog_of(images))
            socket.is_open.clear()
            wait_for(shared.exists)
            began = time.monotonic()
            wait_for(lambda: not is_alive(top))
            assert time.monotonic() - began < 10
            socket.is_open.set()
            assert guard.wait() == 3
            assert not shared.exists() or os.geteuid()
        finally:
            images.tidy()
            docker("run", "--rm", "--ipc=host", "--entrypoint=rm", image, "-f", shared)
    assert not images.containers()


def _hog_of(images):
    for name in images.containers(running=True):
        if "hog.py" in docker("inspect", "--format={{.Args}}", name, check=False):
            return int(docker("inspect", "--format={{.State.Pid}}", name))
    return None


@full
def test_a_trial_that_takes_the_hosts_memory_or_its_containers(project, image, images):
    project.fake(faults=[{"kind": "hog", "bytes": 3 * GIB, "seconds": 2, "when": {"max-num-seqs": 2}}])
    for name, floor, limit, reason in (
        ("host", 2, "8g", "under the floor"),
        ("own", 8, "1g", "memory limit of 1.0 GiB"),
    ):
        options = (
            "--name",
            name,
            "--relaunch",
            "--no-unified-memory",
            "--memory-floor",
            available_memory() - floor * GIB,
        )
        project.run(*STUDY, *TUNE, *options, "--no-hints", *run(project, "--memory", limit, image=image), "/model")
        baseline, hog = project.show("--name", name)["trials"]
        assert (baseline["state"], hog["state"]) == ("complete", "unsafe")
        assert reason in hog["reason"]
        assert not images.containers()


@full
def test_the_container_ends_when_autotune_and_its_watchdog_are_killed_at_once(project, image, images):
    project.fake(step_s=0.02, faults=[{"kind": "stall", "in_flight": 4, "once": str(project.folder / "once")}])
    running = project.start(*STUDY, "--trials", 1, *run(project, image=image), "/model")
    wait_for((project.folder / "once").exists)
    (watchdog,) = psutil.Process(running.pid).children()
    running.send_signal(signal.SIGSTOP)
    watchdog.kill()
    running.kill()
    wait_for(lambda: not images.containers(), 10)


@full
@pytest.mark.timeout(900)
def test_autotune_inside_the_container_obeys_its_limit(project, image, images):
    project.fake(faults=[{"kind": "hog", "bytes": 3 * GIB, "seconds": 3, "when": {"max-num-seqs": 2}}])
    options = (
        "--rm",
        "--init",
        "--memory=2g",
        "-v",
        f"{project.folder}:{project.folder}",
        "-w",
        project.folder,
        "-e",
        "FAKE_VLLM_CONFIG",
    )
    words = (*STUDY, *TUNE, "--relaunch", "--no-unified-memory", "--", "vllm", "serve", "./tiny")
    docker("run", *options, "-u", os.getuid(), images.with_autotune(image), *words, env=os.environ | project.env)
    baseline, hog = project.show()["trials"]
    assert (baseline["state"], hog["state"]) == ("complete", "unsafe")
    assert "cgroup's limit of 2.00 GiB" in hog["reason"]


@full
@pytest.mark.real
@pytest.mark.timeout(900)
def test_the_cpu_engine_in_a_container(project, images):
    environment, hub, port = Path(real_vllm()).parents[1], os.environ["HF_HOME"], free_port()
    mounts = ("-v", f"{environment}:{environment}:ro", "-v", f"{hub}:/root/.cache/huggingface")
    variables = (f"--env={name}={value}" for name, value in REAL_ENV.items())
    flags = [word for word in REAL_COMMAND[2:] if word not in ("--host", "127.0.0.1")]
    command = (
        "docker",
        "run",
        "--rm",
        "--ipc=host",
        f"-p=127.0.0.1:{port}:8000",
        *mounts,
        *variables,
        images.built(real_vllm()),
        *flags,
    )
    project.run(*STUDY, *TUNE, "--workload", ROOT / "studies/topics.jsonl", "--", *command)
    assert [(each["state"], each["mode"]) for each in project.show()["trials"]] == [
        ("complete", "launched"),
        ("complete", "live"),
    ]
    (project.folder / "serve.sh").write_text(project.run("export").stdout)
    guard = project.start("guard", "--", "sh", "serve.sh", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    assert answers(port)
    guard.terminate()
    guard.wait()
    assert not images.containers()
