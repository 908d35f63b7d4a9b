"""Sizes and durations."""

import pytest

from autotune.errors import InputError
from autotune.units import GIB, MIB, count, format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"), [("8GiB", 8 * GIB), (" 8 g ", 8 * GIB), ("8GB", 8 * 10**9), (".5Gi", 512 * MIB), ("0", 0)]
)
def test_sizes(text, size):
    assert parse_size(text, "--x") == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("250ms", 0.25), ("10 min", 600), ("1h30m", 5400), ("1.5H", 5400)]
)
def test_durations(text, seconds):
    assert parse_duration(text, "--x") == seconds


@pytest.mark.parametrize("parse", [parse_size, parse_duration])
@pytest.mark.parametrize("text", ["", "-1", "1,5G", "7%", "inf", "1h30", pytest.param("9" * 400, id="huge")])
def test_nonsense_is_refused_with_the_option_and_an_example(parse, text):
    with pytest.raises(InputError, match=r"--x is .* Write it like"):
        parse(text, "--x")


def test_a_bare_small_number_is_no_memory_floor():
    with pytest.raises(InputError, match="8GiB"):
        parse_size("8", "--memory-floor")


def test_formats():
    assert [format_size(size) for size in (512 * MIB, 1.5 * GIB)] == ["512 MiB", "1.5 GiB"]
    durations = [format_duration(seconds) for seconds in (0.25, 0.9999, 90, 300, 7200)]
    assert durations == ["250 ms", "1 s", "90 s", "5.0 min", "2.0 h"]
    assert [count(1, "launch"), count(2, "launch"), count(1200, "row")] == ["1 launch", "2 launches", "1,200 rows"]
