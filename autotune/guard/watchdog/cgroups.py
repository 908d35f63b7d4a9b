"""The memory limits of this process's cgroup and its ancestors, in version 1 or 2."""

import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .files import KernelFile, field


class Limit(NamedTuple):
    """A cgroup's limit, and how much of it is free or reclaimable, in bytes."""

    size: int
    room: int


class _Layout(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    # Page cache is charged to a cgroup but given up on demand. These lines leave out tmpfs, which is not.
    reclaimable: tuple[bytes, ...]


_V1 = _Layout(("memory.limit_in_bytes",), "memory.usage_in_bytes", (b"total_active_file", b"total_inactive_file"))
# Above memory.high the kernel throttles the whole cgroup, the watchdog included, so it is a limit too.
_V2 = _Layout(("memory.max", "memory.high"), "memory.current", (b"active_file", b"inactive_file", b"slab_reclaimable"))


class Cgroup:
    """One cgroup's memory files. `ceiling` is the host's RAM."""

    def __init__(self, folder: Path, layout: _Layout, ceiling: int, outermost: bool) -> None:
        self._limits = [KernelFile(folder / name) for name in layout.limits]
        self._usage = KernelFile(folder / layout.usage)
        self._stat = KernelFile(folder / "memory.stat")
        self._reclaimable = layout.reclaimable
        self._ceiling = ceiling
        # A container cannot see its ancestors, but version 1 tells it the lowest of their limits.
        inherited = field(self._stat.read(), b"hierarchical_memory_limit") if outermost else None
        self._inherited = inherited if inherited is not None and inherited < self._own_limit() else ceiling

    def size(self) -> int | None:
        """The limit, or None if there is none or the host would run out first."""
        size = min(self._own_limit(), self._inherited)
        return size if size < self._ceiling else None

    def measure(self, size: int) -> Limit:
        usage = _number(self._usage) or 0
        stat = self._stat.read()
        used = usage - sum(field(stat, name) or 0 for name in self._reclaimable)
        return Limit(size, max(0, size - max(0, used)))

    def close(self) -> None:
        for file in (*self._limits, self._usage, self._stat):
            file.close()

    def _own_limit(self) -> int:
        return min((size for size in map(_number, self._limits) if size is not None), default=self._ceiling)


def open_cgroups(root: Path, total: int) -> list[Cgroup]:
    """This process's memory cgroup and each visible ancestor, on a host with `total` bytes of RAM."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
        mounts = (root / "proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return []
    paths = {
        controller: PurePosixPath(path)
        for _, controllers, path in (line.split(":", 2) for line in memberships)
        for controller in controllers.split(",")
    }
    # Where both versions are mounted, a controller listed under version 1 is absent from version 2.
    layout, path = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get(""))
    for line in mounts if path else ():
        before, _, after = line.partition(" - ")
        kind, *_, options = after.split()
        if (kind == "cgroup" and "memory" in options.split(",")) if layout is _V1 else kind == "cgroup2":
            subtree, mount_point = map(_unescape, before.split()[3:5])
            if path and path.is_relative_to(subtree) and ".." not in path.parts:
                inner = path.relative_to(subtree)
                top = root / mount_point.lstrip("/")
                return [Cgroup(top / part, layout, total, not part.parts) for part in (inner, *inner.parents)]
    return []


def _number(file: KernelFile) -> int | None:
    text = file.read().strip()
    return int(text) if text.isdigit() else None


def _unescape(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text)
