"""Sparing the garbage collector the objects that imports make, at no cost to any finalizer.

torch alone makes 250,000, and they all stay. In a forked rank, each scan of them would also copy their pages.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """A context for an import. Its objects go straight to the oldest generation, which is seldom scanned."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def thaw_for_shutdown() -> None:
    """A frozen object is never freed, and it may hold one of the program's, such as an open file."""
    if gc.get_freeze_count():
        gc.collect()  # this stands for the first of the shutdown's collections, which the next line turns off
        gc.disable()
        gc.unfreeze()
