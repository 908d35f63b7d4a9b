"""Writes a report to a file, and never over the data that it was made from."""

import errno
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from autotune.core.study import Study
from autotune.errors import InputError
from autotune.files import write_whole
from autotune.report.table import HEADER_START, trials_csv
from autotune.store.store import Store

DEFAULT_FILES = {"html": "autotune-report.html", "csv": "autotune-trials.csv", "markdown": "autotune-report.md"}
_BY_ENDING = {".csv": "csv", ".md": "markdown"}
_PAGE_ENDINGS = (".html", ".htm")
_OUR_STARTS = (b"<!doctype html>\n<!-- autotune report", HEADER_START.encode(), b"<!-- autotune report")


def format_for(out: str | Path | None, format: str | None) -> str:
    chosen = format or _BY_ENDING.get(Path(out or "").suffix.lower(), "html")
    if chosen not in DEFAULT_FILES:
        raise InputError(f"--format cannot be {format!r}.", "Use html, csv or markdown.")
    return chosen


def render(study: Study, store: Store, format: str) -> bytes:
    from autotune.report.html import page
    from autotune.report.markdown import pull_request

    text = page(study, store) if format == "html" else trials_csv(study) if format == "csv" else pull_request(study)
    return text.encode(errors="backslashreplace")


def write(study: Study, store: Store, out: str | Path | None, format: str | None = None) -> Path:
    endings, format = () if format else (*_PAGE_ENDINGS, *_BY_ENDING), format_for(out, format)
    return write_beside([(study, store)], out or DEFAULT_FILES[format], lambda: render(study, store, format), endings)


def write_beside(
    sources: Sequence[tuple[Study, Store]],
    out: str | Path,
    content: Callable[[], bytes],
    endings: Sequence[str] = _PAGE_ENDINGS,
) -> Path:
    """If there are `endings`, a file whose ending names another format is refused."""
    path = Path(out).expanduser()
    try:
        for what in filter(None, (_precious(study, store, path) for study, store in sources)):
            raise InputError(f"{path} is {what}, so it is left alone.", "Choose another file with --out.")
        # An ending like that of `report-0.35` or `report.v2` names no format.
        if endings and re.fullmatch(r"\.[a-z]+", ending := path.suffix.lower()) and ending not in endings:
            raise InputError(
                f"{path} names the format {ending}, which this command does not write.",
                f"End its name with {', '.join(endings[:-1])} or {endings[-1]}.",
            )
        write_whole(path, content())
    except OSError as error:
        remedy = "Free some space, or choose" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Choose"
        raise InputError(f"Cannot write {path}: {error.strerror}.", f"{remedy} another file with --out.") from None
    return path


def _precious(study: Study, store: Store, path: Path) -> str | None:
    database, spec = store.database, study.spec
    if any(_same(path, each) for each in database.own_files()) or path.resolve().is_relative_to(
        database.files.resolve()
    ):
        return "part of the study's database"
    if _same(path, Path(spec.folder, spec.workload.path)):
        return "the study's workload"
    if not path.is_file() or path.suffix.lower() in _PAGE_ENDINGS:
        return None
    with path.open("rb") as file:
        start = file.read(64)
    return "a file that `autotune report` did not write" if start and not start.startswith(_OUR_STARTS) else None


def _same(path: Path, other: Path) -> bool:
    return path.samefile(other) if path.is_file() and other.is_file() else path.resolve() == other.resolve()
