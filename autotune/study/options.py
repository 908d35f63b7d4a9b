"""What the user asks of a study, from the command line, a study file or Python."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from autotune.core.objective import GoalName
from autotune.core.spec import DEFAULT_START_S
from autotune.engine.command import Value
from autotune.errors import InputError
from autotune.manifest.service import Manifest
from autotune.replay.load import Levels
from autotune.replay.watch import DEFAULT_STALL_S
from autotune.units import parse_duration
from autotune.workload import ReadOptions
from autotune.workload.wording import extra_body_of, template_of

Count = Annotated[int, Field(ge=1, le=10_000_000)]
STUDY_FILE = "autotune.toml"
_MAY_BE_SECRET = ("command", "model", "env", "db", "tune", "quality_check", "ray", "extra_body")
_RIVALS = (
    ("command", "model", "manifest"),
    ("template", "template_file"),
    ("concurrency", "speed", "rate", "own_load"),
)
_DURATIONS = ("budget", "stall_timeout", "start_timeout")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the `autotune study` option of the same name. None leaves it to autotune."""

    workload: Path | str | None = None
    command: str | Sequence[str] | None = None
    """The `vllm serve` command that you run today, as one string or as its words."""
    model: str | None = None
    manifest: Path | str | None = None
    service: str | None = None
    volume: str | Sequence[str] | None = None
    config: Path | str | None = None
    vllm: Path | str | None = None
    env: Mapping[str, Value] | None = None
    db: Path | str | None = None
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None

    template: str | None = None
    template_file: Path | str | None = None
    system: str | None = None
    extra_body: Mapping[str, Any] | Path | str | None = None
    encoding: str | None = None
    time_unit: str | None = None
    format: str | None = None
    field: str | Sequence[str] | None = None
    sessions: bool | None = None
    requests: Count | None = None
    output_tokens: Count | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None

    tune: Mapping[str, str | Sequence[Value]] | Sequence[str] | None = None
    preset: str | Sequence[str] | None = None
    checkpoint: str | Sequence[str] | None = None
    drafter: str | Sequence[str] | None = None
    allow_lossy: bool | None = None
    quality_check: str | None = None
    max_drift: str | float | None = None
    concurrency: Levels | None = None
    own_load: Count | None = None
    speed: Levels | None = None
    rate: Levels | None = None
    trials: Count | None = None
    budget: str | None = None
    """A duration has its unit, like "8h"."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    relaunch: bool | None = None
    hints: bool | None = None

    goal: GoalName | None = None
    latency: str | None = None
    slo: str | Sequence[str] | None = None
    target_rate: float | None = None
    price: float | None = None
    confirm: Annotated[int, Field(ge=0, le=100)] | None = None

    memory_floor: str | int | None = None
    stall_timeout: str | None = None
    start_timeout: str | None = None
    unified_memory: bool | None = None
    gpus: str | int | Sequence[int | str] | None = None
    parallel: Annotated[int, Field(ge=1, le=1024)] | None = None
    ray: str | None = None
    retry: bool | None = None

    @property
    def names_engine(self) -> bool:
        return bool(self.command or self.model or self.manifest)

    def __repr__(self) -> str:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        shown = (f"{name}={'...' if name in _MAY_BE_SECRET else repr(value)}" for name, value in given.items())
        return f"Options({', '.join(shown)})"


_OPTIONS = TypeAdapter(Options)
_DEFAULTS = Options(stall_timeout=f"{DEFAULT_STALL_S}s", start_timeout=f"{DEFAULT_START_S}s")
_TYPES = {field.name: field.type for field in fields(Options)}


def reading(options: Options) -> ReadOptions:
    roles = (options.field,) if isinstance(options.field, str) else tuple(options.field or ())
    return ReadOptions(
        template=template_of(options.template, options.template_file),
        system=options.system or None,
        extra_body=extra_body_of(options.extra_body),
        encoding=options.encoding,
        time_unit=options.time_unit,
        format=options.format,
        fields=roles,
        sessions=options.sessions,
    )


def manifest_of(options: Options) -> Manifest | None:
    volumes = (options.volume,) if isinstance(options.volume, str) else tuple(options.volume or ())
    if not options.manifest and (options.service or volumes):
        raise InputError("--service and --volume are for a manifest.", "Name it with --manifest FILE.")
    if options.manifest and (options.command or options.model):
        raise InputError("Both --manifest and a command or --model name the model.", "Give one of them.")
    return Manifest(str(options.manifest), options.service, volumes) if options.manifest else None


def complete(options: Options) -> tuple[Options, Path | None]:
    """Checks the options and fills their gaps from the study file, whose path is returned too."""
    options = _validated(asdict(options), lambda key: "--" + key.replace("_", "-"))
    if options.command and options.model:
        raise InputError("Both --model and a command name the model.", "Give one of them.")
    path = Path(options.config) if options.config else None
    if not (path or options.names_engine):
        places = [Path(), *([Path(options.workload).parent] if options.workload else [])]
        path = next((place / STUDY_FILE for place in places if (place / STUDY_FILE).is_file()), None)
    stored, given = _read_study_file(path) if path else Options(), _given(options)
    for rivals in _RIVALS:
        if any(key in given for key in rivals):
            given = dict.fromkeys(rivals) | given
    return replace(_DEFAULTS, **(_given(stored) | given)), path


def _given(options: Options) -> dict[str, Any]:
    return {key: value for key, value in asdict(options).items() if value is not None}


def _read_study_file(path: Path) -> Options:
    if path.suffix in (".yaml", ".yml"):
        raise InputError(
            f"--config names autotune's study file, and {path} looks like vLLM's.",
            f"Put it after `--`: -- vllm serve --config {path}",
        )
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
        written = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.", "Check --config.") from None
    except UnicodeError:
        raise InputError(f"The study file {path} is not UTF-8.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The study file {path} is not valid TOML: {error}.", "Correct that line.") from None
    except RecursionError:
        raise InputError(f"The study file {path} nests its values too deeply.", "Close its lists and tables.") from None
    except ValueError:
        raise InputError(f"The study file {path} has a number that is too long.", "Correct that number.") from None

    def where(key: str) -> str:
        found = re.search(rf"^[ \t\[]*{re.escape(key).replace('_', '[-_]')}\b", text, re.MULTILINE | re.IGNORECASE)
        line = f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""
        return f"{path}{line}: `{key.replace('_', '-')}`"

    content: dict[str, Any] = {}
    for spelling, value in written.items():
        if (key := spelling.lower().replace("-", "_")) in content:
            raise InputError(f"{where(key)} is given twice, in two spellings.", "Keep one.")
        content[key] = value
    known = [field.name for field in fields(Options) if field.name != "config"]
    for key in content.keys() - set(known):
        near = difflib.get_close_matches(key, known, n=1)
        remedy = f"Did you mean `{near[0].replace('_', '-')}`?" if near else "See `autotune study --help`."
        raise InputError(f"{where(key)} is not an option.", remedy)
    for key in ("workload", "db", "vllm", "manifest", "template_file", "extra_body"):
        is_path = isinstance(value := content.get(key), str) and "://" not in value and not value.startswith("{")
        if is_path and (key != "vllm" or "/" in content[key]):
            content[key] = path.parent / Path(content[key]).expanduser()
    stored = _validated(content, where)
    return replace(stored, checkpoint=_beside(path, stored.checkpoint), drafter=_beside(path, stored.drafter))


def _beside(study_file: Path, given: str | Sequence[str] | None) -> list[str] | None:
    names = [given] if isinstance(given, str) else given
    return [model_beside(study_file.parent, name) for name in names] if names else None


def model_beside(folder: Path, model: str) -> str:
    """A model's folder is relative to the study file that names it."""
    path = os.path.normpath(folder.resolve() / model)
    is_there = os.path.exists(path) and not folder.samefile(Path())  # noqa: PTH110 (Path raises on an overlong name)
    return path if is_there else model


def _validated(values: dict[str, Any], where: Callable[[str], str]) -> Options:
    for key, value in values.items():
        # pydantic would read `true` as 1.
        if isinstance(value, bool) and _TYPES[key] != bool | None:
            raise InputError(f"{where(key)} has a value that it cannot take.", "It is not a switch: see `--help`.")
        if key in _DURATIONS and value is not None:
            parse_duration(str(value), where(key))
    try:
        return _OPTIONS.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        # The value is not echoed: it may be a command that holds a key.
        raise InputError(
            f"{where(str(first['loc'][0]))} has a value that it cannot take.", f"{first['msg']}."
        ) from None
