"""UCC through Open MPI's `coll/ucc` component.

Under --backend ucc, boot/mpi.py switches it on before MPI_Init. A program may also ask for UCC later:
the component reads its two settings whenever a communicator is made, so they are set for ours alone.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ..errors import LaunchError
from .mpi_handle import MpiHandle

_FIX = (
    "use a torch built with UCC, the torch_ucc plug-in, or an Open MPI with UCC: "
    "install conda-forge's openmpi and ucc, and point MPI4PY_LIBMPI at that libmpi.so"
)


def check_library(mpi: MpiHandle) -> None:
    """Raises unless this MPI could have UCC."""
    try:
        mpi.load()
    except LaunchError:
        raise _missing("mpi4py cannot be loaded") from None
    if mpi.family != "Open MPI":
        raise _missing(f"{mpi.library} has no UCC component")
    if os.environ.get("OMPI_MCA_coll_ucc_enable", "").strip() == "0":
        raise LaunchError("UCC is switched off by OMPI_MCA_coll_ucc_enable=0.", "unset that variable")


def is_built_in(module: Any) -> bool:
    return _setting(module, "enable") is not None


def start(module: Any) -> Callable[[], AbstractContextManager[None]]:
    """Returns the scope in which to make communicators. All ranks must call it: UCC starts across the world."""
    enable, priority = _setting(module, "enable"), _setting(module, "priority")
    if enable is None or priority is None:
        raise _missing("this Open MPI has no usable UCC component")
    scope = partial(_switched_on, enable, priority)
    if not enable.value:
        with scope():
            module.COMM_WORLD.Dup().Free()
        _close_at_finalize(module)
    return scope


def _close_at_finalize(module: Any) -> None:
    """The component closes UCC along with COMM_WORLD, if that used it. Else it does so too late, and crashes."""
    library = ctypes.CDLL(module.__file__)
    if close := getattr(library, "mca_coll_ucc_finalize_ctx", None):
        key = ctypes.c_int()  # MPI_Finalize begins by deleting the attributes of COMM_SELF
        library.MPI_Comm_create_keyval(library.OMPI_C_MPI_COMM_NULL_COPY_FN, close, ctypes.byref(key), None)
        library.MPI_Comm_set_attr(ctypes.c_void_p(module.COMM_SELF.handle), key, None)


@contextmanager
def _switched_on(enable: ctypes.c_int, priority: ctypes.c_int) -> Iterator[None]:
    before = enable.value, priority.value
    enable.value = 1
    if "OMPI_MCA_coll_ucc_priority" not in os.environ:
        priority.value = 100
    elif priority.value <= 50:  # Open MPI's own components reach 35
        raise LaunchError(f"OMPI_MCA_coll_ucc_priority={priority.value} lets other components win.", "unset it")
    try:
        yield
        if not enable.value:  # the component switches itself off after any error
            raise LaunchError("UCC failed to start, and Open MPI would carry on without it.", "see UCC_LOG_LEVEL=info")
    finally:
        enable.value, priority.value = before


def _setting(module: Any, name: str) -> ctypes.c_int | None:
    """The variable in which Open MPI keeps a setting. Its tools interface offers these two read-only."""
    library = ctypes.CDLL(module.__file__)
    if not hasattr(library, "mca_base_var_find"):
        return None
    index = library.mca_base_var_find(b"ompi", b"coll", b"ucc", name.encode())
    storage = ctypes.POINTER(ctypes.c_int)()
    if index < 0 or library.mca_base_var_get_value(index, ctypes.byref(storage), None, None):
        return None
    return storage.contents if storage else None


def _missing(reason: str) -> LaunchError:
    return LaunchError(f"the backend 'ucc' is not available here: torch lacks it, and {reason}. Use gloo or mpi.", _FIX)
