"""A tokenizer without a vocabulary: an English word is one token, and a Japanese character two."""

import functools
import re
import zlib

PIECE = re.compile(r" ?[A-Za-z]{1,12}| ?[!-/:-~]|.", re.DOTALL)
VOCABULARY_SIZE = 49_152

# One user message costs 30 tokens more than its text, as with SmolLM2's template.
PREAMBLE = list(range(100, 121))
MESSAGE_START, MESSAGE_END, ANSWER_START = [1, 3, 4], [2, 4], [1, 5, 6, 4]


def encode(text: str) -> list[int]:
    return [token for piece in PIECE.findall(text) for token in _encode_piece(piece)]


def encode_chat(messages: list[dict]) -> list[int]:
    tokens = list(PREAMBLE)
    for message in messages:
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
        tokens += MESSAGE_START + encode(text) + MESSAGE_END
    return tokens + ANSWER_START


@functools.cache
def _encode_piece(piece: str) -> tuple[int, ...]:
    data = piece.encode(errors="replace")
    count = 1 if piece.isascii() else max(1, len(data) - 1)
    return tuple(zlib.crc32(data, part) % VOCABULARY_SIZE for part in range(count))
