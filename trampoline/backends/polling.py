"""Waiting for MPI without a blocking call, which has no timeout and spins on its core."""

import time
from collections.abc import Callable

QUICK_TESTS = range(50)  # before the clock is read
_SPIN = 200e-6  # seconds before the first sleep, which itself takes 60 us
_MAX_SLEEP = 1e-3
_BUSY = 50e-6  # a test that takes longer has moved data, and more is likely to follow
_SUSPENDED = 2.0  # a longer gap is a suspended job, which counts toward no timeout


def wait_until(test: Callable[[], object], timeout: Callable[[], float]) -> bool:
    """Calls `test` until it is true. Returns False once the timeout has passed, which is read only if it may matter."""
    for _ in QUICK_TESTS:
        if test():
            return True
    left, active = timeout(), time.monotonic()
    now = active
    while not test():
        before, now = now, time.monotonic()
        if now - before > _BUSY:
            active = max(active, now - _SPIN / 2)
        if now - active > _SPIN:
            time.sleep(min(_MAX_SLEEP, (now - active) / 16))
            now = time.monotonic()
        left -= min(now - before, _SUSPENDED)
        if left < 0:
            return False
    return True
