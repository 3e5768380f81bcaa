"""`os.closerange`: gloo and MPI abort once their descriptors are closed, and the program never opened those."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ...system.processes import open_files

_real = os.closerange
_spared: dict[int, dict[int, str]] = {}  # by pid, so that a forked child spares none


@contextmanager
def sparing_new_descriptors(*more: int | None) -> Iterator[None]:
    """`os.closerange` will pass over the descriptors that are opened in this context, and over `more`."""
    before = open_files().keys() - set(more)
    yield
    if ours := {fd: file for fd, file in open_files().items() if fd not in before}:
        _spared.setdefault(os.getpid(), {}).update(ours)
        os.closerange = _closerange


def _closerange(low: int, high: int, /) -> None:
    ours = _spared.get(os.getpid(), {})
    for fd, file in sorted(open_files().items()) if ours else ():
        if low <= fd < high and ours.get(fd) == file:
            _real(low, fd)
            low = fd + 1
    _real(low, high)
