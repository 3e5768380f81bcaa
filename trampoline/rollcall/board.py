"""The hub's addresses, posted in a shared folder."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress

from ..files import write_atomically

LAST_RESORT = 1.0  # seconds before ranks that know a host also try the folder


def post(paths: Iterable[str], hosts: list[str], port: int) -> list[str]:
    """The reasons for which paths could not be written."""
    refusals = []
    for path in paths:
        try:
            write_atomically(path, json.dumps({"hosts": hosts, "port": port}), mode=0o600)
        except OSError as error:
            refusals.append(f"{os.path.dirname(path)} ({error.strerror})")
    return refusals


def read(paths: Iterable[str]) -> list[tuple[str, int]]:
    """A file that a crash left does no harm: ranks read again until a hub greets them."""
    places: list[tuple[str, int]] = []
    for path in paths:
        with suppress(OSError, ValueError, KeyError, TypeError):
            # Opening the folder makes an NFS client forget that it found no such file.
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
            with open(path) as file:
                notice = json.loads(file.read(1 << 16))
            places += [(str(host), int(notice["port"]) % 65536) for host in notice["hosts"]]
    return places


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
