"""`inspect.getmodule`, while torch loads: to find a frame's module, it would make 10,000 lstat calls."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_module_scan() -> Iterator[None]:
    real = inspect.getmodule

    def getmodule(thing: Any, *rest: Any) -> Any:
        return (inspect.isframe(thing) and sys.modules.get(thing.f_globals.get("__name__", ""))) or real(thing, *rest)

    inspect.getmodule = getmodule  # type: ignore[assignment]
    try:
        yield
    finally:
        inspect.getmodule = real
