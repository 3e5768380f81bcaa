"""mpi4py's `Comm.Abort`: MPICH only asks its launcher to kill the rank, and the program would run on until then."""

import functools
from typing import Any

from .. import native
from .exits import real_exit


def never_return(module: Any) -> None:
    """Has the rank exit once the request is sent."""
    real = module.Comm.Abort

    @functools.wraps(real)
    def abort(self: Any, errorcode: int = 0) -> None:
        real(self, errorcode)
        real_exit(errorcode & 0xFF or 1)

    native.set_method(module.Comm, "Abort", abort)
