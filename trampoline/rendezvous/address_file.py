"""The coordinator's endpoint, in a file in a shared directory."""

import os
from collections.abc import Iterable
from contextlib import suppress

from ..protocol.messages import Endpoint, decode, encode
from ..system import files

LAST_RESORT = 1.0  # seconds before tasks that know a host also try the directory


def write(paths: Iterable[str], endpoint: Endpoint) -> list[str]:
    """Writes the hosts and the port to each path. Returns the reasons for which paths could not be written."""
    refusals = []
    for path in paths:
        try:
            files.write_shared(path, encode(Endpoint(endpoint.hosts, endpoint.port)).decode())
        except OSError as error:
            refusals.append(f"{os.path.dirname(path)} ({error.strerror})")
    return refusals


def read(paths: Iterable[str]) -> list[tuple[str, int]]:
    """The hosts and ports in those files. One that a crash has left does no harm, since no coordinator answers."""
    places: list[tuple[str, int]] = []
    for path in paths:
        with suppress(ValueError):
            endpoint = decode(files.read_shared(path), Endpoint)
            places += [(host, endpoint.port % 65536) for host in endpoint.hosts]
    return places
