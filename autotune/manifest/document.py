"""YAML that remembers where each value stands, so that an edit leaves every other byte as it is."""

import copy
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from autotune.errors import InputError

_PLAIN = re.compile(r"[\w./=-][\w./=:@+-]*(?<!:)")
_SLIPS = "Look there, and a line above, for a tab, a no-break space, a Markdown fence, a wrong indent or an open quote."


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.shared: list[range] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias becomes a node of its own, at its own place."""
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        node: Any = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            if not node.end_mark:
                raise RecursionError
            alias = copy.copy(node)
            alias.start_mark, alias.end_mark, alias.flow_style = event.start_mark, event.end_mark, True
            self.shared += [range(each.start_mark.index, each.end_mark.index) for each in (node, alias)]
            return alias
        return node


class Document:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.roots: list[Node] = []
        try:
            # JSON may be indented with tabs, and has none in its strings.
            loader = _Loader(text.replace("\t", " ") if text.lstrip("\ufeff \t\r\n").startswith("{") else text)
            while loader.check_node():
                self.roots.append(Node(self, loader.get_node()))
        except (yaml.YAMLError, RecursionError) as error:
            # The library's own message quotes the line, which may hold a secret.
            line = f", at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
            remedy = "If it is a chart's template, give the output of `helm template`." if "{{" in text else _SLIPS
            raise InputError(f"{path} is not valid YAML{line}.", remedy) from None
        self._shared = loader.shared

    @classmethod
    def read(cls, path: Path) -> "Document":
        """UTF-8's mark is kept, for a patch."""
        try:
            raw = path.read_bytes()
            return cls(path, raw.decode(json.detect_encoding(raw).removesuffix("-sig")))
        except OSError as error:
            remedy = "Name one YAML file, such as the output of `helm template` or `kubectl kustomize`."
            raise InputError(f"Cannot read the manifest {path}: {error.strerror}.", remedy) from None
        except UnicodeError:
            raise InputError(f"The manifest {path} is not UTF-8.", "Save it as UTF-8.") from None

    def edited(self, node: "Node", start: int, end: int, text: str) -> "Document":
        if any(node.start in each for each in self._shared):
            raise InputError(
                f"Line {self.text.count(chr(10), 0, node.start) + 1} of {self.path} is shared through a YAML anchor, "
                "so a patch of it would change more than this service.",
                "Write that part out for this service, or copy the flags from `autotune export`.",
            )
        text = re.sub(r"\r?\n", self.newline, text)
        return Document(self.path, self.text[:start] + text + self.text[end:])


