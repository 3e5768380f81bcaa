"""Importing torch quickly."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import LaunchError
from .patches.module_scan import without_module_scan


def import_torch(needed_for: str) -> Any:
    cpus = os.sched_getaffinity(0)
    try:
        with without_module_scan():
            import torch.distributed
    except (ImportError, OSError) as error:
        cause = f"{needed_for} needs torch, which {sys.executable} cannot import ({error})."
        raise LaunchError(cause, "install torch for that Python, or pass --no-dist-init") from None
    if os.sched_getaffinity(0) != cpus:
        _unpin(cpus)
    if not torch.distributed.is_available():
        raise LaunchError(f"torch {torch.__version__} was built without torch.distributed.", "install another build")
    return torch


def _unpin(cpus: set[int]) -> None:
    """Under OMP_PROC_BIND, OpenMP pins this thread to one core, and loader workers would inherit that."""

    def remember() -> None:
        nonlocal cpus
        cpus = os.sched_getaffinity(0)

    def restore() -> None:
        os.sched_setaffinity(0, cpus)

    restore()
    os.register_at_fork(before=remember, after_in_child=restore)  # LLVM's OpenMP pins each forked child again


@contextmanager
def without_collection() -> Iterator[None]:
    """torch's import makes objects that all stay, and collecting among them costs a quarter of its time.

    A frozen cycle is never finalized, so nothing of the program's may be frozen.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if "torch" in sys.modules:
            gc.freeze()
        if enabled:
            gc.enable()
