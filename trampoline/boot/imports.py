"""Importing torch, and acting when the program imports a module."""

import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ..errors import Problem

_Around = Callable[[], AbstractContextManager[object]]


def import_torch(needed_for: str) -> Any:
    cpus = os.sched_getaffinity(0)
    try:
        with _without_module_scan():
            import torch.distributed
    except (ImportError, OSError) as error:
        cause = f"{needed_for} needs torch, which {sys.executable} cannot import ({error})."
        raise Problem(cause, "install torch for that Python; a program without torch takes --no-dist-init") from None
    if os.sched_getaffinity(0) != cpus:
        _unpin(cpus)
    if not torch.distributed.is_available():
        raise Problem(f"torch {torch.__version__} was built without torch.distributed.", "install another build")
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
def _without_module_scan() -> Iterator[None]:
    """torch asks for a frame's module, and `inspect` would resolve every module's path to tell: 10,000 lstat calls."""
    real = inspect.getmodule

    def getmodule(thing: Any, *rest: Any) -> Any:
        return (inspect.isframe(thing) and sys.modules.get(thing.f_globals.get("__name__", ""))) or real(thing, *rest)

    inspect.getmodule = getmodule  # type: ignore[assignment]
    try:
        yield
    finally:
        inspect.getmodule = real


def after_import(name: str, action: Callable[[], object]) -> None:
    @contextmanager
    def around() -> Iterator[None]:
        yield
        action()

    if name in sys.modules:
        action()
    else:
        around_import(name, around)


def around_import(name: str, around: _Around) -> None:
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.pending[name] = around


class _Finder:
    def __init__(self) -> None:
        self.pending: dict[str, _Around] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (around := self.pending.pop(name, None)):
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.pending[name] = around  # the caller may only be looking
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, around)
        return spec


class _Loader:
    def __init__(self, loader: Any, around: _Around) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _finder.pending.pop(module.__spec__.name, None)
        with self._around():
            self._loader.exec_module(module)


_finder = _Finder()
