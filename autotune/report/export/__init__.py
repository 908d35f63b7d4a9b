"""The recommended command, in the form that a deployment needs."""

from collections.abc import Callable

from autotune.errors import InputError
from autotune.report.export import compose, json_object, patch, systemd, vllm_yaml
from autotune.report.export.recommendation import Recommendation, recommend

__all__ = ["patch", "recommend", "render"]

_FORMATS: dict[str, Callable[[Recommendation], str]] = {
    "shell": lambda chosen: chosen.command.shell() + "\n",
    "yaml": vllm_yaml.render,
    "json": json_object.render,
    "compose": compose.render,
    "systemd": systemd.render,
}


def render(chosen: Recommendation, format: str) -> str:
    if format not in _FORMATS:
        raise InputError(f"There is no export format {format!r}.", f"Use one of: {', '.join(_FORMATS)}, patch.")
    return _FORMATS[format](chosen)
