"""Waiting for MPI without a blocking call, which has no timeout and spins on its core."""

import time
from collections.abc import Callable

_SPIN = 200e-6  # seconds before the first sleep, which itself takes 60 us
_LONGEST_SLEEP = 1e-3
_BUSY = 20e-6  # a test that takes longer has moved data, and more is likely to follow
_SUSPENDED = 2.0  # a longer gap is a suspended job, which counts toward no timeout


def wait_until(test: Callable[[], object], timeout: Callable[[], float]) -> bool:
    """False once the timeout has passed. That is read only when it may matter."""
    start = active = now = time.monotonic()
    limit = None
    while not test():
        before, now = now, time.monotonic()
        if now - before > _BUSY and now - start > _SPIN and limit:
            active = now - _SPIN * 0.9
        if now - active > _SPIN:
            limit = limit or timeout()
            time.sleep(min(_LONGEST_SLEEP, (now - active) / 16))
            now = time.monotonic()
            start += (now - before) * (now - before > _SUSPENDED)
        if limit and now - start > limit:
            return False
    return True
