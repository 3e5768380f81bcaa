"""The one decoder."""

import pytest

from trampoline.protocol import messages as m


def test_a_message_comes_back_as_it_was_sent():
    message = m.RankEnded(3, m.End("exception", 1, "d\u00e9tail\n\udcff"), {"torch": 1.5})
    assert m.decode(m.encode(message)) == message


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"7",
        b"[" * 100_000,
        b'{"type": "Unknown"}',
        b'{"type": "Stop", "status": 1}',
        b'{"type": "Stop", "status": "1", "delay": 0}',
        b'{"type": "RankEnded", "rank": 0, "end": {"kind": "other"}}',
    ],
    ids=range(7),
)
def test_anything_else_is_refused(line):
    with pytest.raises(ValueError):
        m.decode(line)
