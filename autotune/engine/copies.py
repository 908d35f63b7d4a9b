"""Asks the Hub for quantized copies of a model. They are only suggested: their uploaders declare the relation."""

import contextlib
import os
import re
from threading import Thread

from autotune.engine.command import ServeCommand
from autotune.engine.shape import ModelShape

_TIMEOUT_S, _ASKED, _SHOWN = 4, 50, 5
_NOT_FOR_VLLM = re.compile(r"gguf|mlx|exl[23]|onnx|openvino", re.IGNORECASE)


def suggest_copies(command: ServeCommand, shape: ModelShape | None, token: str | None) -> str | None:
    """A sentence, or None if the Hub knows none or cannot be asked."""
    is_named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", command.model) and not os.path.exists(command.model)  # noqa: PTH110
    offline = command.env.get("HF_HUB_OFFLINE", "0") != "0" or "VLLM_USE_MODELSCOPE" in command.env
    if not is_named or offline or (shape and not shape.stored_width):
        return None
    names: list[str] = []

    def ask() -> None:
        from huggingface_hub import HfApi

        # Nothing that the Hub or the network does may keep a study from starting.
        with contextlib.suppress(Exception):
            hub = HfApi(command.plain_env.get("HF_ENDPOINT"), token)
            found = hub.list_models(filter=f"base_model:quantized:{command.model}", sort="downloads", limit=_ASKED)
            names.extend(
                [each.id for each in found if not _NOT_FOR_VLLM.search(" ".join([each.id, *(each.tags or ())]))]
            )

    asker = Thread(target=ask, daemon=True)
    asker.start()
    asker.join(_TIMEOUT_S)
    if not names:
        return None
    return (
        f"The Hub lists quantized copies, which are often much faster: {', '.join(names[:_SHOWN])}. "
        "Nobody has vouched for them. --checkpoint NAME lets one compete in a study."
    )
