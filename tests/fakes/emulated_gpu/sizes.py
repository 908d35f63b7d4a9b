"""Prints, as a line of JSON for each model folder, the cache that vLLM itself gives one request of the full context.

python -m emulated_gpu.sizes FOLDER... -- FLAG...
"""

import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import get_kv_cache_quant_algo_string
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor

CACHE_BYTES = 2**36


def size(folder, flags, *, quantized):
    # Each model has a process of its own already, and another import of vLLM would take far longer than the rest.
    registry._run_in_subprocess = lambda inspect: inspect()
    try:
        with tempfile.TemporaryDirectory() as copy:
            own = [
                "--model",
                copy,
                "--skip-tokenizer-init",
                "--enforce-eager",
                f"--kv-cache-memory-bytes={CACHE_BYTES}",
            ]
            own += _copy_config(Path(folder), Path(copy), quantized)
            arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args([*own, *flags])
            config = EngineArgs.from_cli_args(arguments).create_engine_config()
            _pass_checks_for_kernels()
            EngineCore(config, Executor.get_class(config), False)
    except Exception as error:
        return {"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]}
    return {"request": CACHE_BYTES / config.cache_config.kv_cache_max_concurrency}


def _copy_config(source, target, quantized):
    """Without the model's own code, which is not at hand. Returns flags that keep the cache's type."""
    for file in source.glob("*.json"):
        (target / file.name).write_text(json.dumps(_without(json.loads(file.read_text()), "auto_map")))
    if quantized:
        return []
    read = get_config(target, False)
    quantization = ModelArchConfigConvertorBase(read, read.get_text_config()).get_quantization_config()
    kind = get_kv_cache_quant_algo_string(quantization or {})
    (target / "hf_quant_config.json").unlink(missing_ok=True)
    config = json.loads((target / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(_without(config, "quantization_config")))
    return ["--kv-cache-dtype", kind] if kind else []


def _without(config, key):
    return {
        name: _without(each, key) if isinstance(each, dict) else each for name, each in config.items() if name != key
    }


def _pass_checks_for_kernels():
    """None of them will run. These modules accept a device of another kind where they refuse ours."""
    from vllm.model_executor.layers.fused_moe import config
    from vllm.v1.attention.backends.mla.prefill import registry, selector

    config.current_platform = type("Platform", (type(current_platform),), {"is_xpu": lambda _: True})()
    selector._auto_select_mla_prefill_backend = lambda *_: registry.MLAPrefillBackendEnum.CPU.get_class()


def _apart(*arguments, **keywords):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(size, *arguments, **keywords).result()


if __name__ == "__main__":
    split = sys.argv.index("--")
    for folder in sys.argv[1:split]:
        found = _apart(folder, sys.argv[split + 1 :], quantized=True)
        if "error" in found:
            found = _apart(folder, sys.argv[split + 1 :], quantized=False)
        print(json.dumps({"folder": folder} | found), flush=True)
