"""Takes real memory at a chosen speed, up to a cap, and can log what it sees as it does."""

import argparse
import mmap
import os
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MIB = 2**20
# One huge page: the fastest way to take memory, and a step of well under a millisecond.
CHUNK = 2 * MIB
# No mistake in a test may take more than this.
LARGEST_MIB = 4096

_RECORD = struct.Struct("dqq")


class Record(NamedTuple):
    time: float
    available: int
    # The host's anonymous and shared memory, less what the hog has taken. It moves when others allocate.
    others: int


def command(size: int, **options: object) -> list[str]:
    """The command for a hog of `size` MiB. The options are those of the command line."""
    return [sys.executable, "-I", "-S", __file__, str(size), *(f"--{k}={v}" for k, v in options.items())]


def observe(taken: int = 0) -> Record:
    with Path("/proc/meminfo").open("rb", buffering=0) as file:
        text = file.read(8192)
    available, anonymous, shared = (
        int(text.partition(name)[2].split(None, 1)[0]) * 1024 for name in (b"MemAvailable:", b"AnonPages:", b"Shmem:")
    )
    return Record(time.monotonic(), available, anonymous + shared - taken)


def read_log(path: Path) -> list[Record]:
    """A record for about every millisecond that the hog lived, so the last tells when it was killed."""
    data = path.read_bytes() if path.exists() else b""
    return [Record(*values) for values in _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int, help="MiB to take at most")
    parser.add_argument("--speed", type=float, default=float("inf"), help="MiB a second")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds to wait first")
    parser.add_argument("--hold", type=float, default=1.0, help="seconds to keep it")
    parser.add_argument("--rounds", type=int, default=1, help="times to take it and give it back")
    parser.add_argument("--shared", type=Path, help="take it as this file in /dev/shm")
    parser.add_argument("--cached", type=Path, help="take it as page cache, by reading this new sparse file")
    parser.add_argument("--log", type=Path, default=Path(os.devnull))
    options = parser.parse_args()
    if not 0 < options.size <= LARGEST_MIB:
        parser.error(f"the size must be 1 to {LARGEST_MIB} MiB")
    size = options.size * MIB
    time.sleep(options.delay)
    with options.log.open("wb", buffering=0) as log:
        for _ in range(options.rounds):
            with _map(size, options.shared or options.cached, writable=not options.cached) as memory:
                start, taken, until = time.monotonic(), 0, float("inf")
                while (record := observe(0 if options.cached else taken)).time < until:
                    log.write(_RECORD.pack(*record))
                    if taken == size or taken > (record.time - start) * options.speed * MIB:
                        time.sleep(0.001)
                        continue
                    pages = slice(taken, min(taken + CHUNK, size), mmap.PAGESIZE)
                    if options.cached:
                        any(memory[pages])
                    else:
                        memory[pages] = b"x" * len(range(size)[pages])
                    taken = pages.stop
                    if taken == size:
                        until = time.monotonic() + options.hold


def _map(size: int, path: Path | None, writable: bool) -> mmap.mmap:
    if path is None:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory
    with path.open("x+b") as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ)


if __name__ == "__main__":
    main()
