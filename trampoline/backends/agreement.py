"""The step before each collective, in which the ranks wait for each other and compare their calls.

MPI answers calls that differ with wrong data or a hang. And since only this step waits for a late rank,
the collective itself can be a blocking call, which is MPI's fastest.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

from .base import BadCall
from .polling import wait_until

_BYTES = 192
_TAG = 1
_FAULT = b"!"
_REFUSAL_WAIT = 10.0


def header(description: str) -> bytes:
    text = description.encode(errors="replace")
    return text.ljust(_BYTES) if len(text) <= _BYTES else text[: _BYTES - 12] + b"... %08x" % zlib.crc32(text)


class Agreement:
    """A dissemination barrier: after log2(size) rounds, each rank has heard from all, directly or through others."""

    def __init__(self, module: Any, comm: Any, timeout: Callable[[], float]) -> None:
        self.is_due = False  # the other ranks still expect this one's header
        self.broken = ""  # why the ranks are out of step for good
        self._rank, self._size, self._timeout = comm.rank, comm.size, timeout
        self._own, self._theirs = bytearray(_BYTES), bytearray(_BYTES)
        self._start = module.Prequest.Startall
        self._rounds = []
        for distance in (1 << power for power in range((comm.size - 1).bit_length())):
            source, target = (comm.rank - distance) % comm.size, (comm.rank + distance) % comm.size
            pair = [comm.Recv_init(self._theirs, source, _TAG), comm.Send_init(self._own, target, _TAG)]
            self._rounds.append((source, pair, partial(module.Request.Testall, pair)))

    def reach(self, call: bytes, timeout: Callable[[], float] | None = None) -> None:
        """Returns once all ranks have made this same call, and raises on every rank if any has not."""
        self.is_due = False
        if self.broken:
            raise RuntimeError(f"this group can no longer be used, since earlier {self.broken}")
        own, theirs = self._own, self._theirs
        own[:] = call
        for source, pair, test in self._rounds:
            self.broken = "a collective was interrupted"
            self._start(pair)
            if not (test() or test() or test() or wait_until(test, timeout or self._timeout)):
                self.broken = f"{_text(call)} did not complete within {self._timeout():g} s"
                raise RuntimeError(f"{self.broken}: a rank has not called it")
            self.broken = ""
            if theirs != own and not own.startswith(_FAULT):
                both = f"!different collectives: {_text(call)} on rank {self._rank}, {_text(theirs)} on rank {source}"
                own[:] = theirs if theirs.startswith(_FAULT) else header(both)
        if own != call:
            raise BadCall(f"ranks called {_text(own[1:])}")

    def refuse(self, error: Exception) -> None:
        """Have the other ranks raise too, where this one cannot make its call."""
        try:
            self.reach(
                header(f"!a collective that is wrong on rank {self._rank}: {error}"),
                lambda: min(_REFUSAL_WAIT, self._timeout()),
            )
        except RuntimeError:
            self.broken = self.broken and f"a call was wrong ({error})"

    def free(self) -> None:
        for _, pair, _ in self._rounds:
            for request in pair:
                request.Free()


def _text(call: bytes | bytearray) -> str:
    return call.decode(errors="replace").rstrip()
