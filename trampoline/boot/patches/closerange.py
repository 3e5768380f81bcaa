"""`os.closerange`: gloo and MPI abort once their descriptors are closed, and the program never opened those."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def sparing_new_descriptors(*more: int | None) -> Iterator[None]:
    before = _open_files().keys() - set(more)
    yield
    ours, pid, real = {fd: file for fd, file in _open_files().items() if fd not in before}, os.getpid(), os.closerange

    def closerange(low: int, high: int, /) -> None:
        for fd, file in sorted(_open_files().items()) if os.getpid() == pid else ():
            if low <= fd < high and ours.get(fd) == file:
                real(low, fd)
                low = fd + 1
        real(low, high)

    if ours:
        os.closerange = closerange


def _open_files() -> dict[int, str]:
    files = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return files
