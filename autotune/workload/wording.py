"""What the user adds to every row: a template, a system prompt, and further fields of the request."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.errors import InputError
from autotune.workload import params
from autotune.workload.request import ReadOptions
from autotune.workload.row import Broken, Draft, Row, Unreadable
from autotune.workload.template import Template

_TEXTS = ("template", "system", "extra_body")
_OF_THE_ROW = ("model", "messages", "prompt", "input", "system", "stream")
_EXAMPLE = """Write it like '{"chat_template_kwargs": {"enable_thinking": false}}', or name a file that has it."""


def texts_of(options: ReadOptions) -> dict[str, str]:
    """The user's own words in them, by field."""
    return {name: text for name in _TEXTS if (text := getattr(options, name)) is not None}


def with_texts(options: ReadOptions, texts: Mapping[str, str]) -> ReadOptions:
    changes: dict[str, Any] = {name: texts.get(name) for name in _TEXTS}
    return replace(options, **changes)


def template_of(text: str | None, file: Path | str | None) -> str | None:
    """As it would be typed. A file has real line breaks, so its backslashes are all text."""
    if text is not None and file:
        raise InputError("Both --template and --template-file give the prompt.", "Give one of them.")
    return _read(Path(file), "--template-file").removesuffix("\n").replace("\\", "\\\\") if file else text


def extra_body_of(given: Mapping[str, Any] | Path | str | None) -> str | None:
    """As JSON."""
    if given is None or isinstance(given, Mapping):
        return json.dumps(given, default=str) if given else None
    return given if isinstance(given, str) and given.lstrip().startswith("{") else _read(Path(given), "--extra-body")


def _read(path: Path, option: str) -> str:
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read the file of {option}: {error.strerror}.", "Check its path.") from None
    except UnicodeError:
        raise InputError(f"The file of {option}, {path}, is not UTF-8.", "Save it as UTF-8.") from None


class Wording:
    def __init__(self, options: ReadOptions, *, as_typed: bool = False) -> None:
        self.template = None if options.template is None else Template(options.template, as_typed=as_typed)
        self._system = options.system
        self._fields, self._bound = _request_fields(options.extra_body) if options.extra_body else ({}, None)

    def applied(self, draft: Draft, row: Row) -> Draft:
        """What the user gives takes the place of the row's own."""
        draft = self.template.applied(draft, row) if self.template else draft
        if self._system:
            if draft.messages is None:
                raise Unreadable("it is no chat, so it has no place for a system prompt", "Drop --system.")
            turns = (turn for turn in draft.messages if turn["role"] != "system")
            draft = replace(draft, messages=[{"role": "system", "content": self._system}, *turns])
        if self._fields or self._bound:
            draft = replace(draft, params=draft.params | self._fields, max_tokens=self._bound or draft.max_tokens)
        return draft


def _request_fields(text: str) -> tuple[dict[str, Any], int | None]:
    """And the bound on answers, if they have one."""
    try:
        fields = json.loads(text)
        if not isinstance(fields, dict):
            raise Broken("it is not an object")
        if own := next((name for name in _OF_THE_ROW if name in fields), None):
            raise InputError(f"--extra-body cannot set `{own}`.", "Remove it: --template and --system give the prompt.")
        return params.of_body(Row(fields)), Row(fields).tokens(*params.BOUNDS)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--extra-body is not valid JSON: {error}.", _EXAMPLE) from None
    except Broken as error:
        raise InputError(f"--extra-body cannot be used: {error.cause}.", _EXAMPLE) from None
