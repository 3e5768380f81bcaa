"""Finding a module's source without running any of it, and telling the user's own from an installed one."""

import ast
import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

_SITES = {"site-packages", "dist-packages"}
_STDLIB = os.path.dirname(os.__file__)


def find_spec(name: str) -> ModuleSpec | None:
    """As `importlib.util.find_spec`, which would import the module's parents."""
    parent, path = name.rpartition(".")[0], None
    if parent in sys.modules:
        path = getattr(sys.modules[parent], "__path__", ())
    elif parent:
        spec = find_spec(parent)
        path = list(spec.submodule_search_locations or ()) if spec else []
    for finder in sys.meta_path:
        try:
            if spec := finder.find_spec(name, path):
                return spec
        except (AttributeError, KeyError):  # a namespace package looks its parent up in `sys.modules`
            continue
    return None


def package_of(module: str) -> str:
    return module.partition(".")[0]


def absolute_name(statement: ast.ImportFrom, package: str) -> str:
    """The module that the statement names. It raises ImportError where the statement would."""
    return importlib.util.resolve_name("." * statement.level + (statement.module or ""), package)


def is_installed(path: str, program_directory: str) -> bool:
    """Whether a file is in the standard library or in an installed package. An editable one is the user's own."""
    roots = [root for root in map(os.path.abspath, sys.path) if path.startswith(root + os.sep)]
    root = max(roots, key=len, default=os.path.dirname(path))
    return root != program_directory and _holds_libraries(root)


@functools.cache
def _holds_libraries(directory: str) -> bool:
    if _SITES.intersection(directory.split(os.sep)) or directory.startswith(_STDLIB):
        return True
    try:  # as after `pip install --target`
        return any(name.endswith(".dist-info") for name in os.listdir(directory))
    except OSError:
        return False


def place(path: str, line: int) -> str:
    """A line of source, as messages name it."""
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{line}"
