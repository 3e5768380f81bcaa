"""Small files that other processes read or write."""

import os
from contextlib import suppress


def read_text(path: str) -> str:
    """The text without the space around it, or "" if it cannot be read."""
    with suppress(OSError), open(path, errors="replace") as file:
        return file.read().strip()
    return ""


def write_atomically(path: str, text: str, mode: int = 0o666) -> None:
    """Replace the file that `path` leads to. `mode` is for a new file; an existing one keeps its own."""
    path = os.path.realpath(path)
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), os.stat(path).st_mode)
            file.write(text)
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)
