"""Changes one setting of a service where its file has it, in the way that the file writes such things."""

import re
import shlex
from dataclasses import dataclass
from itertools import pairwise, takewhile

import yaml

from autotune.engine.command import CHECKPOINT, UNSET, Flag, Value, is_variable, parse_value
from autotune.engine.shell import OPERATOR, TOKEN
from autotune.engine.spelling import flag_name
from autotune.manifest.document import Document, Node
from autotune.manifest.service import Service


@dataclass(frozen=True)
class _Word:
    """An item of a list, or a stretch of a scalar that holds shell text."""

    text: str
    node: Node
    span: range | None = None
    gap: str = " "
    """What stands before it in the file."""

    @property
    def is_flag(self) -> bool:
        return bool(re.match(r"--?[A-Za-z]", self.text))

    def rewritten(self, text: str) -> Document:
        if self.span is None:
            return self.node.set(text)
        return self.node.spliced(self.span.start, self.span.stop, self.node.escaped(shlex.quote(text)))

    def removed(self) -> Document:
        if self.span is None:
            return self.node.remove()
        return self.node.spliced(self.span.start - len(self.gap), self.span.stop, "")


def edit_towards(service: Service, name: str, value: Value, old: Value | None) -> Document | None:
    """One edit, after which the file must be read again. None if the setting has no place that could be edited."""
    if is_variable(name):
        return _variable(service.env, name, value)
    words = [word for place in service.flag_places for word in _words(place)]
    if name == CHECKPOINT:
        return _model(service, words, str(value), str(old))
    own = [at for at, word in enumerate(words) if word.is_flag and _subject(word) == name]
    if own:
        return _present(words, own[-1], name, value, has_value=not isinstance(old, bool))
    if (key := service.flag_keys.get(name)) is not None and (key or value != UNSET):
        return key.remove() if value == UNSET else key.set(parse_value(value) if isinstance(value, str) else value)
    return (
        _added(service.flag_places[-1], words, Flag.of(name, value)) if value != UNSET and service.flag_places else None
    )


def _subject(word: _Word) -> str:
    return flag_name(word.text.partition("=")[0]).removeprefix("no-")


def _present(words: list[_Word], at: int, name: str, value: Value, has_value: bool) -> Document:
    flag, (spelling, assigns, _) = words[at], words[at].text.partition("=")
    following = words[at + 1] if has_value and not assigns and at + 1 < len(words) else None
    if value == UNSET and following and flag.span and following.span:
        return _Word("", flag.node, range(flag.span.start, following.span.stop), flag.gap).removed()
    if value == UNSET and following:
        # Alone, the flag is a switch, and the next edit removes that.
        return following.removed()
    if value == UNSET:
        return flag.removed()
    if isinstance(value, bool):
        return flag.rewritten(Flag.of(name, value).words[0])
    return following.rewritten(str(value)) if following else flag.rewritten(f"{spelling}={value}")


def _added(place: Node, words: list[_Word], flag: Flag) -> Document:
    flags = [word for word in words if word.is_flag]
    assigned = sum("=" in word.text for word in flags)
    apart = sum(word.is_flag and "=" not in word.text and not after.is_flag for word, after in pairwise(words))
    new = ["=".join(flag.words)] if assigned > apart else list(flag.words)
    if not (own := [word for word in words if word.node == place and word.span]):
        return place.append(new)
    gap = next((word.gap for word in reversed(own) if word.is_flag and word.gap), " ")
    end = max(word.span.stop for word in own if word.span)
    return place.spliced(end, end, gap + place.escaped(shlex.join(new)))


def _model(service: Service, words: list[_Word], new: str, old: str) -> Document | None:
    if (place := service.model_place) and place.text.removeprefix("hf://").partition(":")[0] == old:
        return place.set("hf://" * place.text.startswith("hf://") + new)
    word = next((each for each in words if each.text.removeprefix("--model=") == old), None)
    return word.rewritten(word.text.removesuffix(old) + new) if word else None


def _variable(env: Node, name: str, value: Value) -> Document | None:
    entry = next((each for each in reversed(env.items) if each["name"].text == name), None)
    if not entry:
        return None if value == UNSET else env.append([{"name": name, "value": str(value)}])
    return entry.remove() if value == UNSET or entry["valueFrom"] else entry["value"].set(str(value))


def _words(place: Node) -> list[_Word]:
    if not isinstance(place.raw, yaml.ScalarNode):
        return [_Word(each.text, each) for each in place.items]
    source, words = place.document.text, list[_Word]()
    cursor = source.find("\n", place.start) if place.raw.style in ("|", ">") else place.start
    for token in (each.removesuffix("\\\n") for each in TOKEN.findall(place.text)):
        if not token.strip("\\\n"):
            continue
        if (start := source.find(written := place.escaped(token), cursor, place.end)) < 0:
            return []
        gap, cursor = source[cursor:start] * bool(words), start + len(written)
        text = token if token.startswith("#") else "".join(shlex.split(token))
        words.append(_Word(text, place, range(start, cursor), gap))
    first = next((at for at, word in enumerate(words) if word.text.endswith(("serve", "api_server"))), 0)
    command = takewhile(lambda word: not re.fullmatch(OPERATOR, word.text), words[first:])
    return [word for word in command if not word.text.startswith("#")]
