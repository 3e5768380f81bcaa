"""Waiting for a group's worker threads, before Python shuts down or the group is freed.

They need the GIL to drop a collective's tensors, and do that after the caller's wait returns. One that is late aborts
the process if Python has begun to shut down, and deadlocks it if a DDP model frees the group.
A failing rank joins none. Nor does `destroy_process_group` join gloo's while anything refers to the group, as the
default arguments in `torch.distributed.nn` do.
"""

import re
import sys
from contextlib import suppress

from ...system.files import read_text
from ..monitor import progress
from ..stdlib import os, time

_GLOO_WORKER = "pt_gloo_runloop"
_MAX_WAIT = 2.0


def wait_until_idle() -> None:
    """Waits until no worker wants the GIL. Each read releases it, so one that sleeps through two rounds does not."""
    if "torch.distributed" not in sys.modules:
        return
    deadline, workers = time.monotonic() + _MAX_WAIT, _gloo_workers()
    before: list[list[str]] = []
    while time.monotonic() < deadline:
        now = [re.findall(r"(?:State|ctxt_switches):\s+(\w+)", read_text(f"{path}/status")) for path in workers]
        gloo_sleeps = now == before and not any("R" in fields for fields in now)
        if gloo_sleeps and not any(group.runner.is_finishing for group in progress.mpi_groups()):
            return
        before = now
        time.sleep(0.001)


def _gloo_workers() -> list[str]:
    with suppress(OSError):
        paths = [f"/proc/self/task/{thread}" for thread in os.listdir("/proc/self/task")]
        return [path for path in paths if read_text(f"{path}/comm") == _GLOO_WORKER]
    return []
