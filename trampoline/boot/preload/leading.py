"""The imports that a program would do before anything else, read from its source.

They end at the first statement that could differ between ranks or change a later import. An import of one of the user's
own modules is replaced by that module's leading imports, since the user's code runs only in a rank.
"""

import ast
import importlib.util
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import suppress

from ..program import Program
from ..source.modules import find_spec

# These read the rank or start MPI as they load. watch.py would find that out, but only after a wasted import of torch.
_AFTER_THE_FORK = ("lightning", "lightning_fabric", "pytorch_lightning", "mpi4py")

_Imports = Generator[str, None, bool]  # statements; the result says whether they were all of the code


class Libraries:
    """Tells installed packages and the standard library from the user's own modules."""

    def __init__(self) -> None:
        self._own_roots = {entry for entry in sys.path if not _holds_libraries(entry)}

    def contain(self, path: str) -> bool:
        """A directory that a library has added to `sys.path` counts as the library's."""
        roots = (os.path.abspath(entry) for entry in sys.path if entry not in self._own_roots)
        return any(path.startswith(root + os.sep) for root in roots)


def _holds_libraries(directory: str) -> bool:
    if directory == sys.path[0] and not sys.flags.isolated:
        return False
    stdlib = os.path.dirname(os.__file__)
    if os.path.basename(directory) in ("site-packages", "dist-packages") or directory.startswith(stdlib):
        return True
    with suppress(OSError):  # as after `pip install --target`
        return any(name.endswith(".dist-info") for name in os.listdir(directory))
    return False


def leading_imports(program: Program, libraries: Libraries) -> Iterator[str]:
    """The import statements. Execute each before asking for the next, since it may change where modules are found."""
    reader = _Reader(libraries)
    if program.kind == "module":
        if (yield from reader.own_module(program.target)):
            yield from reader.own_module(f"{program.target}.__main__")
    elif source := program.source():
        yield from reader.code(source, package="")


class _Reader:
    """Walks statements, and into the user's own modules, until one is more than an import or a constant."""

    def __init__(self, libraries: Libraries) -> None:
        self._libraries = libraries
        self._seen: set[str] = set()

    def code(self, source: str | bytes, package: str) -> _Imports:
        try:
            statements = ast.parse(source).body
        except (SyntaxError, ValueError):
            return False
        for statement in statements:
            if not (yield from self._statement(statement, package)):
                return False
        return True

    def own_module(self, name: str) -> _Imports:
        """The leading imports of a module, after those of its parent packages."""
        parent = name.rpartition(".")[0]
        if name in self._seen:
            return True
        self._seen.add(name)
        if parent and not (yield from self.own_module(parent)):
            return False
        spec = find_spec(name)
        if spec and spec.origin is None:  # a namespace package has no code
            return True
        if not (spec and spec.origin and spec.origin.endswith(".py") and os.path.isfile(spec.origin)):
            return False
        with open(spec.origin, "rb") as file:
            source = file.read()
        return (yield from self.code(source, spec.parent or ""))

    def _statement(self, statement: ast.stmt, package: str) -> _Imports:
        match statement:
            case ast.Expr(ast.Constant()) | ast.Assign([ast.Name()], ast.Constant()) | ast.ImportFrom("__future__"):
                return True
            case ast.Import(aliases):
                for alias in aliases:
                    if not (yield from self._import(alias.name, [])):
                        return False
                return True
            case ast.ImportFrom(module, aliases, level) if package or not level:
                name = importlib.util.resolve_name("." * level + (module or ""), package)
                return (yield from self._import(name, [alias.name for alias in aliases]))
        return False

    def _import(self, module: str, names: list[str]) -> _Imports:
        package = module.partition(".")[0]
        if package in _AFTER_THE_FORK:
            return False
        if self._is_library(package):
            yield f"from {module} import {', '.join(names)}" if names else f"import {module}"
            return True
        if not (yield from self.own_module(module)):
            return False
        for submodule in filter(find_spec, (f"{module}.{name}" for name in names)):
            if not (yield from self.own_module(submodule)):
                return False
        return True

    def _is_library(self, package: str) -> bool:
        if package in sys.modules:
            return True
        spec = find_spec(package)
        if not spec:
            return False
        paths = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
        return spec.origin in ("built-in", "frozen") or all(map(self._libraries.contain, paths))
