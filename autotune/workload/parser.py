"""From one stored row to its requests, whatever its format."""

from collections.abc import Iterable
from dataclasses import replace

from autotune.errors import InputError
from autotune.workload import file_types, jsontext, providers
from autotune.workload.fields import content, failures, filling, guesses, paths, roles, settings, usage
from autotune.workload.fields.unused import Unused
from autotune.workload.file_types.records import Raw
from autotune.workload.formats import FORMATS, TRACES, azure, batch, burstgpt, litellm, plain, recording
from autotune.workload.parsed import Parsed, parsed
from autotune.workload.parts import AS_LENGTHS, UnknownPart
from autotune.workload.request import ReadOptions
from autotune.workload.row import Broken, Draft, Format, NoRequest, Row, describe, listing, quote
from autotune.workload.sessions import conversation
from autotune.workload.sessions.marks import FINE_BLOCK_TOKENS, block_ids, message_marks
from autotune.workload.times import IGNORE
from autotune.workload.wording import Wording

_CALLS = (recording.FORMAT, batch.FORMAT, litellm.FORMAT)
"""Formats that hold a call's settings apart from their own fields."""
_BARE = (recording.FORMAT, azure.FORMAT, burstgpt.FORMAT)
"""Formats whose counts need no other field to be understood."""
_EXTENDS = "The sessions have lengths but no `hash_ids`, so each turn is taken to begin with the prompt before it."


class Parser:
    def __init__(self, options: ReadOptions, *, by_turn: bool = False, numbered: bool = False) -> None:
        """With `by_turn`, a conversation gives a request for each of its turns. If `numbered`, `n` counts the rows."""
        self.by_turn, self.numbered = by_turn, numbered
        self._given = roles.read_option(options.fields)
        self.wants_sessions = True if options.sessions is None and "session" in self._given else options.sessions
        self.unseen = dict(self._given)
        """The sources that --field names and no row has had yet."""
        self._wording, self._with_failed = Wording(options), options.with_failed
        self._template = self._wording.template
        has_escapes = self._template and self._template.text != options.template
        self._as_typed = Wording(options, as_typed=True) if has_escapes else None
        """The digest takes the template as it was typed, which is how stored studies know their workload."""
        in_template = self._template.names if self._template else []
        self._named = (*in_template, *(source.path for source in self._given.values()))
        """The fields that the options name, which play no other role."""
        self._is_mapped = bool(self._template or roles.content_role(self._given))
        wants_times = (options.time_unit or "").lower() != IGNORE
        self.unused = Unused(self._given, in_template, wants_times=wants_times, wants_sessions=self.wants_sessions)
        name = (options.format or "").lower()
        self._forced = next((format for format in FORMATS if format.name == name), None)
        if name and not self._forced and name not in file_types.NAMES:
            names = ", ".join([*(format.name for format in FORMATS), *file_types.NAMES])
            raise InputError(f"--format is {quote(options.format)}.", f"Use one of: {names}.")
        self._formats: dict[tuple[str, ...], Format | None] = {}
        self._last: Format | None = None

    def knows(self, names: Iterable[str]) -> bool:
        """Whether a table with these columns holds requests."""
        row = Row(dict.fromkeys(names, "?"))
        if role := roles.content_role(self._given):
            path = self._given[role].path
            return row.has(path, path.partition(".")[0]) or bool(self._detect(row))
        if self._detect(row):
            return True
        return (
            row.has(*self._template.names)
            if self._template
            else bool(guesses.count_path(tuple(row.fields), "input_tokens"))
        )

    def parse(self, raw: Raw, ordinal: int = 0) -> list[Parsed]:
        """The requests of the row at this place in the file. Only a session or a conversation has several."""
        row = row_of(raw, in_recording=self._last is recording.FORMAT)
        is_recorded = row.has("recorded_at")
        row = row if is_recorded else providers.convert(row, self._named, is_mapped=self._is_mapped)
        if self.unseen:
            self.unseen = {r: s for r, s in self.unseen.items() if paths.look_up(row, s.path) is paths.MISSING}
        shape = paths.shape(row.fields)
        is_judged = not is_recorded and (not self._with_failed or "status" in self._given)
        doubts = failures.require_success(row, shape, self._given, self._named) if is_judged else ()
        format, sources, found = self._read(row, shape)
        if isinstance(found, list):
            found[0] = self._wording.applied(found[0], row)
            return [parsed(format, draft, ordinal) for draft in found]
        found.notices += doubts
        filling.fill(found, row, sources)
        unsure = [] if format in _CALLS else settings.add(found, row, self._named, numbered=self.numbered)
        counts = None if format in _BARE else usage.apply(found, row, shape, sources, links=bool(self.wants_sessions))
        turns = self._turns(format, self._wording.applied(found, row), ordinal)
        if self._as_typed:
            typed = self._turns(format, self._as_typed.applied(found, row), ordinal)
            turns = [replace(turn, content=twin.content) for turn, twin in zip(turns, typed, strict=True)]
        if format is not recording.FORMAT:
            self.unused.note(unsure)
            self.unused.look(row, shape, sources, found, turns[-1].size, counts)
        return turns

    def _turns(self, format: Format, draft: Draft, ordinal: int) -> list[Parsed]:
        if self.wants_sessions and not self.by_turn:
            _prepare_for_linking(draft)
        return [parsed(format, turn, ordinal) for turn in (conversation.turns(draft) if self.by_turn else [draft])]

    def _read(self, row: Row, shape: tuple[str, ...]) -> tuple[Format, roles.Sources, Draft | list[Draft]]:
        """The row as it is, or as its length where the log has that but not all that the model read."""
        try:
            format, sources, found = self._read_content(row, shape, self._given)
        except UnknownPart:
            if not (lengths := self._lengths_instead(row, shape)):
                raise
            return lengths
        is_partial = isinstance(found, Draft) and not providers.STORED.isdisjoint(found.left_out)
        return (is_partial and self._lengths_instead(row, shape)) or (format, sources, found)

    def _lengths_instead(self, row: Row, shape: tuple[str, ...]) -> tuple[Format, roles.Sources, Draft] | None:
        path = guesses.count_path(shape, "input_tokens")
        if not path or self._is_mapped or row.has("recorded_at"):
            return None
        format, sources, draft = self._read_content(row, shape, {**self._given, "input_tokens": roles.Source(path)})
        assert isinstance(draft, Draft)
        draft.notices += (AS_LENGTHS,)
        return format, sources, draft

    def _read_content(
        self, row: Row, shape: tuple[str, ...], sources: roles.Sources
    ) -> tuple[Format, roles.Sources, Draft | list[Draft]]:
        """The row as the format that it has, or as the one that fits the field that holds its content."""
        format = None if roles.content_role(sources) else self._format_of(row)
        self._last = format
        if not (self._forced or self._template or roles.content_role(sources)):
            if format is None or (format is litellm.FORMAT and not row.has("messages")):
                sources = guesses.content(row, shape, or_lengths=format is None) | sources
            elif format in TRACES:
                sources = guesses.token_ids(row, shape) | sources
        role = roles.content_role(sources)
        in_prompt = (*self._named, sources[role].path) if role else self._named
        sources = guesses.by_name(shape, in_prompt, is_mapped=role is not None) | sources
        if role:
            format, known = content.rewritten(row, role, sources)
            return format, sources, _read_as(format, known)
        if format is None:
            cause = f"it has no `text`, `prompt` or `messages`; its fields are {listing(row.fields)}"
            raise Broken(cause, content.way_out(row))
        if format is plain.FORMAT and not self._template:
            plain.require_one_text(row)
        try:
            return format, sources, _read_as(format, row)
        except Broken as error:
            raise content.with_cure(error, row) from None

    def _format_of(self, row: Row) -> Format | None:
        if format := self._detect(row):
            # A row of text that only the template can find may state its length too.
            if format in TRACES and self._template and not self._forced and row.has(*self._template.names):
                return plain.FORMAT
            return format
        if self._forced and self._forced is not plain.FORMAT:
            needed = " and ".join(f"`{names[0]}`" for names in self._forced.fields)
            raise Broken(
                f"a {self._forced.name} row needs {needed}, but its fields are {listing(row.fields)}",
                "Correct that row, or drop --format.",
            )
        return plain.FORMAT if self._template else None

    def _detect(self, row: Row) -> Format | None:
        # Tables give every row every column, so those with a value decide first.
        filled = tuple(name for name, value in row.folded.items() if value is not None and value != "")
        return self._match(filled) or self._match(tuple(row.folded))

    def _match(self, names: tuple[str, ...]) -> Format | None:
        if names not in self._formats:
            if len(self._formats) > 256:
                self._formats.clear()
            row = Row(dict.fromkeys(names))
            candidates = [self._forced] if self._forced else FORMATS
            self._formats[names] = next((format for format in candidates if format.matches(row)), None)
        return self._formats[names]


