"""Waiting for rank 0's store before torch connects to it. torch's own client waits too long, in two ways."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..stdlib import socket, time

_LISTENER_WAIT = 3.0  # after that, torch's pauses are small beside the wait
_PROBES_A_SECOND = 5000  # from all ranks together


def wait_for_listener(host: str, port: int, size: int) -> None:
    """Waits briefly for the program's own store. After a refusal, torch would pause for half a second or more."""
    deadline = time.monotonic() + _LISTENER_WAIT
    while time.monotonic() < deadline:
        try:
            with _connected(host, port, _LISTENER_WAIT):
                return
        except ConnectionRefusedError:
            time.sleep(max(0.01, size / _PROBES_A_SECOND))
        except (OSError, OverflowError, UnicodeError):  # left to torch
            return


def wait_until_served(host: str, port: int, seconds: float) -> None:
    """Waits for the wrapper's store, whose port is open before rank 0 serves it. torch would have no time limit.

    Once the server runs, it closes a connection that has nothing to say.
    """
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            with _connected(host, port, left) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
            return
        except TimeoutError:  # the kernel gives up sooner on a listener whose queue is full
            continue
        except OSError:  # left to torch
            return
    raise RuntimeError(f"the wait for rank 0's store did not complete within {seconds:g} s")


@contextmanager
def _connected(host: str, port: int, seconds: float) -> Iterator[Any]:
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.settimeout(seconds)
        probe.connect((host, port))
        yield probe
