"""The program's own source: the script, the package under `-m`, and the modules outside installed packages."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FrameType

from ..program import Program
from .modules import absolute_name, find_spec, is_installed, package_of

_WRAPPER = package_of(__name__)
_NOTHING = ast.Module([], [])


class OwnSource:
    """Tells which code is the program's own, and parses files once each."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._trees: dict[str, ast.Module] = {}
        self._is_own: dict[str, bool] = {}
        self._packages = {package_of(program.target)} if program.kind == "module" else set()
        if program.is_command:  # such as pip makes for a package's entry point
            self._packages = set(map(package_of, imported_modules(self.tree(program.filename), "")))
        self._packages -= {"torch", *sys.stdlib_module_names}

    def runs_in(self, frame: FrameType) -> bool:
        return self.has(frame.f_code.co_filename, module_of(frame))

    def has(self, path: str, module: str) -> bool:
        if path not in self._is_own:
            package = package_of(module)
            is_library = package == _WRAPPER or path.startswith("<") or is_installed(path, self._program.directory)
            self._is_own[path] = path == self._program.filename or package in self._packages or not is_library
        return self._is_own[path]

    def text(self, path: str) -> bytes:
        if path == self._program.filename:
            return self._program.source()
        with suppress(OSError), open(path, "rb") as file:
            return file.read()
        return b""

    def tree(self, path: str) -> ast.Module:
        """It is empty if the file is not Python's source."""
        if path not in self._trees:
            self._trees[path] = parse(self.text(path)) or _NOTHING
        return self._trees[path]

    def on_stack(self, frame: FrameType) -> dict[str, str]:
        """The script and the own files on this stack, each with the package for its relative imports."""
        found = {self._program.filename: ""} if self._program.filename else {}
        return found | self._own_among((one.f_code.co_filename, one.f_globals) for one in stack(frame))

    def loaded(self) -> dict[str, str]:
        """The same for the own modules that are loaded. The program may have found some by their names."""
        return self._own_among(loaded_files(self._maybe_own_packages()))

    def with_imported(self, files: dict[str, str]) -> Iterator[tuple[str, list[str]]]:
        """Those files, and all own ones that they import anywhere. Each comes with the libraries that it imports."""
        queue, seen = list(files.items()), set(files)
        for path, package in queue:
            others = []
            for module in imported_modules(self.tree(path), package):
                own = self._find(module)
                if not own:
                    others.append(module)
                elif own[0] not in seen:
                    seen.add(own[0])
                    queue.append(own)
            yield path, others

    def _own_among(self, files: Iterable[tuple[str, dict[str, object]]]) -> dict[str, str]:
        own = ((path, names) for path, names in files if self.has(path, str(names.get("__name__"))))
        return {path: str(names.get("__package__") or "") for path, names in own}

    def _maybe_own_packages(self) -> set[str]:
        """The loaded ones, without those whose own file shows them to be installed."""
        packages = {name for name in list(sys.modules) if "." not in name} - {_WRAPPER}
        files = ((package, _file_and_namespace(package)[0]) for package in packages - sys.stdlib_module_names)
        return {package for package, path in files if not path or self.has(path, package)}

    def _find(self, module: str) -> tuple[str, str] | None:
        """The file and package of an own module."""
        if (package := package_of(module)) != module and package not in self._packages:
            path = _file_and_namespace(package)[0]
            if path and not self.has(path, package):  # no need to search a library
                return None
        spec = find_spec(module)
        is_own = spec and spec.origin and spec.origin.endswith(".py") and self.has(spec.origin, module)
        return (spec.origin or "", spec.parent or "") if spec and is_own else None


def parse(source: bytes) -> ast.Module | None:
    import warnings

    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of escapes in strings, which the program's own import reports
        return ast.parse(source)
    return None


def imported_modules(tree: ast.AST, package: str) -> list[str]:
    """All that a file imports anywhere, with their parents. A name after `import` may be a module too."""
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                names += [f"{absolute_name(node, package)}.{alias.name}" for alias in node.names]
    paths = [name.split(".") for name in names]
    return list(dict.fromkeys(".".join(parts[: end + 1]) for parts in paths for end in range(len(parts))))


def loaded_files(packages: set[str]) -> list[tuple[str, dict[str, object]]]:
    """The source file and the namespace of each loaded module of these packages."""
    found = (_file_and_namespace(name) for name in list(sys.modules) if package_of(name) in packages)
    return [(path, namespace) for path, namespace in found if path]


def _file_and_namespace(module: str) -> tuple[str, dict[str, object]]:
    """It runs no lazy module's `__getattr__`."""
    with suppress(AttributeError):
        namespace = object.__getattribute__(sys.modules.get(module), "__dict__")
        if isinstance(path := namespace.get("__file__"), str) and path.endswith(".py") and path.startswith("/"):
            return path, namespace
    return "", {}


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, from the innermost on."""
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
