"""Rewrites vLLM's other spellings of a command line into what argparse reads."""

import json
import re
from pathlib import Path


def normalise(args: list[str]) -> list[str]:
    return _fold_dotted([_respell(arg) for arg in _expand_config(args)])


def _expand_config(args: list[str]) -> list[str]:
    """Puts the file's flags before the command line's, which therefore win. `--config=FILE` is inert."""
    if "--config" not in args[:-1]:
        return args
    at = args.index("--config")
    path, rest = Path(args[at + 1]), args[:at] + args[at + 2 :]
    if path.suffix not in (".yaml", ".yml"):
        raise ValueError(f"Config file must be of a yaml/yml type. {path.suffix[1:]} supplied")
    lines = [re.sub(r"(^|\s)#.*", "", line).rstrip() for line in path.read_text("utf-8").splitlines()]
    from_file = []
    for key, value in _read_block([line for line in lines if line not in ("", "---")]).items():
        if value is True:
            from_file.append(f"--{key}")
        elif isinstance(value, dict):
            from_file += [f"--{key}", json.dumps(value)]
        elif value is not False and value != []:
            from_file += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
    model = 1 if rest and not rest[0].startswith("-") else 0
    return rest[:model] + from_file + rest[model:]


def _read_block(lines: list[str]) -> dict | list:
    """Reads nested YAML mappings and lists of scalars."""
    if lines and lines[0].lstrip().startswith("- "):
        return [_read_value(line.lstrip()[2:]) for line in lines]
    entries: list[list[str]] = []
    for line in lines:
        if _indent(line) == _indent(lines[0]) and not line.lstrip().startswith("- "):
            entries.append([])
        entries[-1].append(line)
    mapping = {}
    for head, *nested in entries:
        key, _, value = head.strip().partition(":")
        mapping[key] = _read_block(nested) if nested else _read_value(value.strip() or "null")
    return mapping


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _read_value(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        if text.startswith("["):
            return [_read_value(item.strip()) for item in text[1:-1].split(",")]
        return text.strip("'")


def _respell(arg: str) -> str:
    if level := re.fullmatch(r"-O=?(\d?)", arg):
        return f"--optimization-level={level[1]}".removesuffix("=")
    return re.sub(r"^--[^.=]*", lambda name: name[0].replace("_", "-"), arg)


def _fold_dotted(args: list[str]) -> list[str]:
    """Turns `--flag.a.b 1` into `--flag '{"a": {"b": 1}}'`; a key that ends in + adds to a list."""
    plain, objects = [], {}
    remaining = iter(args)
    for arg in remaining:
        name, equals, text = arg.partition("=")
        if not re.match(r"--?[a-zA-Z][\w-]*\.", name):
            plain.append(arg)
            continue
        text = text if equals else next(remaining, "")
        *parents, key = name.split(".")
        target = objects
        for parent in parents:
            target = target.setdefault(parent, {})
        if key.endswith("+"):
            target.setdefault(key[:-1], []).extend(text.split(","))
        else:
            target[key] = _read_value(text)
    return plain + [part for flag, value in objects.items() for part in (flag, json.dumps(value))]
