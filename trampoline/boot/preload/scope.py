"""What the names in a file stand for, as far as its source tells without being run."""

import ast
import builtins
import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..source.modules import place

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Stop(Exception):
    """The template reads no further. Its text is the line."""


def one_of(*patterns: str) -> Callable[[str], object]:
    """A test for dotted names. A * stands for any text."""
    exact = {pattern for pattern in patterns if "*" not in pattern}
    wild = re.compile("|".join(fnmatch.translate(pattern) for pattern in patterns if "*" in pattern) or "(?!)")
    return lambda name: name in exact or wild.match(name)


@dataclass
class Scope:
    """The names of a module, or of a class or function in it."""

    path: str
    module: str
    package: str
    modules: dict[str, "Scope"]  # all that have been read
    names: dict[str, str] = field(default_factory=dict)  # "np": "numpy". The program's own objects have "".
    values: dict[str, object] = field(default_factory=dict)  # those that are the same in every rank
    definitions: dict[str, tuple[Definition, "Scope"]] = field(default_factory=dict)  # by dotted name; shared by all

    def inner(self) -> "Scope":
        return replace(self, names=dict(self.names), values=dict(self.values))

    def bind(self, name: str, dotted: str = "") -> None:
        self.names[name] = dotted
        self.values.pop(name, None)

    def define(self, node: Definition) -> None:
        dotted = f"{self.module}:{node.lineno}"
        self.definitions[dotted] = node, self
        self.bind(node.name, dotted)

    def resolve(self, node: ast.AST) -> str:
        """The dotted name of an expression such as `np.random.seed`. It is empty for any other."""
        match node:
            case ast.Name(name):
                return self.names.get(name, name if hasattr(builtins, name) else "")
            case ast.Attribute(owner, name):
                return self.attribute(self.resolve(owner), name)
        return ""

    def attribute(self, owner: str, name: str) -> str:
        if not owner or owner in self.definitions:
            return ""
        dotted = f"{owner}.{name}"
        return self.modules[owner].names.get(name, dotted) if owner in self.modules else dotted

    def stop_at(self, node: ast.stmt | ast.expr) -> Stop:
        return Stop(place(self.path, node.lineno))
