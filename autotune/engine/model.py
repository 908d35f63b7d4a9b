"""The memory that a model takes, from its config and the size of its weights. Never downloads weights."""

import contextlib
import json
import logging
import os
import re
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

from autotune.engine.command import ServeCommand
from autotune.engine.container import seen_from_host
from autotune.errors import InputError

_HUB_TIMEOUT_S = 15
_WIDTHS = {"float32": 4, "float": 4, "float16": 2, "half": 2, "bfloat16": 2}

Config = dict[str, Any]


@dataclass(frozen=True)
class ModelShape:
    """Bytes at the precision that the files have, except where a method takes the command."""

    stored_bytes: int
    stored_width: int
    """Bytes a value; 0 for quantized weights, which `--dtype` leaves alone."""
    kv_values: int
    """Keys and values cached for one token, over the layers that attend to the whole context."""
    state_bytes: int
    """What one sequence holds however long it is: recurrent state and sliding windows."""
    heads: int
    hidden: int
    context: int | None
    experts: int = 1
    hybrid: bool = False
    """Whether some layers keep a recurrent state."""

    def width(self, command: ServeCommand) -> int:
        return _WIDTHS.get(str(command.get("dtype")), 2)

    def weight_bytes(self, command: ServeCommand) -> int:
        return self.stored_bytes * self.width(command) // (self.stored_width or self.width(command))

    def token_bytes(self, command: ServeCommand) -> int:
        kind = str(command.get("kv-cache-dtype"))
        if re.match(r"int4|nvfp4|\w+quant_", kind):
            return self.kv_values // 2
        return self.kv_values * (1 if kind.startswith(("fp8", "int8")) else _WIDTHS.get(kind, self.width(command)))

    def sequence_bytes(self, command: ServeCommand, tokens: int) -> int:
        return tokens * self.token_bytes(command) + self.state_bytes


def shape_from_config(config: Config, stored_bytes: int | None) -> ModelShape | None:
    """None if the config is not that of a transformer that autotune can size."""
    try:
        text = {**config, **(config.get("text_config") or config.get("llm_config") or {})}
        layers, hidden, heads = (int(text[f]) for f in ("num_hidden_layers", "hidden_size", "num_attention_heads"))
        head = int(text.get("head_dim") or hidden // heads)
        layer_values = 2 * int(text.get("num_key_value_heads") or heads) * head
        if text.get("kv_lora_rank"):
            layer_values = int(text["kv_lora_rank"]) + int(text.get("qk_rope_head_dim", 0))
        full, sliding, recurrent = _layer_kinds(text, layers)
        state = recurrent * _recurrent_bytes(text)
        state += sliding * int(text.get("sliding_window") or 0) * layer_values * 2
        width = _WIDTHS.get(str(text.get("dtype") or text.get("torch_dtype")), 2)
        quantized = text.get("quantization_config")
        if stored_bytes is None:
            bits = int(quantized.get("bits", 8)) if quantized else 8 * width
            stored_bytes = _parameters(text, layers, hidden, heads * head, layer_values) * bits // 8
        context = text.get("max_position_embeddings")
        return ModelShape(
            stored_bytes,
            0 if quantized else width,
            full * layer_values,
            state,
            heads,
            hidden,
            context and int(context),
            _experts(text),
            recurrent > 0,
        )
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError):
        return None


def _layer_kinds(text: Config, layers: int) -> tuple[int, int, int]:
    """How many layers attend to everything, to a window, and keep a recurrent state."""
    if kinds := text.get("layer_types") or text.get("layers_block_type"):
        recurrent = sum("linear" in kind or "mamba" in kind for kind in kinds)
        sliding = sum("sliding" in kind for kind in kinds)
        return sum(kind in ("full_attention", "attention") for kind in kinds), sliding, recurrent
    if pattern := text.get("hybrid_override_pattern"):
        return pattern.count("*"), 0, pattern.count("M")
    if text.get("sliding_window") and isinstance(period := text.get("sliding_window_pattern"), int):
        return layers // period, layers - layers // period, 0
    full = layers // int(text.get("full_attention_interval") or text.get("attn_layer_period") or 1)
    return full, 0, layers - full


def _recurrent_bytes(text: Config) -> int:
    """One layer's state, in float32, and its convolution window, in 16 bits."""
    if heads := text.get("linear_num_value_heads"):
        key, value = text["linear_key_head_dim"], text["linear_value_head_dim"]
        channels = 2 * text["linear_num_key_heads"] * key + heads * value
        return int(heads * key * value * 4 + channels * (text.get("linear_conv_kernel_dim", 4) - 1) * 2)
    inner = text.get("mamba_num_heads", 0) * text.get("mamba_head_dim", 0) or 2 * text["hidden_size"]
    return int(inner * (text.get("ssm_state_size") or text.get("mamba_d_state") or 128) * 4 + inner * 6)


