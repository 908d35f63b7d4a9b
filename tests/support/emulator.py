"""vLLM's own wheels on the emulated GPU: their environment, and models for them that have no weights."""

import json
import shutil
import subprocess
from functools import cache
from pathlib import Path

from harness import REAL_MODEL, ROOT
from huggingface_hub import hf_hub_download
from simulated.scenarios import H100

LATEST, OLDER = "0.35", "0.25"
_COSTS = ("step_s", "token_s", "decode_s", "context_s")


@cache
def emulated_vllm(version=LATEST):
    return subprocess.check_output([ROOT / "scripts/setup-emulator", version], text=True).strip()


def environment(folder, engine=H100, **device):
    """For autotune and its launches. A step costs what it does in the scenario's `engine`."""
    ledger = Path(folder, "gpu-ledger")
    ledger.mkdir(exist_ok=True)
    device = {name: getattr(engine, name) for name in _COSTS} | {"ledger": str(ledger.absolute())} | device
    return {
        "EMULATED_GPU": json.dumps(device),
        "PYTHONPATH": str(ROOT / "tests/fakes/emulated_gpu/nvml"),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # Forking saves a second import of vLLM.
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }


def weightless_model(folder, config):
    """The config beside the tokenizer whose words the emulator knows."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(_downloaded(name), folder / name)
    return str(folder)


@cache
def _downloaded(name):
    return hf_hub_download(REAL_MODEL, name)
