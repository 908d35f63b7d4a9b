"""The one pass over a workload file."""

import hashlib
import sys
from array import array
from collections import Counter
from pathlib import Path

import numpy as np

from autotune.errors import InputError
from autotune.units import count
from autotune.workload import containers, messages
from autotune.workload.containers.records import Rows, located
from autotune.workload.parser import Parsed, Parser
from autotune.workload.prefixes import Prefixes
from autotune.workload.request import ReadOptions, Skipped
from autotune.workload.row import Broken, NoRequest, Unreadable
from autotune.workload.times import Clock
from autotune.workload.workload import Workload

_DEFAULTS = ReadOptions()
_HOPELESS = 1000
"""A file that starts with this many broken rows and no request is not worth reading to its end."""


def read_workload(path: Path, options: ReadOptions = _DEFAULTS, *, strict: bool = True) -> Workload:
    """Reads a workload of any format. Unless `strict`, broken rows are listed as skipped, not refused."""
    parser = Parser(options)
    tally = _Tally(Clock(options.time_unit))
    first_error: InputError | None = None
    broken = 0
    with containers.open_rows(path, options, parser.knows) as rows:
        for ordinal, (line, raw) in enumerate(rows.records):
            try:
                tally.add(parser.parse(raw), line, ordinal)
            except NoRequest as reason:
                tally.skipped.append(Skipped(line, sys.intern(str(reason))))
            except Broken as error:
                if strict or isinstance(error, Unreadable):
                    raise located(path, error, line, rows.unit) from None
                first_error = first_error or located(path, error, line, rows.unit)
                tally.skipped.append(Skipped(line, sys.intern(error.cause)))
                broken += 1
                if broken == _HOPELESS and not tally.lines:
                    break
    if not tally.lines:
        raise first_error or _nothing_to_send(path, tally.skipped, rows.unit)
    try:
        return tally.workload(path, options, rows)
    except Unreadable as error:
        raise located(path, error) from None


def _nothing_to_send(path: Path, skipped: list[Skipped], unit: str) -> InputError:
    cause = f"{path} holds no requests"
    if skipped:
        cause += f": {count(len(skipped), 'row')} skipped, {unit} {skipped[0].line} because {skipped[0].reason}"
    return InputError(f"{cause}.", 'Give it one request a line, such as {"text": "Hello"}.')


class _Tally:
    """What is kept of the requests as they stream past."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.skipped: list[Skipped] = []
        self.lines, self.sizes, self.outputs = array("q"), array("q"), array("q")
        self.ordinals, self.checksums = array("I"), array("I")
        self.prefixes = Prefixes()
        self.digest = hashlib.sha256()
        self.formats: set[str] = set()
        self.models: Counter[str] = Counter()
        self.synthetic = self.outputs_estimated = False

    def add(self, parsed: Parsed, line: int, ordinal: int) -> None:
        draft = parsed.draft
        self.clock.add(draft.time, draft.time_unit)
        self.lines.append(line)
        self.sizes.append(parsed.size)
        self.outputs.append(parsed.output_tokens or -1)
        self.ordinals.append(ordinal)
        self.checksums.append(parsed.checksum)
        self.digest.update(parsed.content)
        self.formats.add(parsed.format)
        if draft.model and (len(self.models) < 1000 or draft.model in self.models):
            self.models[draft.model] += 1
        if parsed.output_tokens and draft.output_tokens is None:
            self.outputs_estimated = True
        if draft.messages is not None:
            self.prefixes.add_text("".join(messages.pieces(draft.messages, draft.params.get("tools"))).encode())
        elif draft.prompt is not None:
            self.prefixes.add_text(draft.prompt.encode())
        else:
            self.prefixes.add_blocks(draft.prefix_blocks)
            self.synthetic = True

    def workload(self, path: Path, options: ReadOptions, rows: Rows) -> Workload:
        arrivals = self.clock.arrivals()
        if arrivals is not None:
            self.digest.update(arrivals.astype("<f8").tobytes())
        return Workload(
            path=path,
            options=options,
            format="+".join(sorted(self.formats)),
            container=rows.container,
            unit=rows.unit,
            synthetic=self.synthetic,
            outputs_estimated=self.outputs_estimated,
            model=self.models.most_common(1)[0][0] if self.models else None,
            digest=self.digest.hexdigest(),
            skipped=self.skipped,
            lines=np.frombuffer(self.lines, np.int64),
            sizes=np.frombuffer(self.sizes, np.int64),
            output_tokens=np.frombuffer(self.outputs, np.int64),
            arrivals=arrivals,
            _ordinals=np.frombuffer(self.ordinals, np.uint32),
            _checksums=np.frombuffer(self.checksums, np.uint32),
            _prefixes=self.prefixes,
        )
