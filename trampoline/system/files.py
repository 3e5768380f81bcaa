"""Small files that other processes read or write."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_MAX_SHARED = 1 << 16  # characters


def read_text(path: str) -> str:
    """The text without the space around it, or "" if it cannot be read."""
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def read_shared(path: str, must_be_private: bool = False) -> str:
    """Reads a file that another node may just have written, in a directory that other accounts may write to.

    Returns "" if it cannot be read, or if it must be private and is not.
    """
    with suppress(OSError):
        # Opening the directory makes an NFS client forget that it found no such file.
        os.close(os.open(os.path.dirname(path), os.O_RDONLY))
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), errors="replace") as file:
        facts = os.fstat(file.fileno())
        if stat.S_ISREG(facts.st_mode) and (_is_private(facts) or not must_be_private):
            return file.read(_MAX_SHARED).strip()
    return ""


def open_private(path: str) -> TextIO:
    """Opens a file for reading. Raises OSError unless it is a regular one that only this account can have written."""
    file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), errors="replace")  # noqa: SIM115
    facts = os.fstat(file.fileno())
    if not stat.S_ISREG(facts.st_mode) or facts.st_uid != os.geteuid() or facts.st_mode & 0o022:
        file.close()
        raise PermissionError(errno.EPERM, "others can write to it")
    return file


def write_atomically(path: str, text: str) -> None:
    """Replaces a file that the user has named. A link is followed, and an existing file keeps its mode."""
    path = os.path.realpath(path)
    with _replacing(path, 0o666) as file:
        with suppress(FileNotFoundError):
            os.fchmod(file.fileno(), os.stat(path).st_mode)
        file.write(text)


def write_shared(path: str, text: str, must_be_private: bool = False) -> None:
    """Writes a file for `read_shared`, with mode 600. A link at that path is replaced, and not followed."""
    with _replacing(path, 0o600) as file:
        if must_be_private and not _is_private(os.fstat(file.fileno())):
            raise PermissionError(errno.EPERM, "its file system keeps no file private")
        file.write(text)


def remove(*paths: str) -> None:
    """Removes those of the files that exist and can be removed."""
    for path in paths:
        with suppress(OSError):
            os.unlink(path)


def state_directory() -> str:
    """Where the wrapper keeps its files. It is not under XDG_STATE_HOME, which a job and a shell need not share."""
    home = os.path.expanduser("~")
    if home == "~":  # as in a container that does not know the account; no file can be made below this
        home = os.devnull
    return os.path.join(home, ".local/state/trampoline")


def _is_private(facts: os.stat_result) -> bool:
    return facts.st_uid == os.geteuid() and not facts.st_mode & 0o077


@contextmanager
def _replacing(path: str, mode: int) -> Iterator[TextIO]:
    """Yields a new file, which takes the path once it is complete."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            yield file
        os.replace(draft, path)
    finally:
        remove(draft)
