"""`sys.meta_path`: the other patches must wait until the program imports their module."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

_Around = Callable[[], AbstractContextManager[object]]


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once the module has been imported, which may be now."""

    @contextmanager
    def around() -> Iterator[None]:
        yield
        action()

    if name in sys.modules:
        action()
    around_import(name, around)


def around_import(name: str, around: _Around) -> None:
    """The module will run inside this context, if it has not been imported yet."""
    if name in sys.modules:
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.add(name, around)


class _Finder:
    """Finds a module as the other finders would, and gives it a loader that enters our contexts."""

    def __init__(self) -> None:
        self._pending: dict[str, list[_Around]] = {}

    def add(self, name: str, around: _Around) -> None:
        self._pending.setdefault(name, []).append(around)

    def forget(self, name: str) -> None:
        self._pending.pop(name, None)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if not (around := self._pending.pop(name, None)):
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._pending[name] = around  # the caller may only be looking
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, around)
        return spec


class _Loader:
    def __init__(self, loader: Any, around: list[_Around]) -> None:
        self._loader, self._around = loader, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        _finder.forget(module.__spec__.name)
        with ExitStack() as stack:
            for around in reversed(self._around):  # the first to be added is the first to end
                stack.enter_context(around())
            self._loader.exec_module(module)


_finder = _Finder()
