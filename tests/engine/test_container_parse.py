"""Pasted `docker run` commands, and what is launched for them."""

import pytest

from autotune.engine.container import as_trial, seen_from_host
from autotune.engine.devices import on_devices, visible_devices
from autotune.engine.parse import parse_command
from autotune.engine.secrets import hide_secrets
from autotune.errors import InputError


def parse(text):
    return parse_command(text)[0]


@pytest.mark.parametrize(
    ("pasted", "written"),
    [
        ("docker run --gpus all -p 8000:8000 --ipc=host img m --max-num-seqs 4", None),
        ("podman run --rm img vllm serve m --max-num-seqs 4", None),
        ("docker run --entrypoint vllm img serve m --max-num-seqs 4", None),
        ("docker run --entrypoint= img vllm serve m --max-num-seqs 4", None),
        ("docker container run img --model m --max-num-seqs 4", "docker run img m --max-num-seqs 4"),
        ("docker run img bash -c 'vllm serve m --max-num-seqs 4'", "docker run img vllm serve m --max-num-seqs 4"),
        (
            "docker run -e N=4 --entrypoint /bin/sh img -c 'A=1 exec vllm serve m --max-num-seqs $N'",
            "docker run --entrypoint vllm -e N=4 -e A=1 img serve m --max-num-seqs 4",
        ),
        ("docker run -itp80:80 img m --max-num-seqs 4", "docker run -i -t -p80:80 img m --max-num-seqs 4"),
        (
            "docker run --entrypoint python3 img -m vllm.entrypoints.openai.api_server --model m --max-num-seqs 4",
            "docker run --entrypoint vllm img serve m --max-num-seqs 4",
        ),
    ],
)
def test_each_way_to_start_vllm_is_read_and_written_back(pasted, written):
    command = parse(pasted)
    assert (command.container.image, command.model, command.get("max-num-seqs")) == ("img", "m", 4)
    assert command.shell() == (written or pasted)
    assert parse(command.shell(wrap=True)).argv == command.argv


@pytest.mark.parametrize(
    ("pasted", "said"),
    [
        ("sudo docker run img m", "docker group"),
        ("docker ps", "docker run"),
        ("docker run --gpus all", "names no image"),
        ("docker run img", "names no model"),
        ("docker run -gpus all img m", "no option -g"),
        ("docker run img bash /start.sh", "through a shell"),
        ("docker run img bash -c 'pip install x && vllm serve m'", "`&&`"),
        ("docker run img bash -c 'vllm serve $HOSTNAME'", "needs the variable HOSTNAME"),
        ("docker run --network container:other img m", "no network of its own"),
        ("docker run --env-file missing.env img m", "missing.env"),
        ("docker run img m --config /etc/serve.yaml", "inside the container"),
    ],
)
def test_what_cannot_be_launched_is_explained(pasted, said):
    with pytest.raises(InputError, match=said):
        parse(pasted)


def test_variables_come_from_every_source_and_secrets_stay_out_of_the_arguments(tmp_path, monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "2")
    (tmp_path / "env").write_text("# keys\r\nVLLM_API_KEY=key-0123456789\r\nA=file\r\n")
    pasted = "HF_TOKEN=token-0123456789 LOST=1 docker run -e HF_TOKEN -e A=1 -e FROM_SHELL -e ABSENT --env-file env"
    command, warnings = parse_command(f"{pasted} --creds me:pass-0123456789 img m", tmp_path)
    command, secrets = hide_secrets(command)
    assert command.plain_env == {"A": "1", "FROM_SHELL": "2"}
    assert command.outer_env == {"VLLM_API_KEY": "${VLLM_API_KEY}", "HF_TOKEN": "${HF_TOKEN}"}
    assert len(secrets) == 3
    assert "0123456789" not in command.shell()
    assert "LOST" in warnings[0]


def test_a_trial_has_our_name_and_is_published_on_loopback_only():
    command = parse("docker run -dit --name mine --restart always -p 8000:8000 -P --ipc host img m --port 5")
    text = as_trial(command, "ours", 5).shell()
    assert text.startswith("docker run --rm --name ours --oom-score-adj 1000 --volume autotune-cache-")
    assert ":/root/.cache --shm-size " in text
    assert text.endswith(" --publish 127.0.0.1:5:5 -e VLLM_NO_USAGE_STATS=1 img m --port 5 --host 0.0.0.0")


def test_on_the_hosts_network_the_engine_itself_binds_to_loopback():
    trial = as_trial(parse("docker run --net=host -v /c:/root/.cache img m --host 127.0.0.1"), "ours", 5)
    assert trial.get("host") == "127.0.0.1"
    assert "--publish" not in trial.argv
    assert "--volume" not in trial.argv


def test_files_are_found_through_the_mounts(tmp_path):
    (tmp_path / "serve.yaml").write_text("max-num-seqs: 7")
    (tmp_path / "hub/models--a--b").mkdir(parents=True)
    mounted = f"docker run -v /other:/data --mount type=bind,src={tmp_path},dst=/data/in img"
    command = parse(f"{mounted} /data/in/model --config /data/in/serve.yaml")
    assert (command.get("max-num-seqs"), seen_from_host(command).model) == (7, f"{tmp_path}/model")
    assert seen_from_host(parse(f"{mounted} /baked/in")) is None
    cached = parse(f"docker run -v {tmp_path}:/hf:ro -e HF_HOME=/hf img a/b")
    assert seen_from_host(cached).env == {"HF_HUB_CACHE": f"{tmp_path}/hub"}


@pytest.mark.parametrize(
    ("options", "visible"),
    [
        ("--gpus all", None),
        ("--gpus 2", "0,1"),
        ("--gpus '\"device=2,3\"'", "2,3"),
        ("--gpus '\"device=2,3\"' -e CUDA_VISIBLE_DEVICES=1", "3"),
        ("--device nvidia.com/gpu=4 --device nvidia.com/gpu=5", "4,5"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=6", "6"),
    ],
)
def test_gpus_are_known_by_the_hosts_numbers(options, visible):
    command = parse(f"docker run {options} img m")
    assert visible_devices(command) == visible
    assert visible_devices(on_devices(command, "7")) == "7"


@pytest.mark.parametrize(
    ("options", "narrowed"),
    [
        ("--gpus device=1", """--gpus '"device=2,3"'"""),
        ("--device nvidia.com/gpu=1", "--device nvidia.com/gpu=2 --device nvidia.com/gpu=3"),
        ("--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=1", "--runtime nvidia -e NVIDIA_VISIBLE_DEVICES=2,3"),
        ("--gpus all", "--gpus all -e CUDA_VISIBLE_DEVICES=2,3 -e CUDA_DEVICE_ORDER=PCI_BUS_ID"),
    ],
)
def test_a_container_that_is_kept_to_some_gpus_is_never_given_all(options, narrowed):
    assert on_devices(parse(f"docker run {options} img m"), "2,3").shell() == f"docker run {narrowed} img m"


def test_chosen_gpus_have_nvmls_numbers_and_no_list_of_rocms_disagrees():
    command = parse("HIP_VISIBLE_DEVICES=1 vllm serve m")
    assert visible_devices(command) == "1"
    assert on_devices(command, "0").env == {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