@dataclass(frozen=True)
class Node:
    """A key that is missing gives an empty node, which can be set. Each edit returns a new document."""

    document: Document = field(repr=False)
    raw: Any
    parent: "Node | None" = field(default=None, repr=False)
    key: Any = None
    """In a mapping: its node, or only its name if it is missing."""

    def __bool__(self) -> bool:
        return self.raw is not None and not self.raw.tag.endswith(":null") and bool(self.raw.value)

    def __getitem__(self, path: str) -> "Node":
        """`path` has keys between spaces."""
        name, _, rest = path.partition(" ")
        child = self.entries.get(name, Node(self.document, None, self, name))
        return child[rest] if rest else child

    @property
    def entries(self) -> dict[str, "Node"]:
        pairs = self.raw.value if isinstance(self.raw, yaml.MappingNode) else ()
        own = {key.value: Node(self.document, value, self, key) for key, value in pairs if isinstance(key.value, str)}
        if (base := own.pop("<<", None)) is None:
            return own
        return {key: value for each in reversed(base.items or [base]) for key, value in each.entries.items()} | own

    @property
    def items(self) -> list["Node"]:
        values = self.raw.value if isinstance(self.raw, yaml.SequenceNode) else ()
        return [Node(self.document, each, self) for each in values]

    @property
    def text(self) -> str:
        text = str(self.raw.value) if self and isinstance(self.raw, yaml.ScalarNode) else ""
        # JSON escapes an emoji in two halves, which YAML leaves apart.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    @property
    def is_true(self) -> bool:
        return self.text.lower() in ("true", "yes", "on")

    def number(self, default: int = 0) -> int:
        return int(self.text) if re.fullmatch(r"[0-9]{1,9}", self.text) else default

    @property
    def plain(self) -> Any:
        return yaml.constructor.SafeConstructor().construct_document(self.raw)

    @property
    def start(self) -> int:
        return int(self.raw.start_mark.index)

    @property
    def end(self) -> int:
        """A block's own mark lies beyond the comments and blank lines that follow it."""
        if isinstance(self.raw, yaml.CollectionNode) and not self.raw.flow_style:
            return self._last.end
        return self.start + len(self.document.text[self.start : self.raw.end_mark.index].rstrip())

    def escaped(self, text: str) -> str:
        """As it must be written within this scalar."""
        if self.raw.style == '"':
            return json.dumps(text, ensure_ascii=False)[1:-1]
        return text.replace("'", "''") if self.raw.style == "'" else text

    def spliced(self, start: int, end: int, text: str) -> Document:
        return self.document.edited(self, start, end, text)

    def set(self, value: Any) -> Document:
        if self.raw is not None:
            return self.spliced(self.start, self.end, " " * (self.start == self.end) + self._written(value))
        assert self.parent is not None
        if not isinstance(self.parent.raw, yaml.MappingNode):
            return self.parent.set({self.key: value})
        if self.parent.raw.flow_style:
            return self.parent._in_flow([json.dumps({self.key: value})[1:-1]])
        return self.parent._in_block(yaml.safe_dump({self.key: value}, sort_keys=False, width=10_000))

    def append(self, values: list[Any]) -> Document:
        if not self.items:
            return self.set(values)
        if self.raw.flow_style:
            return self._in_flow([self._last._written(each) for each in values])
        lines = (
            f"- {self._last._written(each)}\n" if isinstance(each, str) else yaml.safe_dump([each], sort_keys=False)
            for each in values
        )
        return self._in_block("".join(lines))

    def remove(self) -> Document:
        assert self.parent is not None
        text, start = self.document.text, self.key.start_mark.index if self.key else self.start
        if not self.parent.raw.flow_style:
            return self.spliced(len(text[: text.rfind("\n", 0, start)].removesuffix("\r")), self._line_end, "")
        if comma := re.match(r"\s*,\s*", text[self.end :]):
            return self.spliced(start, self.end + comma.end(), "")
        return self.spliced(len(text[:start].rstrip().removesuffix(",")), self.end, "")

    @property
    def _last(self) -> "Node":
        last = self.raw.value[-1]
        key, value = last if isinstance(last, tuple) else (None, last)
        return Node(self.document, value, self, key)

    @property
    def _line_end(self) -> int:
        return self.end + len(re.split(r"[\r\n]", self.document.text[self.end :], maxsplit=1)[0])

    @property
    def _before_last(self) -> str:
        """What its last item or key has before it on its line."""
        start = self._last.key.start_mark.index if self._last.key else self._last.start
        return self.document.text[self.document.text.rfind("\n", 0, start) + 1 : start]

    def _written(self, value: Any) -> str:
        """In this node's own style of quotes, where that can hold it."""
        style = getattr(self.raw, "style", '"')
        if not isinstance(value, str):
            return json.dumps(value)
        if not style and _PLAIN.fullmatch(value) and yaml.safe_load(value) == value:
            return value
        is_json = self.document.text.lstrip("\ufeff \r\n").startswith("{")
        if style == "'" or ('"' in value and not is_json):
            return "'" + value.replace("'", "''") + "'"
        return json.dumps(value, ensure_ascii=False)

    def _in_block(self, lines: str) -> Document:
        before = self._before_last
        indent = " " * (len(before) if self._last.key else len(before) - len(before.lstrip()))
        added = "".join(f"\n{indent}{line}" for line in lines.splitlines())
        return self.spliced(self._line_end, self._line_end, added)

    def _in_flow(self, texts: list[str]) -> Document:
        if not self.raw.value:
            return self.spliced(self.end - 1, self.end - 1, ", ".join(texts))
        gap = f"\n{self._before_last}" if self._before_last.isspace() else " "
        return self.spliced(self._last.end, self._last.end, "".join(f",{gap}{each}" for each in texts))
