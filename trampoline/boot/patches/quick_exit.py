"""The interpreter's shutdown, for a forked rank that has raised and may be restarted.

Tearing down torch's modules makes a forked process copy most of the template's pages, which would be most of a
restart's time. So once threads are joined and atexit has run, only the program's own objects are finalized.

C's exit handlers include torch's static destructors, which take 0.25 s more. They run in the rank that failed first.
A rank that only lost its peer skips them, as it does under torchrun, whose SIGTERM comes before them.
"""

import ctypes
import gc
import sys
from contextlib import suppress
from typing import Any


def finalize_program(status: int, is_secondary: bool) -> None:
    objects = gc.get_objects()  # the template's are frozen, and not among them
    plain_files = [thing for thing in objects if type(thing).__module__ == "_io"]
    _flush(plain_files)
    for thing in objects:
        if type(thing).__module__ != "_io":  # those stay open, for the finalizers that write to them
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(thing))
    _flush([*plain_files, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    ctypes.pythonapi.fflush(None)
    (ctypes.pythonapi._exit if is_secondary else ctypes.pythonapi.exit)(status)


def _flush(files: list[Any]) -> None:
    for file in files:
        with suppress(Exception):
            file.flush()
