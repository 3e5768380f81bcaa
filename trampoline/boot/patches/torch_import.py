"""Importing torch quickly, whoever asks for it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import LaunchError
from ..process import collector
from ..stdlib import os
from .module_scan import without_module_scan


@contextmanager
def loading_torch() -> Iterator[None]:
    """The context in which the module `torch` runs."""
    cpus = os.sched_getaffinity(0)
    with collector.paused(), without_module_scan():
        yield
    if os.sched_getaffinity(0) != cpus:
        _unpin(cpus)


def import_torch(needed_for: str) -> Any:
    """Imports torch where the wrapper itself needs it, with a clear error if that fails."""
    try:
        import torch.distributed
    except (ImportError, OSError) as error:
        cause = f"{needed_for} needs torch, which {sys.executable} cannot import ({error})."
        raise LaunchError(cause, "activate an environment that has torch, or install it for that Python") from None
    if not torch.distributed.is_available():
        raise LaunchError(f"torch {torch.__version__} was built without torch.distributed.", "install another build")
    return torch


def _unpin(cpus: set[int]) -> None:
    """Gives this thread and its forks their CPUs back. Under OMP_PROC_BIND, OpenMP has pinned it to one core."""

    def remember() -> None:
        nonlocal cpus
        cpus = os.sched_getaffinity(0)

    def restore() -> None:
        os.sched_setaffinity(0, cpus)

    restore()
    os.register_at_fork(before=remember, after_in_child=restore)  # LLVM's OpenMP pins each forked child again
