"""Importing `torch._dynamo` ahead of the program, so that the program cannot tell.

Every optimizer and DDP import it at their first use, and it takes as long as torch. But it reads its settings from the
environment as it loads, and the program may set those first. So its modules are hidden from `sys.modules`. When the
program does import them, each top-level statement that read a variable which has changed since is run again.
"""

import ast
import atexit
import copy
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any

from ... import torch_compat
from .watch import on_reading_variables

_DYNAMO, _INDUCTOR = torch_compat.COMPILER_PACKAGES


@dataclass(frozen=True)
class _Read:
    """A top-level statement has read a variable."""

    module: str
    line: int
    variable: str
    value: str | None


def preload() -> None:
    """Imports Dynamo and hides it, unless the program's own imports have loaded it."""
    if _DYNAMO in sys.modules:
        return
    torch = sys.modules["torch"]
    modules_before, names_before = set(sys.modules), dict(vars(torch))
    with _leaving_no_settings() as reads:
        importlib.import_module(_DYNAMO)
    atexit.register(_put_modules_in_order, list(sys.modules))
    for name, lines in _stale_lines(reads).items():  # so that no rank need parse these files
        _statements_at(str(sys.modules[name].__file__), lines)
    hidden = _HiddenCompiler(reads)
    hidden.hide(set(sys.modules) - modules_before, names_before)
    sys.meta_path.insert(0, hidden)
    atexit.register(hidden.restore, _DYNAMO)  # Dynamo's own exit handlers come next


def _put_modules_in_order(as_imported: list[str]) -> None:
    """Undoes what hiding has done to the order of `sys.modules`. Shutdown clears them from the last to the first.

    A module must outlive those that have imported it: torch has a finalizer that needs optree.
    """
    for name in dict.fromkeys([*as_imported, *sys.modules]):
        if name in sys.modules:
            sys.modules[name] = sys.modules.pop(name)


@contextmanager
def _leaving_no_settings() -> Iterator[list[_Read]]:
    """Takes back the variables and the temporary directory that an import sets. Yields a list of what it reads."""
    environment, tempdir = dict(os.environ.items()), tempfile.tempdir
    places: list[tuple[str, int, str]] = []
    reads: list[_Read] = []

    def note(variable: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame:
            places.append((frame.f_globals.get("__name__", ""), frame.f_lineno, variable))

    with on_reading_variables(note):
        yield reads
    # With the value that the import has left, a statement that sets a variable is always run again.
    reads += [_Read(module, line, name, os.environ.get(name)) for module, line, name in dict.fromkeys(places)]
    for name in set(os.environ) - set(environment):
        del os.environ[name]
    os.environ.update(environment)
    tempfile.tempdir = tempdir


class _HiddenCompiler:
    """The finder and loader that brings back Dynamo, Inductor, and their dependencies, such as sympy."""

    def __init__(self, reads: list[_Read]) -> None:
        self._reads = reads
        self._packages: list[str] = []
        self._modules: dict[str, ModuleType] = {}
        self._torch_names: dict[str, tuple[Any, Any]] = {}  # what Dynamo replaces in `torch`: the old and the new

    def hide(self, new_modules: set[str], names_before: dict[str, Any]) -> None:
        torch = vars(sys.modules["torch"])
        self._packages = [name for name in new_modules if name in (_DYNAMO, _INDUCTOR) or _is_third_party(name)]
        for package in self._packages:
            self._modules.update({name: sys.modules.pop(name) for name in new_modules if _is_in(name, package)})
            if package.startswith("torch."):
                del torch[package.removeprefix("torch.")]
        self._torch_names = {name: (old, torch[name]) for name, old in names_before.items() if torch[name] is not old}
        torch.update({name: old for name, (old, _) in self._torch_names.items()})

    def restore(self, package: str) -> None:
        torch = vars(sys.modules["torch"])
        if package == _DYNAMO:
            for other in set(self._packages) - {_DYNAMO}:
                self.restore(other)
            torch.update({name: new for name, (old, new) in self._torch_names.items() if torch.get(name) is old})
        if package in self._modules:
            if package.startswith("torch."):
                torch[package.removeprefix("torch.")] = self._modules[package]
            sys.modules.update({name: self._modules.pop(name) for name in list(self._modules) if _is_in(name, package)})

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._modules:
            return None
        spec: Any = copy.copy(self._modules[name].__spec__)
        spec.loader = self
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """The import system returns whatever is in `sys.modules` after this."""
        self.restore(placeholder.__name__)
        self._run_stale_statements()

    def _run_stale_statements(self) -> None:
        """Runs those statements of the restored modules again whose variables have changed."""
        due = [read for read in self._reads if read.module not in self._modules]
        self._reads = [read for read in self._reads if read.module in self._modules]
        for name, lines in _stale_lines(due).items():
            if torch_compat.is_config_module(sys.modules[name]):
                torch_compat.reload_config_defaults(sys.modules[name])
            else:
                exec(_statements_at(str(sys.modules[name].__file__), lines), vars(sys.modules[name]))
        if _DYNAMO in self._modules:  # it is yet to be imported, and would only then have loaded most of these
            self._reads += [_Read(one.module, one.line, one.variable, os.environ.get(one.variable)) for one in due]


def _is_third_party(name: str) -> bool:
    return "." not in name and name not in sys.stdlib_module_names and hasattr(sys.modules[name], "__path__")


def _is_in(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _stale_lines(reads: list[_Read]) -> dict[str, tuple[int, ...]]:
    """For each module, the lines that have read a variable which has another value now."""
    stale: dict[str, tuple[int, ...]] = {}
    for read in reads:
        if os.environ.get(read.variable) != read.value and read.module in sys.modules:
            stale[read.module] = (*stale.get(read.module, ()), read.line)
    return stale


@functools.cache
def _statements_at(path: str, lines: tuple[int, ...]) -> CodeType:
    with open(path, "rb") as file:
        tree = ast.parse(file.read())
    tree.body = [one for one in tree.body if any(one.lineno <= line <= (one.end_lineno or 0) for line in lines)]
    return compile(tree, path, "exec", dont_inherit=True)
