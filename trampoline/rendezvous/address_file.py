"""The coordinator's endpoint, in a file in a shared directory."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from ..files import write_atomically
from ..ipc.messages import Endpoint, decode, encode

LAST_RESORT = 1.0  # seconds before tasks that know a host also try the directory


def write(paths: Iterable[str], endpoint: Endpoint) -> list[str]:
    """The reasons for which paths could not be written."""
    refusals = []
    for path in paths:
        try:
            write_atomically(path, encode(replace(endpoint, key="")).decode(), mode=0o600)
        except OSError as error:
            refusals.append(f"{os.path.dirname(path)} ({error.strerror})")
    return refusals


def read(paths: Iterable[str]) -> list[tuple[str, int]]:
    """A file that a crash left does no harm: tasks read again until a coordinator greets them."""
    places: list[tuple[str, int]] = []
    for path in paths:
        with suppress(OSError, ValueError):
            # Opening the directory makes an NFS client forget that it found no such file.
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
            with open(path) as file:
                endpoint = decode(file.read(1 << 16), Endpoint)
            places += [(host, endpoint.port % 65536) for host in endpoint.hosts]
    return places


def remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
