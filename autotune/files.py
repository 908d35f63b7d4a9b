"""Writes a file so that a full disk or a kill leaves the old one whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device has nothing to lose, and must not be replaced.
        path.write_bytes(content)
        return
    with replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes this one's place."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".autotune-") as folder:
        yield (draft := Path(folder) / "draft")
        if path.exists():
            path.open("ab").close()  # Raises for a file that is read-only.
            shutil.copymode(path, draft)
        draft.replace(path)