def _read_as(format: Format, row: Row) -> Draft | list[Draft]:
    found = format.read(row)
    if isinstance(found, Draft):
        found.left_out += row.left_out
    return found


def _prepare_for_linking(draft: Draft) -> None:
    """A log's calls are linked by their messages, as a recording's are. Bare lengths share by their session."""
    if draft.messages and draft.time is not None and not draft.marks:
        draft.marks = message_marks(draft.messages)
    elif draft.input_tokens and draft.session and not draft.prefix_blocks:
        draft.prefix_blocks = tuple(block_ids(draft.session, 0, draft.input_tokens))
        draft.block_tokens = FINE_BLOCK_TOKENS
        draft.notices += (_EXTENDS,)


def row_of(raw: Raw, in_recording: bool = False) -> Row:
    if isinstance(raw, Broken | NoRequest):
        raise raw
    if isinstance(raw, dict):
        return Row(raw)
    try:
        value = jsontext.parse(raw)
    except Broken:
        if raw.startswith(recording.LINE_START) or (in_recording and recording.LINE_START.startswith(raw)):
            raise NoRequest("the recording was cut off in this line") from None
        raise
    if isinstance(value, str):
        return Row({"text": value})
    if isinstance(value, list) and value and isinstance(value[0], dict) and Row(value[0]).has("role"):
        return Row({"messages": value})
    if not isinstance(value, dict):
        raise Broken(f"it is {describe(value)}, not a JSON object", 'Write each row like {"text": "..."}.')
    return Row(value)
