"""Options, as flags and as variables."""

import pytest

from trampoline.cli import values


@pytest.mark.parametrize("text, seconds", [("90", 90), (" 1.5\r\n", 1.5), ("5m", 300), ("2 H", 7200), ("1e3", 1000)])
def test_times(text, seconds):
    assert values.seconds()(text) == seconds


@pytest.mark.parametrize(
    "text, size", [("8", 8), ("64K", 65536), ("1m", 1 << 20), (" 1.5 MiB", 3 << 19), ("2gb", 1 << 31)]
)
def test_sizes(text, size):
    assert values.SIZE(text) == size
