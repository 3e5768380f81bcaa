"""`sys.stdout` and `sys.stderr`: what a rank has printed must outlive its death, and a full disk under --log-dir."""

import errno
import os
import sys
from typing import Any

from ..client import SupervisorClient
from ..process.descriptors import PrivateFd

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EROFS)


def buffer_by_line() -> None:
    """Flushes standard output at each line, as on a terminal, so that a kill loses none."""
    if sys.__stdout__ and not sys.__stdout__.write_through:
        sys.__stdout__.reconfigure(line_buffering=True)


def survive_full_disk(client: SupervisorClient) -> None:
    """Send the output back to the console instead of raising."""
    for stream, console in ((sys.stdout, client.stdout), (sys.stderr, client.stderr)):
        if stream and console:
            _fall_back_to_console(getattr(stream.buffer, "raw", stream.buffer), console, client)


def _fall_back_to_console(file: Any, console: PrivateFd, client: SupervisorClient) -> None:
    write = file.write

    def write_somewhere(data: bytes) -> Any:
        try:
            return write(data)
        except OSError as error:
            if error.errno not in _DISK_ERRORS or not (fd := console.get()):
                raise
            os.dup2(fd, file.fileno())
            client.log_once(f"warning: cannot write a log ({error.strerror}), so output goes on at the console.")
            return write(data)

    def write_all(data: bytes) -> Any:
        """Writes again what a short write has left, as on a disk that fills. `python -u` would drop it."""
        written = write_somewhere(data)
        while written and written < memoryview(data).nbytes:
            more = write_somewhere(bytes(data)[written:])
            if not more:  # a non-blocking pipe is full
                break
            written += more
        return written

    file.write = write_all
