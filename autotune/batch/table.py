"""A job's result as a table in the input's order: each row's own fields, and its answer."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from autotune.batch.ledger import Ledger
from autotune.batch.rows import Answer, Json, answer_in, custom_id_of
from autotune.errors import AutotuneError, InputError
from autotune.files import replacing
from autotune.report.table import as_text
from autotune.workload import ReadOptions, Workload, file_types
from autotune.workload.parser import row_of
from autotune.workload.row import Broken, NoRequest

_ENDINGS = (".jsonl", ".csv", ".parquet")
_OURS = ("answer", "reasoning", "tool_calls", "finish_reason", "error")
_CLASH = "model_"
_BATCH = 1024
_NUMBER = re.compile(r"[+-]?[\d.,]+")


def require_table(path: Path, others: list[Path]) -> None:
    """Raises now, rather than when the job is done. `others` are the job's other files."""
    if path.suffix.lower() not in _ENDINGS:
        raise InputError(f"--table {path} names no format.", "End its name with .jsonl, .csv or .parquet.")
    if any(path.resolve() == each.resolve() for each in others):
        raise InputError(f"--table {path} is the job's input or output.", "Choose another file.")
    if not path.resolve().parent.is_dir():
        raise InputError(f"The folder of --table {path} does not exist.", "Create it, or choose another file.")
    if path.suffix.lower() == ".parquet":
        _pyarrow()
    if path.exists() and not (path.is_file() and (not path.stat().st_size or _is_ours(path))):
        raise InputError(f"{path} is not a table of `autotune run`, so it is left alone.", "Choose another --table.")


def write_table(path: Path, workload: Workload, ledger: Ledger) -> int:
    """Returns how many cells of a CSV got an apostrophe, so that no spreadsheet runs them."""
    table = _Table(workload, ledger)
    try:
        with replacing(path) as draft:
            return {".jsonl": table.json_lines, ".csv": table.csv, ".parquet": table.parquet}[path.suffix.lower()](
                draft
            )
    except OSError as error:
        raise AutotuneError(
            f"Cannot write {path}: {error.strerror or error}.",
            f"The answers are safe in {ledger.path}. The same command writes the table from them.",
        ) from None


class _Table:
    """A loader wants every row to have every column, and each column one type. One that has several becomes text."""

    def __init__(self, workload: Workload, ledger: Ledger) -> None:
        self._workload, self._ledger = workload, ledger
        kinds: dict[str, set[type]] = defaultdict(set)
        for row in islice(workload.file_rows(), ledger.tally.rows):
            for name, value in row.fields.items():
                kinds[name] |= {str if type(value) is int and abs(value) >= 2**63 else type(value)} - {type(None)}
        self._kinds = {
            name: float if each == {int, float} else each.pop() if len(each) == 1 else str
            for name, each in kinds.items()
        }
        self._kinds.pop("custom_id", None)
        self._ours = [self._unused(name) for name in _OURS]
        self._kinds = {"custom_id": str, **self._kinds, **dict.fromkeys(self._ours, str)}

    def json_lines(self, path: Path) -> int:
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in self._rows(nested=True))
        return 0

    def csv(self, path: Path) -> int:
        marked = 0
        # Excel needs the mark to read UTF-8.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(as_text, self._kinds))
            for row in self._rows():
                cells = [each if _NUMBER.fullmatch(str(each)) else as_text(each) for each in row.values()]
                marked += sum(isinstance(old, str) and new != old for old, new in zip(row.values(), cells, strict=True))
                writer.writerow(cells)
        return marked

    def parquet(self, path: Path) -> int:
        pyarrow, rows = _pyarrow(), self._rows()
        types = {bool: pyarrow.bool_(), int: pyarrow.int64(), float: pyarrow.float64()}
        schema = pyarrow.schema([(name, types.get(kind, pyarrow.string())) for name, kind in self._kinds.items()])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while batch := list(islice(rows, _BATCH)):
                writer.write_table(pyarrow.Table.from_pylist(batch, schema))
        return 0

    def _unused(self, name: str) -> str:
        return self._unused(_CLASH + name) if name in self._kinds else name

    def _rows(self, nested: bool = False) -> Iterator[Json]:
        """Unless `nested`, lists and objects are JSON text."""
        lines = self._ledger.lines_of(range(1, self._ledger.tally.rows + 1))
        for line, row in zip(lines, self._workload.file_rows(), strict=False):
            error = (line["error"] or {}).get("message", "") if line else "not done"
            answer = answer_in(line["response"]["body"]) if line and not error else Answer("", "", [], "")
            ours = (answer.text, answer.reasoning, answer.tool_calls or "", answer.finish_reason, error)
            values = row.fields | {"custom_id": custom_id_of(row)} | dict(zip(self._ours, ours, strict=True))
            yield {name: _cell(values.get(name), kind, nested) for name, kind in self._kinds.items()}


def _cell(value: Any, kind: type, nested: bool) -> Any:
    if value is None or kind in (bool, int) or (nested and kind in (list, dict)):
        return value
    if kind is float:
        return float(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()


def _is_ours(path: Path) -> bool:
    def has_our_columns(names: Any) -> bool:
        listed = list(names)
        return listed[:1] == ["custom_id"] and [name.split(_CLASH)[-1] for name in listed[-len(_OURS) :]] == list(_OURS)

    try:
        with file_types.open_rows(path, ReadOptions(), has_our_columns) as rows:
            return has_our_columns(row_of(next(rows.records)[1]).fields)
    except (InputError, Broken, NoRequest, StopIteration):
        return False


def _pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            "A Parquet table needs pyarrow, which is not installed.",
            "Run `uv tool install '.[parquet]'` in autotune's clone, or end --table with .jsonl.",
        ) from None
    return pyarrow
