"""The kinds of row that autotune reads, one module each."""

from autotune.workload.formats import (
    alpaca,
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

FORMATS = tuple(
    module.FORMAT
    for module in (
        recording,
        batch,
        litellm,
        chat,
        sharegpt,
        mtbench,
        alpaca,
        plain,
        mooncake,
        azure,
        burstgpt,
        lengths,
    )
)
"""A row has the first format that it matches, so those with more telling fields come first."""
