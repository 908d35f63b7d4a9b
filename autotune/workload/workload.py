"""A workload that has been read: a few numbers for each request, and the way back to its content."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.workload import containers, sampling
from autotune.workload.parser import Parser
from autotune.workload.prefixes import Prefixes, latest
from autotune.workload.request import ReadOptions, Request, Skipped
from autotune.workload.row import Broken, NoRequest


@dataclass(frozen=True, eq=False, kw_only=True)
class Workload:
    """The arrays hold one entry for each request, in the file's order."""

    path: Path
    options: ReadOptions
    format: str
    container: str
    """How the rows are stored, such as `JSON Lines`."""
    unit: str
    """What `lines` counts: `line`, or `row` where the file has no lines."""
    synthetic: bool
    """Whether there are requests with lengths in place of text."""
    outputs_estimated: bool
    """Whether some output lengths are estimates from the text of an answer."""
    model: str | None
    """The model that most rows name."""
    digest: str
    skipped: list[Skipped] = field(repr=False)
    lines: NDArray[np.int64] = field(repr=False)
    sizes: NDArray[np.int64] = field(repr=False)
    output_tokens: NDArray[np.int64] = field(repr=False)
    """-1 where unknown."""
    arrivals: NDArray[np.float64] | None = field(repr=False)
    _ordinals: NDArray[np.uint32] = field(repr=False)
    _checksums: NDArray[np.uint32] = field(repr=False)
    _prefixes: Prefixes = field(repr=False)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def timed(self) -> bool:
        return self.arrivals is not None

    @property
    def span_s(self) -> float | None:
        return None if self.arrivals is None else float(self.arrivals.max())

    def prefix_sharing(self, indices: Iterable[int] | None = None) -> float:
        """The share of prompt tokens that repeat another prompt's start, in all requests or in these."""
        chosen = np.arange(len(self)) if indices is None else np.fromiter(indices, np.int64)
        return self._prefixes.sharing(chosen, self.sizes)

    def kin(self, indices: Iterable[int]) -> dict[int, int]:
        """For each of these requests, one that stands for all those whose prompts begin like its own."""
        members, starts = self._prefixes.families(np.unique(np.fromiter(indices, np.int64)))
        return dict(zip(members.tolist(), members[latest(starts)].tolist(), strict=True))

    def longest(self, n: int) -> list[Request]:
        return self.fetch(np.argsort(-self.sizes, kind="stable")[: max(n, 0)])

    def sample(self, n: int, seed: int, *, exclude: Collection[int] = ()) -> list[Request]:
        """Up to `n` different requests that stand for the workload, leaving out the indices in `exclude`."""
        free = np.ones(len(self), bool)
        free[list(exclude)] = False
        n = min(n, int(free.sum()))
        if n <= 0:
            return []
        rng = np.random.default_rng(seed % 2**64)
        if self.arrivals is None:
            pool = np.flatnonzero(free)
            return self.fetch(sampling.stratified(pool, n, self.sizes, self.output_tokens, self._prefixes, rng))
        indices, arrivals = sampling.window(free, n, self.arrivals, self.sizes, self.output_tokens, rng)
        return [
            replace(request, arrival=float(arrival))
            for request, arrival in zip(self.fetch(indices), arrivals, strict=True)
        ]

    def fetch(self, indices: Iterable[int]) -> list[Request]:
        """Reads these requests from the file again, and checks that they are what they were."""
        order = [range(len(self))[index] for index in indices]
        wanted = {int(self._ordinals[index]): index for index in order}
        found: dict[int, Request] = {}
        parser = Parser(self.options)
        with containers.open_rows(self.path, self.options, parser.knows) as rows:
            for ordinal, (_, raw) in enumerate(rows.records):
                if len(found) == len(wanted):
                    break
                if (index := wanted.get(ordinal)) is None:
                    continue
                try:
                    parsed = parser.parse(raw)
                except (Broken, NoRequest):
                    break
                if parsed.checksum != self._checksums[index]:
                    break
                arrival = None if self.arrivals is None else float(self.arrivals[index])
                found[index] = parsed.request(int(self.lines[index]), index, arrival)
        if len(found) < len(wanted):
            raise InputError(
                f"{self.path} has changed since it was read.",
                "Run the command again, on a copy if something else rewrites the file.",
            )
        return [found[index] for index in order]
