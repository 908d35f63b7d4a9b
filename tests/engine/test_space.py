"""The values that `--tune` names, and the default ones."""

import pytest

from autotune import InputError
from autotune.engine.flags import FlagSpec
from autotune.engine.live import SEQS, TOKENS
from autotune.engine.space import default_space, parse_space

FLAGS = dict.fromkeys(
    [SEQS, TOKENS, "gpu-memory-utilization", "enable-prefix-caching", "no-enable-prefix-caching", "compilation-config"],
    FlagSpec(),
)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("max_num_seqs=64,4,16,4", (4, 16, 64)),
        ("--max-num-batched-tokens=300..2K", (300, 512, 1024, 2048)),
        ("max-num-seqs=2..5", (2, 3, 4, 5)),
        ("gpu-memory-utilization=0.5..0.9", (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9)),
        ("enable-prefix-caching=true,False", (True, False)),
        ('compilation-config={"a":[1,2]},{"a":[3]}', ('{"a":[1,2]}', '{"a":[3]}')),
    ],
)
def test_values_and_ranges(text, values):
    assert list(parse_space([text], FLAGS).values()) == [values]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-len=1024,2048", "never tuned"),
        ("swap-space=4,8", "kv-offloading-size"),
        ("max-num-seq=4", "Did you mean --max-num-seqs"),
        ("max-num-seqs", "no values"),
        ("max-num-seqs=9..2", "not a range"),
        ("max-num-seqs=4,,8", "empty value"),
        ("max-num-seqs=0,8", "whole number"),
        ("max-num-seqs=true", "max-num-seqs"),
    ],
)
def test_a_bad_space_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        parse_space([text], FLAGS | {SEQS: FlagSpec("one")})


def test_the_default_space_follows_the_workload_and_the_cache():
    roomy, tight = default_space((16, 256), 4000, 10_000), default_space((16, 256), 40, 20)
    assert (max(roomy[SEQS]), max(roomy[TOKENS])) == (256, 32768)
    assert (max(tight[SEQS]), max(tight[TOKENS])) == (32, 1024)
