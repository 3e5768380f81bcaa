"""Telling whether processes are writing files, from /proc alone.

A `stat` of the files themselves could wait for a slow or dead file server, and NFS would first flush them.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from . import processes
from .files import read_text

# A stuck process goes on writing these from its other threads.
_LOG = re.compile(r"\.(log|wandb)$|\.tfevents\.")
_NOT_A_FILE = re.compile(r"^/(proc/|sys/|memfd:|dev/(?!shm/))| \(deleted\)$")

# The kernel counts whole folios, so a line that is added to a log can count for this much.
_MAX_FOLIO = 1 << 21


@dataclass(frozen=True)
class Write:
    """Evidence that a process is writing."""

    pid: int
    path: str  # empty if it has no file open just now, as between two shards of a checkpoint
    is_certain: bool  # if not, the file is only open: there is no earlier sample to compare with


@dataclass(frozen=True)
class _Sample:
    """One process at one time."""

    files: Mapping[str, int] = field(default_factory=dict)  # the position in each that is open for writing
    logged: int = 0  # the sum of the positions in its logs, standard output and standard error
    written: int = 0  # bytes passed to write calls, on any kind of descriptor
    dirtied: int = 0  # bytes of file pages that it has changed, also through mmap


class WriteWatch:
    """Compares each look at some processes with the last."""

    def __init__(self) -> None:
        self._samples: dict[int, _Sample] | None = None
        self._last_writer: int | None = None

    def look(self, pids: Iterable[int]) -> Write | None:
        """A process that has written since the last look, other than to its output or a log."""
        before = self._samples
        self._samples = {pid: _sample(pid) for pid in pids}
        for pid, sample in self._samples.items():
            if before is None:
                if sample.files:
                    return Write(pid, next(iter(sample.files)), is_certain=False)
            elif (path := self._written_file(pid, before.get(pid, _Sample()), sample)) is not None:
                self._last_writer = pid
                return Write(pid, path, is_certain=True)
        self._last_writer = None
        return None

    def _written_file(self, pid: int, old: _Sample, new: _Sample) -> str | None:
        """None if the process has not written. Empty if it has, but the file is not known."""
        for path, position in new.files.items():
            if old.files.get(path) != position:
                return path
        likeliest = next(iter(new.files), "")
        logged = new.logged - old.logged
        explained = logged + _MAX_FOLIO if logged > 0 else 0
        if new.dirtied - old.dirtied > explained:
            return likeliest
        if new.files and new.written - old.written > logged + _MAX_FOLIO:  # pwrite, past the page cache
            return likeliest
        if (new.files or pid == self._last_writer) and _waits_for_a_device(pid):  # in fsync or close
            return likeliest
        return None


def _sample(pid: int) -> _Sample:
    files, logged = {}, 0
    paths = processes.open_files(pid)
    output = {paths.get(1), paths.get(2)}
    for fd, path in paths.items():
        if not path.startswith("/") or _NOT_A_FILE.search(path):
            continue
        info = re.match(r"pos:\s*(\d+)\s+flags:\s*(\d+)", read_text(f"/proc/{pid}/fdinfo/{fd}"))
        if not info or int(info[2], 8) & os.O_ACCMODE == os.O_RDONLY:
            continue
        if path in output or _LOG.search(path):
            logged += int(info[1])
        else:
            files[path] = int(info[1])
    counters = dict(re.findall(r"(\w+): (\d+)", read_text(f"/proc/{pid}/io")))
    return _Sample(files, logged, written=int(counters.get("wchar", 0)), dirtied=int(counters.get("write_bytes", 0)))


def _waits_for_a_device(pid: int) -> bool:
    stats = map(processes.stat, processes.threads(pid))
    return any(facts and facts.state == "D" for facts in stats)
