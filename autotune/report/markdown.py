"""A study's verdict as the text of a pull request."""

import re
from collections.abc import Sequence

from autotune.core.study import Study
from autotune.report.bottleneck import bottleneck
from autotune.report.html import opening, tables
from autotune.report.text.capacity import about_fleet
from autotune.report.text.verdict import explain
from autotune.units import count
from autotune.verdict.judge import judge

START = "<!-- autotune report -->"
# GitHub also acts on @name, #1 and $math$.
_MARKUP = re.compile(r"[\\*_\[\]<>&~$!`|]|(?<=[@#])")
_CODE = re.compile(r"(`[^`|\n]+`)")


def pull_request(study: Study) -> str:
    verdict, words, spec = judge(study), explain(study), study.spec
    parts = [START, f"**{_text(words.headline)}**"]
    if verdict:
        figures = [(label, theirs, ours) for label, ours, theirs in opening.key_figures(study, verdict)]
        parts += [_table(("", "Before", "After"), figures), _text(opening.sources(study, verdict))]
        # What kept the tuning host safe is no part of a change to the service.
        changed = [row for row in opening.changed(study, verdict).rows if not row[2].startswith("for safety")]
        parts += _section("What changes", _table(("Setting", "Value", "What it is worth"), changed))
    shown = about_fleet(study, verdict) if verdict else []
    evidence = [line for line in words.details if line not in shown]
    evidence += [bottleneck(study, verdict.winner).line] if verdict else []
    rounds = tables.rounds(study, verdict.confirmation if verdict else None)
    parts += _section("Evidence", _list(evidence), _table([name for name, _ in rounds.columns], rounds.rows))
    spare = ["The count of servers has no spare."] * bool(spec.objective.target_rate)
    # The whole command would name this host's store.
    notes = [note + " `autotune confirm`" * note.endswith(":") for note in words.notes]
    parts += _section("Caveats", _list([*notes, *spare]))
    method = (
        f"Measured by autotune with vLLM {spec.engine_version} on {spec.hardware}, in "
        f"{count(len(study.trials), 'trial')} on a workload of {count(spec.workload.requests, 'request')}."
    )
    return "\n\n".join(filter(None, [*parts, _text(method)])) + "\n"


def _section(title: str, *parts: str) -> list[str]:
    return [f"### {title}", *parts] if any(parts) else []


def _list(lines: Sequence[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [map(_text, headings), ["---"] * len(headings), *(map(_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) if rows else ""


def _text(text: str) -> str:
    """Code spans are ours, and all else stays text."""
    pieces = _CODE.split(" ".join(text.split()))
    return "".join(
        piece if at % 2 else _MARKUP.sub(lambda match: f"\\{match[0]}" if match[0] else "\u200b", piece)
        for at, piece in enumerate(pieces)
    )
