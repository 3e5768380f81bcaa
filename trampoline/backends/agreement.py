"""The step before each collective, in which the ranks wait for each other and compare their calls.

MPI answers calls that differ with wrong data or a hang. And since only this step waits for a late rank,
the collective itself can be a blocking call, which is MPI's fastest.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from .base import BadCall
from .polling import QUICK_TESTS, wait_until

_BYTES = 192
_ROOM = 64
_TAG = 1
_FAULT = b"!"
_REFUSAL_WAIT = 10.0


def header(description: str) -> bytes:
    """A call's description in a fixed size. A long one ends in a checksum."""
    text = description.encode(errors="replace")
    return text.ljust(_BYTES) if len(text) <= _BYTES else text[: _BYTES - 12] + b"... %08x" % zlib.crc32(text)


class Agreement:
    """Exchanges the headers. After log2(size) rounds, each rank has heard from all, directly or through others.

    Where the size is a power of two, the rounds are a recursive doubling, and can carry a small sum along.
    """

    def __init__(self, module: Any, comm: Any, timeout: Callable[[], float]) -> None:
        self.is_due = False  # the other ranks still expect this one's header
        self.broken = ""  # why the ranks are out of step for good
        self.room = _ROOM if comm.size.bit_count() == 1 else 0  # bytes for that sum
        self._rank, self._timeout = comm.rank, timeout
        self._own, self._theirs = bytearray(_BYTES + _ROOM), bytearray(_BYTES + _ROOM)
        self._header = memoryview(self._own)[:_BYTES]
        self._start, self._add, self._view = module.Prequest.Startall, module.SUM.Reduce_local, module.buffer
        self._rounds = []
        for distance in (1 << power for power in range((comm.size - 1).bit_length())):
            source, target = ((comm.rank + step) % comm.size for step in (-distance, distance))
            if self.room:
                source = target = comm.rank ^ distance
            pair = [comm.Recv_init(self._theirs, source, _TAG), comm.Send_init(self._own, target, _TAG)]
            self._rounds.append((source, pair, module.Request.Testall))

    def carrier(self, size: int, datatype: Any) -> tuple[Any, Callable[[], None]]:
        """The place for a summand of up to `room` bytes, and the function that adds a peer's to it."""
        own, theirs = (self._view(buffer)[_BYTES : _BYTES + size] for buffer in (self._own, self._theirs))
        return own, partial(self._add, (theirs, datatype), (own, datatype))

    def reach(self, call: bytes, add: Callable[[], None] | None = None, limit: float | None = None) -> None:
        """Returns once all ranks have made this same call, and raises on every rank if any has not."""
        self.is_due = False
        if self.broken:
            raise RuntimeError(f"this group can no longer be used, since earlier {self.broken}")
        self._header[:] = call
        fault, theirs = b"", self._theirs
        for source, pair, test in self._rounds:
            self._start(pair)
            for _ in QUICK_TESTS:
                if test(pair):
                    break
            else:
                self._wait(partial(test, pair), call, limit)
            if theirs.startswith(call):
                if add:
                    add()
            elif not (fault or call.startswith(_FAULT)):
                both = f"!different collectives: {_text(call)} on rank {self._rank}, {_text(theirs)} on rank {source}"
                self._header[:] = fault = bytes(theirs[:_BYTES]) if theirs.startswith(_FAULT) else header(both)
        if fault:
            raise BadCall(f"ranks called {_text(fault[1:])}")

    def refuse(self, error: Exception) -> None:
        """Have the other ranks raise too, where this one cannot make its call."""
        try:
            self.reach(header(f"!a collective that is wrong on rank {self._rank}: {error}"), None, _REFUSAL_WAIT)
        except RuntimeError:
            self.broken = self.broken and f"a call was wrong ({error})"

    def _wait(self, test: Callable[[], object], call: bytes, limit: float | None) -> None:
        self.broken = "a collective was interrupted"
        if not wait_until(test, partial(min, limit, self._timeout()) if limit else self._timeout):
            self.broken = f"{_text(call)} did not complete within {self._timeout():g} s"
            raise RuntimeError(f"{self.broken}: a rank has not called it")
        self.broken = ""

    def free(self) -> None:
        for _, pair, _ in self._rounds:
            for request in pair:
                request.Free()


def _text(call: bytes | bytearray) -> str:
    return call[:_BYTES].decode(errors="replace").rstrip()
