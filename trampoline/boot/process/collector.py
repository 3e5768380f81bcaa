"""Keeping torch's objects away from the garbage collector, at no cost to the program's finalizers.

Importing torch makes 250,000 objects that all stay. Scanning them as they are made, and again at shutdown, is a quarter
of a short process's time, so they are frozen. The program's own objects never are. But a frozen object is never freed,
and it may refer to one of the program's, such as a hook that holds an open file. So if anything that may have a
finalizer is still alive at shutdown, everything is thawed and collected as usual.
"""

import ctypes
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, ModuleType

# The modules whose C types do nothing but release memory when an object is freed.
_NO_FINALIZERS = {
    *("builtins", "_abc", "_contextvars", "_ctypes", "_struct", "_thread", "collections", "datetime"),
    *("functools", "itertools", "operator", "re", "types", "weakref"),
}
_PLAIN_TORCH_TYPES = ("TensorBase", "device")
_OF_GROUPS = ("torch._C._distributed_c10d", "torch.distributed.distributed_c10d")


def freeze_all_but_main() -> None:
    """Freeze what exists before the program starts, except `__main__` and libraries' objects with a `__del__`."""
    objects, main = gc.get_objects(), sys.modules["__main__"]
    with_del = {kind for kind in set(map(type, objects)) if _has_own_del(kind)}
    gc.freeze()
    _thaw([main, vars(main), *(one for one in objects if type(one) in with_del)])


def _has_own_del(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    is_known = package in ("torch", __name__.partition(".")[0]) or package in sys.stdlib_module_names
    return not is_known and any("__del__" in vars(base) for base in kind.__mro__)


@contextmanager
def freezing_new_objects(module: ModuleType) -> Iterator[None]:
    """A context for a module's import. The objects that it makes are not scanned, and are frozen at the end."""
    was_enabled, namespace = gc.isenabled(), vars(module)
    earlier = [one for one in gc.get_objects() if one is not namespace]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        _thaw(earlier)
        if was_enabled:
            gc.enable()


def thaw_at_shutdown_if_needed(are_groups_leaked: bool) -> None:
    """Plants the check in a new module. Python collects once more after atexit, and then clears that module first.

    Leaked process groups are never freed, so they and what belongs to them are no reason to thaw.
    """
    module = sys.modules["_trampoline_shutdown"] = ModuleType("_trampoline_shutdown")
    vars(module)["check"] = _ShutdownCheck(are_groups_leaked)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(module))


class _ShutdownCheck:
    """When it is freed, it thaws and collects everything if any survivor may have a finalizer."""

    def __init__(self, are_groups_leaked: bool) -> None:
        self._ignored_modules = _OF_GROUPS if are_groups_leaked else ()
        self._has_triton = "triton" in sys.modules  # its nanobind prints each object that shutdown has not freed

    def __del__(self) -> None:
        survivors = gc.get_objects()
        # A C type's objects may be unknown to the collector, but those that hold them are not.
        kinds = set(map(type, survivors + gc.get_referents(*survivors))) - {_ShutdownCheck}
        kinds = {kind for kind in kinds if kind.__module__ not in self._ignored_modules}
        del survivors
        if self._has_triton or any(map(_may_have_finalizer, kinds)):
            gc.unfreeze()
            gc.collect()


def _may_have_finalizer(kind: type) -> bool:
    for base in kind.__mro__:
        is_written_in_c = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        is_only_memory = base.__module__ in _NO_FINALIZERS or base.__name__ in _PLAIN_TORCH_TYPES
        if "__del__" in vars(base) or (is_written_in_c and not is_only_memory):
            return True
    return False


def _thaw(objects: Iterable[object]) -> None:
    """Unfreezes these objects alone. Tracking an object anew moves it to the youngest generation."""
    prototype = ctypes.PYFUNCTYPE(None, ctypes.py_object)
    untrack, track = (prototype((f"PyObject_GC_{verb}", ctypes.pythonapi)) for verb in ("UnTrack", "Track"))
    for one in map(ctypes.py_object, filter(gc.is_tracked, objects)):
        untrack(one)
        track(one)
