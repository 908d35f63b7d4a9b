"""Text for traces that hold only lengths."""

import random

from autotune.workload import BLOCK_TOKENS, Request

# Each is one token, with the space before it, in every common tokenizer.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing life child world school state family group country problem hand part "
    "place case week company system program question work number night point home water room area money story "
    "fact month right study book eye job word business side kind head house service friend power hour game "
    "line end member law car city name team idea body back face level office door health person art war "
    "history party result change morning reason research moment air force food land light field road music"
).split()


def filler(request: Request, words: int) -> str:
    """Requests that share their first prefix blocks get the same first words, and others share none."""
    seeds = [f"block {block}" for block in request.prefix_blocks]
    text: list[str] = []
    while len(text) < words:
        block = len(text) // BLOCK_TOKENS
        seed = seeds[block] if block < len(seeds) else f"request {request.index} {block}"
        text += random.Random(seed).choices(_WORDS, k=BLOCK_TOKENS)
    return " ".join(text[:words])


def past_answer(request: Request, tokens: int) -> str:
    """Text to append in place of this many tokens. It is a little short, since the request may fill the context."""
    words = random.Random(f"answer {request.index}").choices(_WORDS, k=max(0, int(0.99 * tokens) - 4))
    return "".join(f" {word}" for word in words)
