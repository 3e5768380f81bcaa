"""Commands that the task's shell has put behind its output, such as the `gzip` of `> >(gzip >log.gz)`.

Slurm kills what is left on a node once the last task there has ended. Watched tasks all end at the same moment, so a
filter would get no time to write out what it holds.
"""

import os
import time

from ...system import processes

_MAX_WAIT = 2.0  # a filter sees no end of its input while a sidecar has the same pipe


def let_filters_finish() -> None:
    """Closes the pipes to this task's filters, and waits for those to exit. Nothing can be printed after it."""
    own_files = processes.open_files()
    pipes = {path for fd, path in own_files.items() if fd in (1, 2) and path.startswith("pipe:")}
    filters = [pid for pid in processes.descendants(os.getpid()) if processes.open_files(pid).get(0) in pipes]
    if not filters:
        return
    devnull = os.open(os.devnull, os.O_WRONLY)
    for fd, path in own_files.items():
        if path in pipes:
            os.dup2(devnull, fd)
    deadline = time.monotonic() + _MAX_WAIT
    while any(map(processes.is_running, filters)) and time.monotonic() < deadline:
        time.sleep(0.01)
