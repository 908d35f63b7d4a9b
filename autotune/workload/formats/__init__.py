"""The kinds of row that autotune reads, one module each."""

from autotune.workload.formats import (
    agent,
    alpaca,
    approximate,
    azure,
    batch,
    burstgpt,
    chat,
    lengths,
    litellm,
    mooncake,
    mtbench,
    plain,
    recording,
    sharegpt,
)

_CONTENT = (recording, batch, litellm, chat, sharegpt, mtbench, alpaca, plain)
TRACES = tuple(module.FORMAT for module in (approximate, mooncake, azure, burstgpt, lengths))
FORMATS = (*(module.FORMAT for module in _CONTENT), *TRACES, agent.FORMAT)
"""A row has the first format that it matches, so those with more telling fields come first."""
