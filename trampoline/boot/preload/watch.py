"""The second line, since versions change: noticing an import that could differ between ranks, or that a fork breaks."""

import functools
import os
import sys
import time
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from ...system.files import read_text
from ...system.processes import open_files
from ..patches.import_hooks import around_import
from ..source.libraries import SCAN_ENVIRONMENT
from ..source.modules import is_installed, package_of
from ..source.own import module_of, stack

GiveUp = Callable[[str], NoReturn]  # gets what the import has done

_SURVIVE_A_FORK = {"jemalloc_bg_thd"}  # pyarrow's thread. Every loader worker is forked from a process that has it.


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while."""
    was_own, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


@contextmanager
def on_reading_variables(action: Callable[[str], None]) -> Iterator[None]:
    """`action` gets the name of each variable that Python code looks up."""
    real = type(os.environ).__getitem__

    def get(environ: Any, name: Any) -> Any:
        action(os.fsdecode(name))
        return real(environ, name)

    with replaced(type(os.environ), "__getitem__", get):
        yield


@contextmanager
def watching(rank_variables: Container[str], program_directory: str, give_up: GiveUp) -> Iterator[None]:
    """Gives up before an import can read a rank's variable, run the user's code or start MPI."""
    real_exec, real_iter, pid = SourceFileLoader.exec_module, type(os.environ).__iter__, os.getpid()
    holds_library = functools.cache(lambda directory: is_installed(directory + os.sep, program_directory))

    def read(name: str) -> None:
        if name in rank_variables:
            give_up(f"reads {name}")

    def scan(environ: Any) -> Any:
        packages = (package_of(module_of(frame)) for frame in stack(sys._getframe(1)))
        package = next(name for name in packages if name not in sys.stdlib_module_names)
        if package not in (*SCAN_ENVIRONMENT, package_of(__name__)):
            give_up(f"has {package} look through the environment")
        return real_iter(environ)

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        if not holds_library(os.path.dirname(loader.path)):
            give_up(f"imports {loader.path}")
        real_exec(loader, module)

    @contextmanager
    def importing_mpi() -> Iterator[None]:
        if os.getpid() == pid:  # the hook stays in the ranks
            give_up("imports mpi4py.MPI")
        yield

    around_import("mpi4py.MPI", importing_mpi)
    with ExitStack() as undo:
        undo.enter_context(on_reading_variables(read))
        undo.enter_context(replaced(type(os.environ), "__iter__", scan))
        undo.enter_context(replaced(SourceFileLoader, "exec_module", exec_module))
        yield


def what_a_fork_would_break(files_before: dict[int, str]) -> str:
    """Names a child, a thread or an open file that an import has left, if any. A GPU's driver shows as a file."""
    if read_text(f"/proc/self/task/{os.getpid()}/children"):
        return "starts a process"
    if not _is_only_thread():
        return "starts a thread"
    opened = [path for fd, path in open_files().items() if fd not in files_before]
    return f"opens {opened[0]}" if opened else ""


def _is_only_thread() -> bool:
    if _count_threads() == 1:
        return True
    if len(sys._current_frames()) > 1:
        return False
    if not (probe := os.fork()):  # OpenBLAS ends its threads before a fork
        os._exit(0)
    os.waitpid(probe, 0)
    for _ in range(20):  # a thread that has been joined may still be listed for a moment
        if _count_threads() == 1:
            return True
        time.sleep(0.01)
    return False


def _count_threads() -> int:
    names = (read_text(f"/proc/self/task/{thread}/comm") for thread in os.listdir("/proc/self/task"))
    return sum(name not in _SURVIVE_A_FORK for name in names)
