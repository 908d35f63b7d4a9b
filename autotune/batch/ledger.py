"""The output file, which is the job's only record: a row is done when its line is written.

Each line's `id` has its row's number, and digests of the model and of the request. So the file itself says whose it is.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from autotune.batch.rows import Json, Row, answer_in
from autotune.core.spec import Tally
from autotune.errors import AutotuneError, InputError

KILLS_ENGINE = "kills_engine"
_ID = re.compile(r"autotune-(\d{1,12})-([0-9a-f]{8})-([0-9a-f]{16})")
_LINE_START = b'{"id": "autotune-'
# Some readers end a line at these.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_ELSEWHERE = "Give the input, the options and the model that made it, or choose another --out."


class Ledger:
    """Entering locks the file and reads it. Nothing in it changes before `resume`."""

    def __init__(self, path: Path, model: str, rows: int, limit: int | None = None) -> None:
        """`model` is its digest. `rows` counts all of the input, and `limit` those that are wanted now."""
        self.path, self._model = path, model
        self.tally = Tally(min(rows, limit or rows))
        self.killers: set[int] = set()
        """The rows that killed the engine in an earlier run."""
        self._offsets = np.full(rows + 1, -1, np.int64)
        self._digests = np.zeros(rows + 1, np.uint64)
        self._sound_bytes, self._has_gaps, self._is_synced = 0, False, True

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"{self.path} is no plain file, so a job could not resume from it.", "Name a file.")
        with self._explained(InputError), contextlib.ExitStack() as stack:
            self._was_there = self.path.exists()
            self._file = stack.enter_context(self._locked(self.path))
            self._read()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError), self._file:
            if not self._was_there and not os.fstat(self._file.fileno()).st_size:
                self.path.unlink()
            os.fsync(self._file.fileno())

    def is_done(self, row: Row) -> bool:
        """Raises if it was answered as another request."""
        if self._digests[row.number] and self._digests[row.number] != int(row.digest, 16):
            raise InputError(
                f"{self.path} has an answer to row {row.number:,}, and that row or its prompt has changed since.",
                _ELSEWHERE,
            )
        return bool(self._digests[row.number])

    def resume(self) -> None:
        """Drops what is torn, and the lines of the rows that are to be tried again."""
        with self._explained():
            if self._has_gaps:
                self._rewrite()
            elif self._sound_bytes < os.fstat(self._file.fileno()).st_size:
                self._file.truncate(self._sound_bytes)

    def succeeded(self, row: Row, body: Json, request_id: str) -> None:
        self._write(row, {"status_code": 200, "request_id": request_id, "body": body}, None)
        self._count(body)

    def failed(self, row: Row, code: str, message: str, response: Json | None = None) -> None:
        self._write(row, response, {"code": code, "message": message})
        self.tally = replace(self.tally, failed=self.tally.failed + 1)

    def sync(self) -> None:
        """Makes what is written outlast a power cut."""
        if not self._is_synced:
            with self._explained():
                os.fsync(self._file.fileno())
            self._is_synced = True

    def lines_of(self, numbers: Iterable[int]) -> Iterator[Json | None]:
        with self.path.open("rb") as file:
            for number in numbers:
                file.seek(max(0, offset := int(self._offsets[number])))
                yield json.loads(file.readline()) if offset >= 0 else None

    def _write(self, row: Row, response: Json | None, error: Json | None) -> None:
        line = {"id": f"autotune-{row.number}-{self._model}-{row.digest}", "custom_id": row.custom_id}
        text = json.dumps(line | {"response": response, "error": error}, ensure_ascii=False).translate(_LINE_BREAKS)
        data, start = memoryview(f"{text}\n".encode(errors="backslashreplace")), self._file.seek(0, os.SEEK_END)
        with self._explained():
            try:
                while data:
                    data = data[self._file.write(data) :]
            except BaseException:
                self._file.truncate(start)
                raise
        self._offsets[row.number], self._is_synced = start, False

    def _count(self, body: Json) -> None:
        is_cut = answer_in(body).finish_reason == "length"
        self.tally = replace(self.tally, succeeded=self.tally.succeeded + 1, cut=self.tally.cut + is_cut)

    def _read(self) -> None:
        end = 0
        with self.path.open("rb") as file:
            for place, text in enumerate(file, 1):
                start, end = end, end + len(text)
                if self._is_kept(text, place, start):
                    self._has_gaps |= start > self._sound_bytes or not text.endswith(b"\n")
                    self._sound_bytes = end

    def _is_kept(self, text: bytes, place: int, offset: int) -> bool:
        try:
            line = json.loads(text)
            number, model, digest = _ID.fullmatch(line["id"]).groups()  # type: ignore[union-attr]
            error, body = line["error"], (line["response"] or {}).get("body") or {}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if _is_torn(text, has_kin=self._sound_bytes > 0):
                return False
            raise InputError(
                f"{self.path} is not an output of `autotune run` (see its line {place:,}), so it is left alone.",
                "Choose another --out.",
            ) from None
        number = int(number)
        if error and error.get("code") == KILLS_ENGINE:
            self.killers.add(number)
        if error and not self.tally.rows < number < len(self._offsets):
            return False
        if model != self._model and not error:
            raise InputError(f"{self.path} has the answers of another model, or of one served otherwise.", _ELSEWHERE)
        if number >= len(self._offsets):
            raise InputError(f"{self.path} has an answer to row {number:,}, which the input lacks.", _ELSEWHERE)
        if self._offsets[number] >= 0:
            return False
        self._offsets[number], self._digests[number] = offset, 0 if error else int(digest, 16)
        if number <= self.tally.rows:
            self._count(body)
        return True

    def _rewrite(self) -> None:
        """A kill leaves the old file or the new one, and either is whole."""
        target = self.path.resolve()
        draft, offsets = target.with_name(f".{target.name}.autotune"), self._offsets.copy()
        kept = np.flatnonzero(offsets >= 0)
        with contextlib.ExitStack() as stack, target.open("rb") as old:
            draft.unlink(missing_ok=True)
            stack.callback(draft.unlink, missing_ok=True)
            new = stack.enter_context(self._locked(draft))
            shutil.copymode(target, draft)
            with draft.open("ab") as buffered:
                for number in kept[np.argsort(offsets[kept])]:
                    old.seek(int(offsets[number]))
                    offsets[number] = buffered.tell()
                    buffered.write(old.readline().rstrip() + b"\n")
            os.fsync(new.fileno())
            draft.replace(target)
            stack.pop_all()
        self._file.close()
        self._file, self._offsets = new, offsets

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("ab", buffering=0)
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that had the lock may have put another file in this one's place.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
        raise InputError(
            f"Another `autotune run` is writing to {self.path}.",
            "Follow it with `autotune show`, end it with `autotune stop`, or choose another --out.",
        )

    @contextlib.contextmanager
    def _explained(self, kind: type[AutotuneError] = AutotuneError) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "Free some space, and run the same command to resume." if is_full else "Check --out."
            raise kind(f"Cannot write {self.path}: {error.strerror}.", remedy) from None


def _is_torn(text: bytes, has_kin: bool) -> bool:
    """A kill leaves the start of a line. A power cut can leave zeros in place of any part."""
    written = text.strip(b"\0 \r\n")
    return _LINE_START.startswith(written[: len(_LINE_START)].partition(b"\0")[0]) or (has_kin and b"\0" in text)
