"""The system calls that Python's `os` lacks, and the limits of this process."""

import ctypes
import os
import resource
import signal
from collections.abc import Iterable
from contextlib import suppress

from .files import read_text

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_MFD_CLOEXEC = 1

_FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)  # as the launcher set them

_libc = ctypes.CDLL(None)


def die_with_parent(parent: int) -> None:
    """Has the kernel kill this process when its parent ends. Exits now if that has happened already."""
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def become_subreaper() -> None:
    """Makes orphaned descendants this process's children, so that it can find them and wait for them."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def allow_reading_by(pid: int) -> None:
    """Lets a process and its descendants read this one's memory. Yama would allow only this one's ancestors."""
    _libc.prctl(_PR_SET_PTRACER, pid, 0, 0, 0)


def name_thread(name: str) -> None:
    """Gives the calling thread the name that `top -H` and gdb show."""
    _libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def release_free_memory() -> None:
    """Returns the heap's free pages to the kernel."""
    if hasattr(_libc, "malloc_trim"):  # musl has none
        _libc.malloc_trim(0)


def signalfd(numbers: Iterable[int]) -> int:
    """A descriptor that is readable while one of these blocked signals is pending."""
    mask = (ctypes.c_uint64 * 16)(sum(1 << (number - 1) for number in numbers))
    return int(_libc.signalfd(-1, mask, os.O_CLOEXEC))


def memory_file(name: str) -> int:
    """A file that is in memory alone. conda's builds of Python lack `os.memfd_create`."""
    if (fd := int(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError("memfd_create has failed")
    return fd


def raise_file_limit() -> int:
    """Allows as many open files as the hard limit does, and returns that number."""
    _, hard = _FILE_LIMITS
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def restore_file_limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, _FILE_LIMITS)


def fill_closed_streams() -> None:
    """Opens /dev/null on any of descriptors 0 to 2 that is closed. Else the next socket would become that stream."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def machine_id() -> str:
    """A text that two processes have in common only if they share a loopback interface."""
    with suppress(OSError):
        return f"{read_text('/proc/sys/kernel/random/boot_id')} {os.readlink('/proc/self/ns/net')}"
    return ""


def cgroup_directories(controller: str, root: str = "/") -> list[str]:
    """This process's cgroup and those above it, under v1 or v2. In a container, only the last may exist."""
    top, own = f"{root}/sys/fs/cgroup", ""
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)  # "4:memory:/slurm/job_7" in v1, and "0::/slurm/job_7" in v2
        if controller in controllers.split(","):
            top, own = f"{top}/{controller}", path
            break
        if not controllers:
            own = path
    parts = own.strip("/").split("/")
    paths = (os.path.normpath("/".join([top, *parts[:depth]])) for depth in range(len(parts), -1, -1))
    return list(dict.fromkeys(paths))
