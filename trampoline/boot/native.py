"""Every call that boot makes through ctypes: into libc, Python's C API, MPI and PMIx."""

import ctypes
import gc
from collections.abc import Callable
from contextlib import suppress

_SA_RESTART = 0x10000000
_SA_RESETHAND = 0x80000000

_libc = ctypes.CDLL(None)
_libc.fdopen.restype = ctypes.c_void_p


def leak(*objects: object) -> None:
    """Keeps these from ever being freed, also by Python's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


def call_in_main_thread(function: Callable[[], None]) -> None:
    """It runs as a signal's handler would: before that thread's next line of Python."""

    @ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
    def callback(_: object) -> int:
        function()
        return 0

    leak(callback)
    ctypes.pythonapi.Py_AddPendingCall(callback, None)


def set_method(kind: type, name: str, method: object) -> None:
    """As `setattr`, which a C type refuses."""
    with suppress(TypeError, ValueError):
        (methods,) = gc.get_referents(vars(kind))
        methods[name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


# After Python's shutdown, when none of our code can run any more. Of each kind, the last to be added runs first.


def write_after_shutdown(fd: int, text: bytes) -> bool:
    """The text waits in the buffer of a C stream, and an exit function flushes all of those. False if it cannot."""
    if not hasattr(_libc, "fcloseall") or ctypes.pythonapi.Py_AtExit(_libc.fcloseall):
        return False
    _libc.fputs(text, ctypes.c_void_p(_libc.fdopen(fd, b"w")))
    return True


def finalize_mpi_after_shutdown(extension: str) -> bool:
    """`extension` is mpi4py's. A preloaded tool, such as Darshan, wraps the function in the global namespace."""
    found = (getattr(library, "MPI_Finalize", None) for library in (_libc, ctypes.CDLL(extension)))
    function = next(filter(None, found), None)
    return bool(function) and ctypes.pythonapi.Py_AtExit(function) == 0


def read_at_exit(fd: int) -> None:
    """Has the process flush C's streams and then wait for the pipe's end. This comes after the two above."""
    _libc["__cxa_atexit"](_libc.fgetc, ctypes.c_void_p(_libc.fdopen(fd, b"r")), None)
    _libc["__cxa_atexit"](_libc.fflush, None, None)


def finalize_pmix(library: str) -> None:
    pmix = ctypes.CDLL(library)
    for _ in range(8):  # each PMIx_Init is counted
        if pmix.PMIx_Initialized():
            pmix.PMIx_Finalize(None, ctypes.c_size_t(0))


class _SigAction(ctypes.Structure):
    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    ]


def catch_once(number: int) -> bool:
    """Gives a signal a handler that does nothing, unless it is ignored or has one. Returns whether it has come since.

    The kernel takes the handler off when it delivers the signal. That keeps the flags, unlike a program's reset.
    """
    current = _SigAction()
    if _libc.sigaction(number, None, ctypes.byref(current)) != 0 or current.handler:
        return False
    do_nothing = ctypes.cast(_libc.getpid, ctypes.c_void_p).value
    _libc.sigaction(number, ctypes.byref(_SigAction(handler=do_nothing, flags=_SA_RESTART | _SA_RESETHAND)), None)
    return bool(current.flags & _SA_RESETHAND)
