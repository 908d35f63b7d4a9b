"""What the emulated model says: words that depend on the prompt alone, in SmolLM2's tokens."""

import json
import math
import random
from pathlib import Path

import numpy as np

END = 2
WORDS = (260, 282, 284, 288, 253, 281, 314, 327)


class Answer:
    def __init__(self, prompt, params, median):
        self._seed = hash(tuple(prompt))
        natural = math.ceil(median * random.Random(self._seed).lognormvariate(0, 0.5))
        self.length = max(natural, params.min_tokens)
        self.logprobs = params.logprobs
        self.prompt_tokens = self.prefill = len(prompt)
        self.given = 0

    def resume(self, prefill):
        """After a preemption the output so far is computed again, as a prompt is."""
        self.prefill, self.given = prefill, prefill - self.prompt_tokens

    def next(self):
        self.given += 1
        return END if self.given == self.length + 1 else WORDS[hash((self._seed, self.given)) % len(WORDS)]

    def next_within(self, mask, signs):
        """Under a grammar: words while the answer lasts and they are allowed, then whatever ends it soonest."""
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        word = self.next()
        wishes = (word, END, *signs) if self.given <= self.length else (END, *signs)
        return next((token for token in wishes if allowed[token]), int(allowed.argmax()))


def signs_of(folder):
    """The tokens of single characters, with those that close a JSON value first."""
    vocabulary = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    characters = [*'"}],:{[1', *map(chr, range(33, 127))]
    return [vocabulary[each] for each in characters if each in vocabulary]


def likeliest(token, count):
    """The token, then the `count` likeliest, of which it is the first. Each is half as likely as the one before."""
    ranked = [token, *(word for word in WORDS if word != token), *range(400, 400 + count)][:count]
    return [token, *ranked], [math.log(0.5), *(math.log(0.5) * rank for rank in range(1, count + 1))]
