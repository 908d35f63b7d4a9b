"""Continuous batching for the simulated engine. It shares no code with autotune's own model, and differs from it.

The cache is counted in blocks and holds a state for each sequence, a request takes room chunk by chunk, and the cost
of a step is any function at all.
"""

import heapq
from collections import deque
from dataclasses import dataclass

BLOCK = 64


@dataclass(slots=True)
class Sequence:
    number: int
    prompt: int
    answer: int
    sent: float = 0
    first: float | None = None
    last: float = 0
    to_read: int = 0
    made: int = 0
    """Its output when it last started to decode."""
    since: int = 0
    held: int = 0


@dataclass(frozen=True)
class Batching:
    seqs: int
    tokens: int
    kv_tokens: int
    state_tokens: int = 0
    growth: float = 1
    """The tokens that a step adds to an answer. Answers are then given in steps."""


@dataclass
class Played:
    sequences: list
    times: list
    tokens: list
    states: list
    """At each of the times: the steps so far, the running requests, those in flight, the cache's use, preemptions."""


def play(lengths, dues, in_flight, batching, step_s):
    """`lengths` has a prompt and an answer for each request. `step_s(decodes, context, prefill)` times a step."""
    sequences = [Sequence(number, prompt, answer, to_read=prompt) for number, (prompt, answer) in enumerate(lengths)]
    played, preemptions = Played(sequences, [0.0], [0], [(0, 0, 0, 0, 0)]), 0
    unsent, waiting, reading, decoding = deque(sequences), deque(), deque(), []
    now, step, made, used, context, growth = 0.0, 0, 0, 0, 0, batching.growth
    while unsent or waiting or reading or decoding:
        present = len(waiting) + len(reading) + len(decoding)
        if dues and not present:
            now = max(now, dues[unsent[0].number])
        while unsent and (dues[unsent[0].number] <= now if dues else present < in_flight):
            unsent[0].sent = dues[unsent[0].number] if dues else now
            waiting.append(unsent.popleft())
            present += 1

        while used > batching.kv_tokens and len(decoding) > 1:
            victim = max(decoding, key=lambda entry: entry[1])
            decoding.remove(victim)
            heapq.heapify(decoding)
            sequence = victim[2]
            grown = step - sequence.since
            sequence.made += grown
            used, context = used - sequence.held - grown * growth, context - sequence.prompt - sequence.made * growth
            sequence.to_read = sequence.prompt + round(sequence.made * growth)
            waiting.appendleft(sequence)
            preemptions += 1

        budget = batching.tokens - len(decoding)
        unread = sum(sequence.to_read for sequence in reading)
        while waiting and unread < budget and len(reading) + len(decoding) < batching.seqs:
            room = -(-(waiting[0].to_read + BLOCK) // BLOCK) * BLOCK + batching.state_tokens
            if used + room > batching.kv_tokens and (reading or decoding):
                break
            waiting[0].held, used, unread = room, used + room, unread + waiting[0].to_read
            reading.append(waiting.popleft())
        prefill = max(0, min(budget, unread))

        steps = decoding[0][0] - step if decoding else 10**9
        if prefill:
            steps = min(steps, max(1, reading[0].to_read // prefill))
        if len(decoding) > 1:
            steps = min(steps, int(max(0, batching.kv_tokens - used) / len(decoding) / growth) + 1)
        if dues and unsent and not waiting:
            until = dues[unsent[0].number] - now
            steps = min(steps, int(until / step_s(len(decoding), context, prefill)) + 1)
        now += steps * step_s(len(decoding), context + growth * len(decoding) * (steps - 1) / 2, prefill)
        grown = steps * len(decoding)
        step, made, used, context = step + steps, made + grown, used + grown * growth, context + grown * growth
        played.states.append(
            (step, len(reading) + len(decoding), present, min(1, used / batching.kv_tokens), preemptions)
        )

        read = steps * prefill
        while reading and read >= reading[0].to_read:
            sequence = reading.popleft()
            read, made = read - sequence.to_read, made + 1
            sequence.made, sequence.since = sequence.made + 1, step
            sequence.first = now if sequence.first is None else sequence.first
            context += sequence.prompt + sequence.made * growth
            heapq.heappush(decoding, (step + sequence.answer - sequence.made, sequence.number, sequence))
        if reading:
            reading[0].to_read -= read
        while decoding and decoding[0][0] <= step:
            sequence = heapq.heappop(decoding)[2]
            sequence.last = now
            used -= sequence.held + (step - sequence.since) * growth
            context -= sequence.prompt + sequence.answer * growth
        played.times.append(now)
        played.tokens.append(made)
    return played
