"""Takes secrets out of a command as soon as it is read, and puts them back only to launch it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from autotune.engine.command import Flag, ServeCommand
from autotune.errors import InputError

Secrets = dict[str, str]
"""Values by variable name. These live in memory only."""

_WORDS = r"(?:(?<!per.)token|api.?key|access.?key|secret(?:.?key)?|password|passwd|creds|credentials?|authorization)"
_SECRET_NAME = re.compile(rf"(?:(?:^|[-_.]){_WORDS}|_KEY)$", re.IGNORECASE)
_SECRET_INSIDE = re.compile(
    rf"""://[^/\s:@]*:([^/\s@]+)@|[?&]\w*{_WORDS}=([^&\s"']+)|"(?:\w*[-_])?{_WORDS}"\s*:\s*"([^"]+)\""""
    r"|\bbearer(?: |%20)([\w.~+/=-]{16,})|\b(hf_[a-z\d]{30,})",
    re.IGNORECASE,
)
_NOT_SECRET = re.compile(r"(eos|bos|pad|unk|start|end|image|video)[-_]token", re.IGNORECASE)
REFERENCE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?::\?)?\}")
_VARIABLE_OF_FLAG = {"hf-token": "HF_TOKEN"}


def is_secret(name: str, value: str) -> bool:
    named = _SECRET_NAME.search(name) and not _NOT_SECRET.search(name)
    return bool(value and (named or _secret_parts(value)))


def _secret_parts(value: str) -> list[str]:
    found = (match for match in _SECRET_INSIDE.finditer(value) if not _NOT_SECRET.search(match[0]))
    return [part for match in found for part in match.groups() if part]


def _exported_secrets(environment: Mapping[str, str]) -> set[str]:
    # A short value under a secret's name is more likely a switch, like `1`, than a secret.
    return {value for name, value in environment.items() if is_secret(name, value) and len(value) > 7}


def hide_secrets(command: ServeCommand) -> tuple[ServeCommand, Secrets]:
    """Replaces each secret with a reference to a variable."""
    if _secret_parts(command.model):
        raise InputError(
            "The model's address holds a credential, which would be stored and sent with every request.",
            "Pass the credential in a variable, or download the model and name its folder.",
        )
    secrets: Secrets = {}
    names = list(command.secrets)
    exported = _exported_secrets(os.environ)

    def is_sensitive(name: str, value: str) -> bool:
        # The shell may have expanded a secret into a place that does not look like one.
        return is_secret(name, value) or value in exported

    def hide(name: str, value: str) -> str:
        if reference := REFERENCE.fullmatch(value):
            name = reference[1] or reference[2]
        else:
            stem, suffix = name, 1
            while secrets.setdefault(name, value) != value:
                suffix += 1
                name = f"{stem}_{suffix}"
        names.append(name)
        return f"${{{name}}}"

    def hide_flag(flag: Flag) -> Flag:
        if not any(is_sensitive(flag.name, value) for value in flag.values):
            return flag
        name = _VARIABLE_OF_FLAG.get(flag.name) or "VLLM_" + re.sub(r"\W", "_", flag.name).upper()
        if any(value.startswith("-") for value in flag.values):
            variable = flag.name in ("api-key", *_VARIABLE_OF_FLAG)
            raise InputError(
                f"The secret of --{flag.name} starts with a hyphen, so vLLM would read it as a flag.",
                f"Leave the flag out, and export the secret as {name}." if variable else "Use another secret.",
            )
        return Flag(flag.name, tuple(hide(name, value) for value in flag.values))

    def hide_option(option: Flag) -> Flag:
        if option.values and is_sensitive(*option.values[0].partition("=")[::2]):
            return Flag(option.name, (hide(f"CONTAINER_{option.name.replace('-', '_').upper()}", option.values[0]),))
        return option if option.name == "passwd" else hide_flag(option)

    env = {name: hide(name, value) if is_sensitive(name, value) else value for name, value in command.env.items()}
    flags = tuple(hide_flag(flag) for flag in command.flags)
    if container := command.container:
        command = replace(command, container=replace(container, options=tuple(map(hide_option, container.options))))
    return replace(command, env=env, flags=flags, secrets=tuple(dict.fromkeys(names))), secrets


def complete_secrets(command: ServeCommand, known: Secrets) -> Secrets:
    """Adds the values that the command only refers to, from the environment."""
    secrets = {name: known.get(name, os.environ.get(name, "")) for name in command.secrets}
    for name, value in secrets.items():
        if not value:
            raise InputError(f"The command needs the variable {name}, which is not set.", f"Export {name}.")
    return {**known, **secrets}


def reveal(command: ServeCommand, word: str, secrets: Secrets) -> str:
    name = command.secret_in(word)
    return secrets[name] if name else word


def hub_token(command: ServeCommand, secrets: Secrets) -> str | None:
    """The Hugging Face token that the engine will have, whichever variable holds it."""
    word = next(iter(command.values("hf-token")), command.env.get("HF_TOKEN", ""))
    name = command.secret_in(word)
    return secrets.get(name, os.environ.get(name)) if name else None


class Scrubber:
    """Removes known secrets, and those of the environment, from text such as the engine's log."""

    def __init__(self, secrets: Iterable[str], environment: Mapping[str, str] = os.environ) -> None:
        values = _exported_secrets(environment) | set(secrets)
        values |= {part for value in values for part in _secret_parts(value)}
        values |= {repr(value)[1:-1] for value in values}
        # A key like `test` or `1` must not eat into other words and figures.
        patterns = [
            re.escape(value) if len(value) > 7 else rf"(?<![\w.,]){re.escape(value)}(?!\w|[.,]\d)"
            for value in sorted(values - {""}, key=len, reverse=True)
        ]
        self._pattern = re.compile("|".join(patterns)) if patterns else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub("***", text) if self._pattern else text
