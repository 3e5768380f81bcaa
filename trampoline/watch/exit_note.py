"""The status of a rank that calls C's exit(), left in memory that its watcher shares.

The launcher may reap the rank before the watcher has looked, and before Linux 6.15 the status is
then lost. An exit(0) would pass for a crash.
"""

import ctypes
import os

_UNKNOWN = b"\xff"  # also what exit(255) leaves, which is a failure either way
_SIZE = 3  # the rank's status, a forked child's, and the stream's final NUL
_READ_WRITE, _SHARED = 3, 1


def create() -> int | None:
    """A descriptor of the memory. None without a glibc of 2.27 or later."""
    libc = ctypes.CDLL(None)
    if not (hasattr(libc, "memfd_create") and hasattr(libc, "on_exit")):
        return None
    fd = int(libc.memfd_create(b"trampoline-exit", 0))
    try:
        os.write(fd, _UNKNOWN * _SIZE)
    except OSError:  # no such call in this kernel, or `ulimit -f 0`
        libc.close(fd)
        return None
    return fd


def write_at_exit(fd: int) -> None:
    """No Python can run safely inside exit(). But fputc(status, stream) has the shape of an on_exit handler."""
    libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
    libc.mmap.restype = libc.fmemopen.restype = pointer
    size, zero = ctypes.c_size_t(_SIZE), ctypes.c_long(0)
    memory = pointer(libc.mmap(None, size, _READ_WRITE, _SHARED, fd, zero))
    os.close(fd)
    if memory.value != pointer(-1).value and (stream := pointer(libc.fmemopen(memory, size, b"r+"))):
        libc.on_exit(libc.fputc, stream)
        os.register_at_fork(after_in_child=lambda: libc.fseek(stream, ctypes.c_long(1), os.SEEK_SET))


def read(fd: int) -> int | None:
    note = os.pread(fd, 1, 0)
    return None if note == _UNKNOWN else note[0]
