"""A workload that has been read: a few numbers for each request, and the way back to its content."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from autotune.errors import InputError
from autotune.workload import file_types, sampling
from autotune.workload.parsed import Parsed
from autotune.workload.parser import Parser, row_of
from autotune.workload.prefixes import Prefixes, latest
from autotune.workload.request import FileRow, ReadOptions, Request, Skipped
from autotune.workload.row import Broken, NoRequest
from autotune.workload.sessions import Sessions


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
    inputs_estimated: bool
    """Whether some input lengths are estimates from text."""
    outputs_estimated: bool
    """Whether some output lengths are estimates from the text of an answer."""
    models: dict[str, int]
    """The number of requests that name each model or adapter, most first."""
    largest_bound: int
    """The largest `max_tokens` of any request, or 0."""
    all_bounded: bool
    cached_tokens: int
    """Prompt tokens that the file itself counts as read from a cache."""
    digest: str
    skipped: list[Skipped] = field(repr=False)
    notices: list[str] = field(repr=False)
    """What the user should know about how the file was read, in whole sentences."""
    unused_fields: list[str] = field(repr=False)
    """Those that look like a length, a time, a session or an image."""
    lines: NDArray[np.int64] = field(repr=False)
    sizes: NDArray[np.int64] = field(repr=False)
    output_tokens: NDArray[np.int64] = field(repr=False)
    """-1 where unknown."""
    arrivals: NDArray[np.float64] | None = field(repr=False)
    """When each request's session starts."""
    sessions: Sessions | None = field(repr=False)
    """None if every request stands alone."""
    _by_turn: bool = field(repr=False)
    _numbered: bool = field(repr=False)
    _ordinals: NDArray[np.uint32] = field(repr=False)
    _checksums: NDArray[np.uint32] = field(repr=False)
    _prefixes: Prefixes = field(repr=False)

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def model(self) -> str | None:
        """The model that most rows name."""
        return next(iter(self.models), None)

    @property
    def timed(self) -> bool:
        return self.arrivals is not None

    @property
    def span_s(self) -> float | None:
        return None if self.arrivals is None else float(self.arrivals.max())

    @property
    def has_sessions(self) -> bool:
        """Whether some session has more than one turn."""
        return self.sessions is not None

    @property
    def session_count(self) -> int:
        """A lone request counts as one."""
        return len(self.sessions.heads) if self.sessions else len(self)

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
        """The turns of up to `n` sessions that stand for the workload, and have no index in `exclude`."""
        sessions = self.sessions
        heads = sessions.heads if sessions else np.arange(len(self))
        free = np.ones(len(self), bool)
        free[sessions.first[list(exclude)] if sessions else list(exclude)] = False
        free = free[heads]
        n = min(n, int(free.sum()))
        if n <= 0:
            return []
        sizes, outputs = self.sizes, self.output_tokens
        if sessions:
            sizes, outputs = sessions.totals(sizes), sessions.totals(outputs)
        rng = np.random.default_rng(seed % 2**64)
        if self.arrivals is None:
            pool = heads[free]
            return self._turns(sampling.stratified(pool, n, sizes, outputs, self._prefixes, rng))
        chosen, starts = sampling.window(free, n, self.arrivals[heads], sizes[heads], outputs[heads], rng)
        start_of = dict(zip(heads[chosen].tolist(), starts.tolist(), strict=True))
        return [
            replace(request, arrival=start_of[request.index if request.session is None else request.session])
            for request in self._turns(heads[chosen])
        ]

    def _turns(self, heads: NDArray[np.int64]) -> list[Request]:
        return self.fetch(self.sessions.members(heads) if self.sessions else heads)

    def fetch(self, indices: Iterable[int]) -> list[Request]:
        """Reads these requests from the file again, and checks that they are what they were."""
        order = [range(len(self))[index] for index in indices]
        wanted: dict[int, set[int]] = {}
        for index in order:
            wanted.setdefault(int(self._ordinals[index]), set()).add(index)
        found: dict[int, Request] = {}
        parser = Parser(self.options, by_turn=self._by_turn, numbered=self._numbered)
        with file_types.open_rows(self.path, self.options, parser.knows) as rows:
            for ordinal, (_, raw) in enumerate(rows.records):
                if not wanted:
                    break
                if ordinal in wanted:
                    members = wanted.pop(ordinal)
                    with suppress(Broken, NoRequest):
                        found |= self._unchanged(parser.parse(raw, ordinal), ordinal, members)
        if len(found) < len(set(order)):
            raise self._changed()
        return [found[index] for index in order]

    def file_rows(self) -> Iterator[FileRow]:
        """Every row that the file had, those with no request too, read again one at a time."""
        parser = Parser(self.options, by_turn=self._by_turn, numbered=self._numbered)
        index = 0
        with file_types.open_rows(self.path, self.options, parser.knows) as rows:
            for ordinal, (line, raw) in enumerate(islice(rows.records, self.row_count)):
                fields, request, problem = {}, None, ""
                try:
                    fields = row_of(raw).fields
                    request = self._unchanged(parser.parse(fields, ordinal), ordinal, {index}).get(index)
                except (Broken, NoRequest) as error:
                    problem = error.cause if isinstance(error, Broken) else str(error)
                is_expected = index < len(self) and self._ordinals[index] == ordinal
                if bool(request) != is_expected:
                    raise self._changed()
                index += bool(request)
                yield FileRow(ordinal + 1, line, fields, request, problem)
        if index < len(self):
            raise self._changed()

    @property
    def row_count(self) -> int:
        """Where each row is one request, or none."""
        return len(self) + len(self.skipped)

    def _changed(self) -> InputError:
        return InputError(
            f"{self.path} has changed since it was read.",
            "Run the command again, on a copy if something else rewrites the file.",
        )

    def _unchanged(self, turns: list[Parsed], ordinal: int, indices: set[int]) -> dict[int, Request]:
        """Those of a row's requests that are wanted and still have their checksums."""
        requests = {}
        for index, parsed in enumerate(turns, int(np.searchsorted(self._ordinals, np.uint32(ordinal)))):
            if index in indices and index < len(self) and parsed.checksum == self._checksums[index]:
                arrival = None if self.arrivals is None else float(self.arrivals[index])
                request = parsed.request(int(self.lines[index]), index, arrival)
                requests[index] = self.sessions.place(request) if self.sessions else request
        return requests
