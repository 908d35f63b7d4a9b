"""vLLM's own `--config` file, written out as flags."""

import json
from pathlib import Path
from typing import Any

import yaml

from autotune.engine.command import Container, Flag
from autotune.engine.docker import host_path
from autotune.engine.spelling import flag_name
from autotune.errors import InputError


def expand_config(flags: list[Flag], folder: Path, container: Container | None) -> tuple[list[Flag], list[str]]:
    files = [flag for flag in flags if flag.name == "config"]
    if not files:
        return flags, []
    if len(files) > 1 or len(files[0].values) != 1:
        raise InputError("vLLM's --config takes one file, once.", "Write it as `--config FILE.yaml`.")
    if not (found := host_path(container, files[0].values[0]) if container else Path(files[0].values[0])):
        raise InputError(
            f"vLLM's config file {files[0].values[0]} is inside the container, where autotune cannot read it.",
            "Mount it from the host, or write its flags into the command.",
        )
    path = folder / found
    given = [flag for flag in flags if flag.name != "config"]
    overridden = {flag.subject for flag in given}
    expanded, warnings = [], []
    if len(files[0].words) == 1:
        warnings.append("vLLM ignores `--config=FILE`. autotune reads it as `--config FILE`.")
    content = read_yaml(path, "vLLM's config file", yaml.SafeLoader)
    for key, value in content.items():
        name = flag_name(str(key))
        if name.removeprefix("no-") in overridden or value is None or value == []:
            continue
        if value is False and name.startswith("no-"):
            continue
        if value is False:
            warnings.append(
                f"vLLM ignores `{key}: false` in {path.name}, so the baseline does too. "
                f"Write `no-{name}: true` to switch it off."
            )
        else:
            items = [] if value is True else value if isinstance(value, list) else [value]
            expanded.append(Flag(name, tuple(_text(item) for item in items)))
    return expanded + given, warnings


def _text(item: object) -> str:
    return json.dumps(item, default=str, skipkeys=True) if isinstance(item, dict) else str(item)


def read_yaml(path: Path, what: str, loader: type[yaml.SafeLoader]) -> dict[Any, Any]:
    try:
        content = yaml.load(path.read_bytes(), loader)
        json.dumps(content, default=str, skipkeys=True)  # Raises on an anchor that contains itself.
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}.", "Check its path.") from None
    except yaml.reader.ReaderError:
        raise InputError(f"{path} is not plain UTF-8 text.", "Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        remedy = "Write `name: value` with plain spaces, and quote a value that has a colon."
        raise InputError(f"{where} is not valid YAML.", remedy) from None
    if not isinstance(content, dict | None):
        raise InputError(f"{path} is not a mapping of names to values.", "Write lines like `port: 8000`.")
    return content or {}
