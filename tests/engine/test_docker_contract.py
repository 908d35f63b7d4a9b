"""What autotune relies on in Docker. The same assertions run on the stand-in and on the real daemon."""

import json
import os
import secrets
import subprocess
from types import SimpleNamespace

import fake_docker
import pytest
from fake_vllm import EXECUTABLE
from harness import is_alive, wait_for

from autotune.engine.container import top_process
from autotune.engine.switch import switched


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.serial)])
def daemon(request, monkeypatch):
    if request.param == "real":
        yield SimpleNamespace(image=request.getfixturevalue("image"))
        return
    with fake_docker.daemon(EXECUTABLE, {}) as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield SimpleNamespace(image="serves")


def client(*words, **keywords):
    return subprocess.run(["docker", *words], capture_output=True, text=True, **keywords)


def shell(daemon, script, *options):
    return ["docker", "run", "--rm", *options, "--entrypoint", "/bin/sh", daemon.image, "-c", script]


def started(argv, name):
    process = subprocess.Popen(argv, stdout=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "up\n"
    return process, wait_for(lambda: top_process("docker", name))


def test_an_image_says_what_it_starts(daemon):
    (image,) = json.loads(client("image", "inspect", daemon.image).stdout)
    assert (image["Id"][:7], image["Config"]["Entrypoint"]) == ("sha256:", ["vllm", "serve"])
    assert client("image", "inspect", f"absent-{secrets.token_hex(4)}").returncode == 1


def test_a_container_has_its_own_status_and_only_the_variables_that_it_is_given(daemon, tmp_path):
    (tmp_path / "file").write_text("mounted")
    options = ("-e", "GIVEN=1", "-e", "PASSED", "-v", f"{tmp_path}:/data", "-e", "FILE=/data/file")
    argv = shell(daemon, 'echo "$GIVEN $PASSED $OTHER $(cat $FILE)"; exit 7', *options)
    done = client(*argv[1:], env=os.environ | {"PASSED": "2", "OTHER": "3"})
    assert (done.returncode, done.stdout) == (7, "1 2  mounted\n")


def test_what_cannot_start_has_the_clients_own_statuses(daemon):
    assert client("run", "--gups", "all", daemon.image).returncode == 125
    assert client("run", "--rm", "--entrypoint", "absent", daemon.image).returncode == 127


def test_a_container_outlives_its_client_until_it_is_killed_by_name(daemon):
    name = f"autotune-test-{secrets.token_hex(4)}"
    process, top = started(shell(daemon, "echo up; sleep 60", "--name", name), name)
    assert client(*shell(daemon, "true", "--name", name)[1:]).returncode == 125
    process.kill()
    process.wait()
    assert client("kill", name).returncode == 0
    wait_for(lambda: not is_alive(top))


def test_with_the_switch_it_ends_with_its_client(daemon, tmp_path):
    name, pipe = f"autotune-test-{secrets.token_hex(4)}", tmp_path / 'a "pipe", oddly named'
    process, top = started(switched(shell(daemon, "echo up; sleep 60", "--name", name), pipe, 2**62), name)
    process.kill()
    process.wait()
    wait_for(lambda: not is_alive(top), 10)


def test_the_switch_passes_on_the_arguments_a_signal_and_the_status(daemon, tmp_path):
    name, script = f"autotune-test-{secrets.token_hex(4)}", 'trap "echo $0; exit 5" TERM; echo up; sleep 60 & wait'
    process, _ = started(
        switched([*shell(daemon, script, "--name", name), "two words"], tmp_path / "pipe", 2**62), name
    )
    process.terminate()
    assert (process.stdout.readline(), process.wait()) == ("two words\n", 5)


def test_a_container_whose_client_is_dead_already_ends_at_once(daemon, tmp_path):
    argv = switched(shell(daemon, "sleep 60"), tmp_path / "pipe", 2**62)
    assert subprocess.run(argv[argv.index("docker") :], timeout=20).returncode == 137
