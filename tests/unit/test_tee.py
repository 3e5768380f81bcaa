"""Prefixed lines."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trampoline.supervisor.output.lines import Lines, Source


def console(*writes):
    """Empty data is the end of a source."""
    lines, sources = Lines(), {name: Source(f"[{name}]".encode()) for name in "ab"}
    return b"".join(lines.format(sources[name], data) if data else lines.finish(sources[name]) for name, data in writes)


@pytest.mark.parametrize(
    "writes, shown",
    [
        ([("a", b"one"), ("b", b"two\n"), ("a", b" half\n")], b"[b]two\n[a]one half\n"),
        ([("a", b"\r 10%"), ("a", b"\r 20%")], b"\r[a] 10%\r[a] 20%"),
        ([("a", b"\r 10%"), ("b", b"line\n"), ("a", b"\r 20%"), ("a", b"\n")], b"\r[a] 10%\n[b]line\n\r[a] 20%\n"),
        ([("a", b"10%\r"), ("a", b"20%\r")], b"[a]10%\r[a]20%\r"),
        ([("a", b"dos\r"), ("a", b"\n\xff\xfe\0\r\n")], b"[a]dos\r\n[a]\xff\xfe\0\r\n"),
        ([("a", b"last"), ("a", b""), ("b", b"")], b"[a]last\n"),
    ],
)
def test_lines_bars_and_bytes(writes, shown):
    assert console(*writes) == shown


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("xy\n", min_size=1).map(str.encode))))
def test_every_line_is_whole_however_it_is_cut(writes):
    shown = console(*writes, ("a", b""), ("b", b"")).splitlines()
    for name in "ab":
        written = b"".join(data for writer, data in writes if writer == name)
        assert [line[3:] for line in shown if line[1:2] == name.encode()] == written.splitlines()
