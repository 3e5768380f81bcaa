"""Telling the kernel's out-of-memory killer from any other sender of SIGKILL."""

import re

from ..system.files import read_text
from ..system.linux import cgroup_directories
from ..system.loop import Loop

_REFRESH = 10.0  # an older kill, of a loader worker for one, explains no death now
_UNLIMITED = 1 << 60


class OomWatch:
    """Follows the kernel's count of its kills in the cgroup that the ranks share with their supervisor."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._directories: list[str] = []
        self._before = 0  # kills that are too old to explain a death, or have explained one
        self._latest = 0  # the count at the last refresh

    def start(self) -> None:
        self._directories = cgroup_directories("memory")
        self._latest = self._kills()
        self._refresh()

    def explain(self) -> str:
        """For a process that has just died of SIGKILL: the limit in words, if the kernel has killed for memory."""
        if self._kills() <= self._before:
            return ""
        self._before += 1
        self._latest = max(self._latest, self._before)
        texts = (
            read_text(f"{one}/{name}") for one in self._directories for name in ("memory.max", "memory.limit_in_bytes")
        )
        limit = min((int(text) for text in texts if text.isdecimal()), default=_UNLIMITED)
        return f"the limit is {limit >> 20} MiB" if limit < _UNLIMITED else "the node had no more"

    def _refresh(self) -> None:
        self._before, self._latest = self._latest, self._kills()
        self._loop.after(_REFRESH, self._refresh)

    def _kills(self) -> int:
        texts = (
            read_text(f"{one}/{name}") for one in self._directories for name in ("memory.events", "memory.oom_control")
        )
        found = re.search(r"(?m)^oom_kill (\d+)", next(filter(None, texts), ""))
        return int(found[1]) if found else 0
