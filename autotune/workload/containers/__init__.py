"""How rows are stored: JSON Lines, a JSON array, a table, lines of text or Parquet, gzipped or not."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, cast

from autotune.errors import InputError
from autotune.workload.containers import folder, json_values, parquet, table, text
from autotune.workload.containers.records import Damaged, Knows, Rows, located
from autotune.workload.fields.content import way_out
from autotune.workload.request import ReadOptions
from autotune.workload.row import Row, listing

NAMES = ("jsonl", "json", "csv", "tsv", "text")
"""The values of `--format` that name a container, not a kind of row."""

_HEAD = 2**18
_FOREIGN = {
    b"PK\x03\x04": ("a ZIP archive or an Excel workbook", "Unpack it, or save the sheet as CSV."),
    b"\xd0\xcf\x11\xe0": ("an old Office document", "Save the sheet as CSV."),
    b"\x28\xb5\x2f\xfd": ("compressed with zstd", "Unpack it, or compress it with gzip."),
    b"\xfd7zXZ\x00": ("compressed with xz", "Unpack it, or compress it with gzip."),
    b"BZh91AY": ("compressed with bzip2", "Unpack it, or compress it with gzip."),
    b"%PDF-": ("a PDF document", "Extract its text, one prompt a line."),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`."),
    b"<!DOCTYPE html": ("a web page", "Download the raw file instead of the page that shows it."),
}


@contextmanager
def open_rows(path: Path, options: ReadOptions, knows: Knows) -> Iterator[Rows]:
    """The file's rows. Whatever goes wrong while they are read becomes an InputError."""
    try:
        if path.is_dir():
            yield folder.rows(path, lambda file: open_rows(file, options, knows))
            return
        _require_file(path)
        with ExitStack() as stack:
            stream: IO[bytes] = stack.enter_context(path.open("rb"))
            if _peek(stream).startswith(b"\x1f\x8b"):
                stream = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=stream)))
            magic = _peek(stream)
            for start, (kind, remedy) in _FOREIGN.items():
                if magic.startswith(start):
                    raise InputError(f"{path} is {kind}.", remedy)
            if magic.startswith(b"PAR1"):
                yield Rows("Parquet", parquet.records(stream, path), "row")
            else:
                decoded = stack.enter_context(text.decode(stream, options.encoding))
                yield _text_rows(decoded, path, options, knows)
    except Damaged as damage:
        raise located(path, damage.error, damage.line, damage.unit) from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a damaged or incomplete gzip file.", "Copy or download it again.") from None
    except UnicodeError:
        raise InputError(f"{path} is not in the encoding given.", "Correct or drop --encoding.") from None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror or error}.", "Check the path and its permissions."
        ) from None


def _require_file(path: Path) -> None:
    if not path.exists():
        raise InputError(f"The workload {path} does not exist.", "Check the path.")
    if not path.is_file():
        raise InputError(
            f"The workload {path} is a pipe or a device, which cannot be read twice.",
            "Save it to a file first.",
        )


def _peek(stream: IO[bytes]) -> bytes:
    start = stream.read(32)
    stream.seek(0)
    return start


def _text_rows(stream: io.TextIOWrapper, path: Path, options: ReadOptions, knows: Knows) -> Rows:
    named = (options.format or "").lower()
    head = stream.read(_HEAD)
    stream.seek(0)
    if head[:1024].count("\0") > 4:
        raise InputError(
            f"{path} is not text, or not in the encoding that it was read in.",
            "Use JSON Lines, JSON, CSV, text or Parquet; if it is text, name its --encoding.",
        )
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix.lstrip(".")
    if named == "text":
        return Rows("text", text.prompts(stream))
    if named == "jsonl":
        return Rows("JSON Lines", text.json_lines(stream))
    if named not in ("csv", "tsv") and (named == "json" or _starts_as_json(head)):
        if json_values.is_line_by_line(head):
            return Rows("JSON Lines", text.json_lines(stream))
        return json_values.rows(stream, head)
    expected = named in ("csv", "tsv") or suffix in ("csv", "tsv")
    if layout := table.find_layout(head, knows, expected=expected):
        return Rows("table", table.records(stream, layout))
    # A JSON Lines file with a broken first line must not pass for prompts.
    if suffix in ("json", "jsonl", "ndjson") or re.search(r'^\{\s*"[^"\n]*"\s*:', head, re.MULTILINE):
        return Rows("JSON Lines", text.json_lines(stream))
    if columns := table.unknown_columns(head, expected=expected):
        text.check("".join(columns), 1)
        wanted = "one that the options name" if options.template or options.fields else "`text` or `prompt`"
        raise InputError(
            f"{path} looks like a table, but none of its columns ({listing(columns)}) is {wanted}.",
            f"{way_out(Row(columns))} If each line is a prompt, pass --format text.",
        )
    return Rows("text", text.prompts(stream))


def _starts_as_json(head: str) -> bool:
    """Not just any bracket: a prompt may well begin with `[INST]`."""
    return bool(re.match(r"""\s*(\{\s*(["'}]|$)|\[\s*([\[{"\]]|$))""", head))