def _experts(text: Config) -> int:
    return int(text.get("num_experts") or text.get("num_local_experts") or text.get("n_routed_experts") or 1)


def _parameters(text: Config, layers: int, hidden: int, query: int, key_value: int) -> int:
    """An estimate, for a config that comes without its weights."""
    inner = text.get("moe_intermediate_size") or text.get("intermediate_size") or 4 * hidden
    embeddings = text.get("vocab_size", 0) * hidden * (1 if text.get("tie_word_embeddings") else 2)
    return int(layers * hidden * (2 * query + key_value + 3 * inner * _experts(text)) + embeddings)


def read_model(command: ServeCommand, token: str | None = None) -> ModelShape | None:
    """The model's shape, or None if it cannot be learnt. Raises if the model is surely not there."""
    if not (outside := seen_from_host(command)):
        return None
    command, path = outside, Path(outside.model)
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        _check_folder(path, command)
        return _read_folder(path)
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", command.model):
        if re.match(r"\w+://|[\w.-]+/[\w.-]+:", command.model):  # Object storage, or a GGUF variant.
            return None
        raise InputError(f"The model {command.model} does not exist.", "Check the path of its folder.")
    if "VLLM_USE_MODELSCOPE" in command.env:
        return None
    # The hub's client retries for minutes on a network that drops packets.
    answer: Future[ModelShape | None] = Future()

    def ask() -> None:
        try:
            answer.set_result(_read_hub(command, token))
        except InputError as error:
            answer.set_exception(error)
        except Exception:
            answer.set_result(None)

    Thread(target=ask, daemon=True).start()
    try:
        return answer.result(_HUB_TIMEOUT_S)
    except TimeoutError:
        return None


def _check_folder(folder: Path, command: ServeCommand) -> None:
    if not folder.is_dir() or command.get("hf-config-path") or command.get("config-format"):
        return
    try:
        json.loads((folder / "config.json").read_bytes())
    except FileNotFoundError:
        if not any(folder.glob("params.json")) and not any(folder.glob("*.gguf")):
            raise InputError(
                f"The folder {folder} holds no model: it has no config.json.",
                "Name the folder that has it. In Hugging Face's cache, that is one under `snapshots`.",
            ) from None
    except OSError as error:
        raise InputError(f"Cannot read {folder}/config.json: {error.strerror}.", "Check its permissions.") from None
    except ValueError as error:
        line = f", line {error.lineno}," if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{folder}/config.json{line} is not valid JSON.", "Download the model again.") from None


def _read_folder(folder: Path) -> ModelShape | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return shape_from_config(config, _stored_bytes(folder)) if isinstance(config, dict) else None
    except (OSError, ValueError):
        return None


def _stored_bytes(folder: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads((folder / "model.safetensors.index.json").read_bytes())["metadata"]["total_size"])
    for pattern in ("model*.safetensors", "*.safetensors", "pytorch_model*.bin"):
        if size := sum(file.stat().st_size for file in folder.glob(pattern)):
            return size
    return None


def _read_hub(command: ServeCommand, token: str | None) -> ModelShape | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import (
        EntryNotFoundError,
        GatedRepoError,
        RepositoryNotFoundError,
        RevisionNotFoundError,
    )
    from huggingface_hub.utils.tqdm import disable_progress_bars

    home = command.env.get("HF_HOME")
    cache = command.env.get("HF_HUB_CACHE") or (home and f"{home}/hub")
    cache = next(iter(command.values("download-dir")), cache)
    revision = next(iter(command.values("revision")), None)
    cached = hub.try_to_load_from_cache(command.model, "config.json", cache, revision)
    if isinstance(cached, str):
        return _read_folder(Path(cached).parent)
    if command.env.get("HF_HUB_OFFLINE", "0") != "0":
        return None
    disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    def download(name: str) -> str:
        endpoint = command.plain_env.get("HF_ENDPOINT")
        return hub.hf_hub_download(
            command.model, name, revision=revision, cache_dir=cache, token=token, endpoint=endpoint
        )

    try:
        folder = Path(download("config.json")).parent
    except GatedRepoError:
        raise InputError(
            f"The model {command.model} is gated.", "Accept its terms on Hugging Face, and export HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise InputError(f"The model {command.model} has no revision {revision}.", "Check --revision.") from None
    except RepositoryNotFoundError:
        raise InputError(
            f"The model {command.model} is neither a folder here nor a model on Hugging Face.",
            "Check its spelling. If it is private, export HF_TOKEN.",
        ) from None
    with contextlib.suppress(EntryNotFoundError):
        download("model.safetensors.index.json")
    return _read_folder(folder)
