"""One file for a bug report. It holds no secret, and nothing from after a launch's first request."""

import contextlib
import platform
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from autotune.core.launch import LaunchRecord
from autotune.engine.command import Flag, ServeCommand
from autotune.engine.logs import start_up_part
from autotune.engine.secrets import Scrubber
from autotune.errors import AutotuneError, InputError
from autotune.files import write_whole
from autotune.store.location import open_database
from autotune.store.store import Store, find_study
from autotune.study.diagnosis import Diagnosis

_TITLE = "autotune bug report"
_LOG_LINES, _LAUNCHES = 150, 20
# Any other value of a variable or of a container's option could be a secret under a name that does not look like one.
_SWITCH = re.compile(r"[\d.,]{0,7}|true|false|fork|spawn|all|host|PCI_BUS_ID", re.IGNORECASE)
_LONGEST_VALUE = 200


def write(path: Path, found: Diagnosis, db: str) -> None:
    text = "\n".join([*_diagnosis(found), *_latest_study(db), ""])
    try:
        if path.is_file() and path.stat().st_size and not path.read_bytes().startswith(_TITLE.encode()):
            raise InputError(f"{path} exists and is no bug report, so it is left alone.", "Choose another file.")
        write_whole(path, _scrubber(found.command, *found.secrets.values())(text).encode(errors="backslashreplace"))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.", "Choose another file.") from None


def _diagnosis(found: Diagnosis) -> Iterator[str]:
    yield from (
        _TITLE,
        "",
        f"autotune {version('autotune')}, Python {platform.python_version()}, {platform.platform()}",
    )
    if found.command:
        yield f"Command: {_shown(found.command)}"
    yield from (f"{name}: {text}" for name, text in found.checks + found.budget)
    for kind, texts in (("Note", found.remarks + found.unknowns), ("Warning", found.warnings), ("Error", found.errors)):
        yield from (f"{kind}: {text}" for text in texts)


def _latest_study(db: str) -> Iterator[str]:
    try:
        store = find_study(open_database(db), None)
        study = store.load()
    except AutotuneError as error:
        yield from ("", f"No study: {error.message}")
        return
    spec, launches = study.spec, study.launches[-_LAUNCHES:]
    yield from (
        "",
        f"Latest study: vLLM {spec.engine_version} on {spec.hardware}",
        f"Baseline: {_shown(spec.baseline)}",
    )
    yield f"Workload: {spec.workload.requests:,} requests, read as {spec.workload.format}"
    for launch in launches:
        ready = f"ready after {launch.start_s:.0f} s" if launch.start_s else "never ready"
        yield f"Launch {launch.number}, {ready}: {_shown(launch.command)}"
        for each in (each for each in (*study.trials, *study.checks) if each.launch == launch.number):
            yield f"  {each.purpose} at load {each.load:g}: {each.state}" + (
                f" ({each.failure.cause})" if each.failure else ""
            )
    # The last one that did not start says most.
    if launches:
        yield from _log(store, max(launches, key=lambda launch: (not launch.start_s, launch.number)))


def _log(store: Store, launch: LaunchRecord) -> Iterator[str]:
    with contextlib.suppress(OSError):
        start_up = start_up_part(store.read_log(store.log_path(launch.number)), bool(launch.start_s))
        yield from ("", f"The start-up of launch {launch.number}:")
        yield from (line[:500] for line in _scrubber(launch.command)(start_up).splitlines()[-_LOG_LINES:])


def _scrubber(command: ServeCommand | None, *secrets: str) -> Scrubber:
    values = command.env.values() if command else ()
    return Scrubber([*secrets, *(value for value in values if len(value) > 7 and not _SWITCH.fullmatch(value))])


def _shown(command: ServeCommand) -> str:
    def short(flag: Flag) -> Flag:
        return Flag(flag.name, tuple(value if len(value) <= _LONGEST_VALUE else "..." for value in flag.values))

    def masked(value: str) -> str:
        return value if _SWITCH.fullmatch(value) else "..."

    if container := command.container:
        options = tuple(Flag(each.name, tuple(map(masked, each.values))) for each in container.options)
        command = replace(command, container=replace(container, options=options))
    env = {name: masked(value) for name, value in command.env.items()}
    return replace(command, flags=tuple(map(short, command.flags)), env=env).shell()
