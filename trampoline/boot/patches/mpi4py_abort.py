"""mpi4py's `Comm.Abort`: MPICH only asks its launcher to kill the rank, and the program would run on until then."""

import ctypes
import functools
import gc
from contextlib import suppress
from typing import Any

from .exits import real_exit


def never_return(module: Any) -> None:
    """Has the rank exit once the request is sent. `Comm` is a C type, so this writes to its dictionary."""
    real = module.Comm.Abort

    @functools.wraps(real)
    def abort(self: Any, errorcode: int = 0) -> None:
        real(self, errorcode)
        real_exit(errorcode & 0xFF or 1)

    with suppress(TypeError, ValueError):
        (methods,) = gc.get_referents(vars(module.Comm))
        methods["Abort"] = abort
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(module.Comm))
