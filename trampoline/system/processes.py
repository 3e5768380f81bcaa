"""What /proc says of processes."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from .files import read_text

_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel")


@dataclass(frozen=True)
class Stat:
    """Some fields of /proc/PID/stat."""

    state: str  # "R" runs, "D" waits for a device, "T" is stopped, "t" is in a debugger, "Z" has exited
    parent: int
    group: int
    has_terminal: bool
    cpu_seconds: float
    start_time: int  # in ticks since boot; with the pid, it names one process for good
    resident_bytes: int

    @property
    def is_stopped(self) -> bool:
        return self.state in ("T", "t")


def stat(pid: int) -> Stat | None:
    """None if there is no such process. It also takes a thread's id."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if not fields:
        return None
    return Stat(
        state=fields[0],
        parent=int(fields[1]),
        group=int(fields[2]),
        has_terminal=fields[4] != "0",
        cpu_seconds=(int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"),
        start_time=int(fields[19]),
        resident_bytes=int(fields[21]) * os.sysconf("SC_PAGE_SIZE"),
    )


def stats(pids: Iterable[int]) -> dict[int, Stat]:
    """Of those that exist."""
    return {pid: facts for pid in pids if (facts := stat(pid))}


def is_running(pid: int) -> bool:
    """Whether the process exists and has not exited."""
    found = stat(pid)
    return found is not None and found.state != "Z"


def is_stopped(pid: int) -> bool:
    found = stat(pid)
    return found is not None and found.is_stopped


def is_main_thread_running() -> bool:
    """Whether this process's main thread is on a core, or in the queue for one."""
    return read_text(f"/proc/self/task/{os.getpid()}/stat").rpartition(") ")[2].startswith("R")


def wakeups(pid: int) -> int | None:
    """A count that grows whenever a process's main thread has run and stopped again. None if the process is gone."""
    counts = re.findall(r"ctxt_switches:\s*(\d+)", read_text(f"/proc/{pid}/status"))
    return sum(map(int, counts)) if counts else None


def peak_memory(pid: int) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", read_text(f"/proc/{pid}/status"))
    return int(found[1]) * 1024 if found else 0


def kernel_function(pid: int) -> str:
    """Where a process's main thread sleeps, such as "do_wait". It is "0" for one that runs."""
    return read_text(f"/proc/{pid}/wchan")


def is_python(pid: int) -> bool:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).startswith("python")
    return False


def is_loader_worker(pid: int) -> bool:
    return read_text(f"/proc/{pid}/comm") == "pt_data_worker"  # the name that torch gives it


def has_gpu_open(pid: int | str = "self") -> bool:
    return any(path.startswith(_GPU_FILES) for path in open_files(pid).values())


def has_terminal() -> bool:
    """Whether this process has a controlling terminal."""
    own = stat(os.getpid())
    return own is None or own.has_terminal


def writes_to_terminal(pid: int) -> bool:
    with suppress(OSError):  # it is another account's, or outside this container
        return os.readlink(f"/proc/{pid}/fd/1").startswith(("/dev/pts/", "/dev/tty"))
    return False


def lineage(pid: int) -> list[int]:
    """The process, its parent, and so on."""
    found = []
    while pid > 0 and (facts := stat(pid)):
        found.append(pid)
        pid = facts.parent
    return found


def descendants(pid: int) -> dict[int, Stat]:
    """All processes below this one, each after its parent."""
    everyone = stats(_numbers_in("/proc"))
    return {child: everyone[child] for child in _below(pid, {one: facts.parent for one, facts in everyone.items()})}


class ProcessTree:
    """For a caller that looks every second. A large node has thousands of processes, so their parents are kept."""

    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}  # of /proc/PID; a reused pid has a new one
        self._parents: dict[int, int] = {}

    def descendants(self, pid: int) -> list[int]:
        with os.scandir("/proc") as entries:
            inodes = {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}
        same = {one for one, inode in inodes.items() if self._inodes.get(one) == inode}
        kept = {one: parent for one, parent in self._parents.items() if one in same and parent in same}
        self._inodes = inodes
        self._parents = kept | {one: facts.parent for one, facts in stats(inodes.keys() - kept.keys()).items()}
        return _below(pid, self._parents)


def _below(pid: int, parents: dict[int, int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for child, parent in parents.items():
        children.setdefault(parent, []).append(child)
    found = children.pop(pid, [])
    for child in found:
        found += children.pop(child, [])
    return found


def threads(pid: int) -> list[int]:
    return _numbers_in(f"/proc/{pid}/task")


def count_open_files() -> int:
    return len(_numbers_in("/proc/self/fd"))


def open_files(pid: int | str = "self") -> dict[int, str]:
    """Each descriptor of a process, with the path of its file."""
    files = {}
    for fd in _numbers_in(f"/proc/{pid}/fd"):
        with suppress(OSError):
            files[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return files


def command_line(pid: int) -> tuple[str, ...]:
    return _entries(f"/proc/{pid}/cmdline")


def environment(pid: int) -> dict[str, str]:
    """The variables that a process had at its last exec."""
    pairs = (entry.partition("=") for entry in _entries(f"/proc/{pid}/environ"))
    return {name: value for name, _, value in pairs}


def pending_signals(pid: int) -> set[int]:
    return _signals(pid, "ShdPnd")


def expected_signals(pid: int) -> set[int]:
    """Those for which a process has a handler, and those that it blocks, as it does for `sigwait`."""
    return _signals(pid, "SigCgt") | _signals(pid, "SigBlk")


def first_to_expect(pids: Iterable[int], number: int) -> list[int]:
    """Those of the processes that expect a signal, unless one above them does too, as a loader's parent may."""
    expecting = {pid for pid in pids if number in expected_signals(pid)}
    return [pid for pid in expecting if expecting.isdisjoint(lineage(pid)[1:])]


def _signals(pid: int, field: str) -> set[int]:
    found = re.search(rf"{field}:\s*(\w+)", read_text(f"/proc/{pid}/status"))
    bits = int(found[1], 16) if found else 0
    return {index + 1 for index in range(bits.bit_length()) if bits & (1 << index)}


def _numbers_in(directory: str) -> list[int]:
    with suppress(OSError):
        return [int(name) for name in os.listdir(directory) if name.isdecimal()]
    return []


def _entries(path: str) -> tuple[str, ...]:
    with suppress(OSError), open(path, "rb") as file:
        return tuple(os.fsdecode(file.read()).split("\0"))
    return ()
