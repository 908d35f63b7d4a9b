"""Holds autotune's size of one request's cache to vLLM's own, for published configs on the emulated GPU.

    python benchmarks/sizes.py FOLDER [--context 32768]

FOLDER holds files named `MODEL_config.json`. A config that the emulator cannot build as it is gets a second try without
its quantization, whose kernels need a GPU, but with the cache's type kept; autotune is given the published one either
way. Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import common
from emulator import emulated_vllm, environment

from autotune.engine.command import ServeCommand
from autotune.engine.kv_cache import KvCache
from autotune.engine.model import read_model
from autotune.units import GIB

STEP_TOKENS = 8192


def lay_out(configs: Path, folder: Path) -> list[Path]:
    for path in sorted(configs.glob("*_config.json")):
        if not path.name.endswith("_hf_quant_config.json"):
            model = folder / path.name.removesuffix("_config.json")
            model.mkdir(parents=True)
            shutil.copyfile(path, model / "config.json")
            if (quantization := path.with_name(f"{model.name}_hf_quant_config.json")).exists():
                shutil.copyfile(quantization, model / "hf_quant_config.json")
    return sorted(folder.iterdir())


def vllms_sizes(models: list[Path], context: int) -> dict[str, common.Json]:
    python = Path(emulated_vllm()).with_name("python")
    flags = f"--max-model-len {context} --max-num-batched-tokens {STEP_TOKENS} --language-model-only".split()
    env = os.environ | environment(models[0].parents[1], memory_gib=10**5) | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    done = subprocess.run(
        [python, "-m", "emulated_gpu.sizes", *models, "--", *flags], env=env, capture_output=True, text=True, check=True
    )
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"folder"')]
    return {Path(row["folder"]).name: row for row in rows}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--context", type=common.positive, default=32768)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models = lay_out(arguments.folder, Path(folder, "models"))
        shapes = {model.name: read_model(ServeCommand(str(model))) for model in models}
        theirs = vllms_sizes(models, arguments.context)
    errors, silent = [], []
    print("| Model | vLLM, GiB | autotune's error | Remark |\n|---|---|---|---|")
    for name, shape in shapes.items():
        remark = "unreadable" if not shape else f"says that it does not know {shape.unknown}" if shape.unknown else ""
        if "error" in theirs[name]:
            print(f"| {name} | not built | | {remark or theirs[name]['error'][:70]} |")
            continue
        ours = KvCache(shape, ServeCommand(name)).one_request(arguments.context, STEP_TOKENS) if shape else 0
        errors.append(ours / theirs[name]["request"] - 1)
        silent += [name] if abs(errors[-1]) > 0.05 and not remark else []
        print(f"| {name} | {theirs[name]['request'] / GIB:.2f} | {errors[-1]:+.1%} | {remark} |")
    close = sum(abs(error) <= 0.05 for error in errors)
    print(
        f"\nThe emulator built {len(errors)} of {len(shapes)}. Within 5%: {close}. Off without a word: {len(silent)}."
    )
    return common.conclude(close >= 0.95 * len(errors))


if __name__ == "__main__":
    sys.exit(main())
