"""gloo's worker threads need the GIL to drop a collective's tensors, and do that after the caller's wait has returned.

One that is late aborts the process if Python has begun to shut down, and deadlocks it if a DDP model frees the group.
`destroy_process_group` does not join them while anything refers to the group, as `torch.distributed.nn` always does.
"""

import os
import re
import sys
import time
from contextlib import suppress

from ..files import read_text

_NAME = "pt_gloo_runloop"
_LONGEST_WAIT = 2.0


def wait_until_idle() -> None:
    """Each read releases the GIL, so a worker that sleeps through two rounds of them is not waiting for it."""
    if "torch.distributed" not in sys.modules:
        return
    deadline, workers, before = time.monotonic() + _LONGEST_WAIT, _find(), None
    while workers and time.monotonic() < deadline:
        now = [re.findall(r"(?:State|ctxt_switches):\s+(\w+)", read_text(f"{path}/status")) for path in workers]
        if now == before and not any("R" in fields for fields in now):
            return
        before = now
        time.sleep(0.001)


def _find() -> list[str]:
    with suppress(OSError):
        paths = [f"/proc/self/task/{thread}" for thread in os.listdir("/proc/self/task")]
        return [path for path in paths if read_text(f"{path}/comm") == _NAME]
    return []
