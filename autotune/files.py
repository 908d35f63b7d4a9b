"""Writes a file so that a full disk or a kill leaves the old one whole."""

import shutil
import tempfile
from pathlib import Path


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # A pipe or a device has nothing to lose, and must not be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".autotune-") as folder:
        draft = Path(folder) / "draft"
        draft.write_bytes(content)
        if path.exists():
            path.open("ab").close()  # Raises for a file that is read-only.
            shutil.copymode(path, draft)
        draft.replace(path)
