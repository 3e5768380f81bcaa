"""Under --log-dir, a full disk sends the program's output back to the console instead of raising."""

import errno
import os
import sys
from collections.abc import Mapping
from typing import Any

from .link import Link

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.ESTALE, errno.EROFS)


def survive_full_disk(fds: Mapping[str, int], link: Link) -> None:
    for name in ("stdout", "stderr"):
        buffer = getattr(sys, name).buffer
        _guard(getattr(buffer, "raw", buffer), fds[name], link)


def _guard(file: Any, console: int, link: Link) -> None:
    write = file.write

    def write_somewhere(data: bytes) -> Any:
        try:
            return write(data)
        except OSError as error:
            if error.errno not in _DISK_ERRORS:
                raise
            os.dup2(console, file.fileno())
            link.say_once(f"warning: cannot write a log ({error.strerror}), so output goes on at the console.")
            return write(data)

    file.write = write_somewhere
