"""A process beside the ranks that shows whether a signal has reached them without the supervisor's help.

It is `cat`, which costs next to no memory, waiting on a pipe with every signal blocked. What it was sent stays
pending, and /proc lists that.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress

from ..system import processes


class Witness:
    """Keeps one such process running. If none can be started, it has seen nothing, and so every signal is forwarded."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._seen: set[int] = set()

    def start(self, command: Sequence[str]) -> None:
        """The process shows the ranks' command line, so that `pkill -f` treats it as it treats them."""
        self._title = " ".join(command)[:4096]
        self._input, _ = os.pipe()  # the other end closes with this process
        self._spawn()

    def take(self, number: int) -> bool:
        """Whether the signal has come since the last call. Only a new process clears what is pending."""
        if self.pid and processes.pending_signals(self.pid):
            old = self.pid
            self._spawn()
            self._seen |= processes.pending_signals(old)
            _end(old)
        has_come = number in self._seen
        self._seen.discard(number)
        return has_come

    def died(self, exit_code: int) -> None:
        """Replaces a process that somebody has killed. One that has exited by itself would only do so again."""
        self.pid = None
        if exit_code == -signal.SIGKILL:
            self._spawn()

    def stop(self) -> None:
        if self.pid:
            _end(self.pid)

    def _spawn(self) -> None:
        self.pid = None
        streams = [(os.POSIX_SPAWN_DUP2, self._input, fd) for fd in range(3)]
        with suppress(OSError):
            argv, blocked = ["cat", "--", "-", self._title], signal.valid_signals()
            self.pid = os.posix_spawn("/bin/cat", argv, {}, file_actions=streams, setsigmask=blocked)


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
