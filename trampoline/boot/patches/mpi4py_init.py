"""mpi4py's `rc`, `Init` and `Init_thread`: the wrapper decides when MPI starts and ends."""

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def redirect_init(module: Any, init: Callable[[int], int]) -> None:
    """Sends the program's own MPI.Init() to `init`. A second real call would abort."""

    def plain_init() -> None:
        init(module.THREAD_SINGLE)

    module.Init, module.Init_thread = plain_init, lambda required=module.THREAD_MULTIPLE: init(required)


def setting(name: str) -> str:
    """One of mpi4py's `rc`, which a variable overrules."""
    variable = None if sys.flags.ignore_environment else os.environ.get(f"MPI4PY_RC_{name.upper()}")
    return str(variable or getattr(sys.modules["mpi4py"].rc, name)).strip().lower()


@contextmanager
def held_back() -> Iterator[None]:
    """Import mpi4py.MPI without MPI_Init, and without an MPI_Finalize at exit that a failed rank would wait in."""
    rc = importlib.import_module("mpi4py").rc
    names = {"initialize": "MPI4PY_RC_INITIALIZE", "finalize": "MPI4PY_RC_FINALIZE"}
    settings = {field: (getattr(rc, field), os.environ.get(name)) for field, name in names.items()}
    os.environ.update(dict.fromkeys(names.values(), "0"))
    rc.initialize = rc.finalize = False  # under python -E or -I, mpi4py reads no variables
    try:
        yield
    finally:
        for field, (attribute, variable) in settings.items():
            setattr(rc, field, attribute)
            del os.environ[names[field]]
            if variable is not None:
                os.environ[names[field]] = variable
