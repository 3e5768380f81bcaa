"""The program's lines that the template follows before its next import: variables, `sys.path` and filters of warnings.

All are taken back before the fork, so that a rank sees none until its own line has run.
"""

import ast
import builtins
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from ..source.libraries import SHARED
from .harmless import is_quiet_filter
from .scope import Scope, one_of
from .watch import on_reading_variables

# What a constant may be made of, besides literals and other constants.
_is_constant = one_of(
    *("str", "int", "bool", "min", "max", "*Warning", "typing.TYPE_CHECKING"),
    *("sys.version_info", "sys.platform", "sys.path", "platform.system", "os.cpu_count"),
    *("os.environ", "os.environ.get", "os.getenv", "os.getcwd", "os.name", "os.sep", "os.pathsep", "pathlib.Path"),
    *(f"os.path.{name}" for name in ("join", "dirname", "basename", "abspath", "realpath", "normpath", "expanduser")),
)
_AVAILABLE = {f"is_{name}_available" for name in SHARED}  # as transformers and diffusers have them
_ATTRIBUTES = {"parent", "parents", "resolve", "absolute", "as_posix", "joinpath", "lower", "strip", "split", "format"}
_SYNTAX = ast.Constant | ast.Call | ast.BinOp | ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Subscript | ast.IfExp
_MORE_SYNTAX = ast.Tuple | ast.Dict | ast.JoinedStr | ast.FormattedValue | ast.Slice


class Unknown(Exception):
    """The value is no constant, or could differ between ranks."""


class Settings:
    """`rank_variables` loses each one that the program sets to a constant."""

    def __init__(self, rank_variables: set[str]) -> None:
        self._rank_variables = rank_variables
        self._variables: dict[str, str] = {}
        self._undo = ExitStack()

    @contextmanager
    def for_a_while(self) -> Iterator[None]:
        with self._undo:
            yield

    def overruled(self) -> str:
        """Names a variable of the program's that an import has changed. A rank's own line would change it back."""
        return next((name for name, value in self._variables.items() if os.environ.get(name) != value), "")

    def value(self, node: ast.expr, scope: Scope) -> Any:
        """Raises Unknown unless the expression is a constant."""

        def refuse(name: str) -> None:
            if name in self._rank_variables:
                raise Unknown

        try:
            names = dict(_names_in(node, scope))
            with on_reading_variables(refuse):
                return eval(compile(ast.Expression(node), scope.path, "eval", dont_inherit=True), names)
        except Exception:
            raise Unknown from None

    def follow(self, statement: ast.stmt, scope: Scope) -> bool:
        """Makes the setting, if the statement is one and has constants alone. Returns whether it has."""
        with suppress(Unknown, TypeError, ValueError, AssertionError):  # the rank reports a line that is wrong
            match statement:
                case ast.Assign([ast.Subscript(owner, name)], value) if scope.resolve(owner) == "os.environ":
                    self._set_variables({self.value(name, scope): self.value(value, scope)})
                    return True
                case ast.Expr(ast.Call() as call) if function := self._stand_in(scope.resolve(call.func), call):
                    keywords = {str(one.arg): self.value(one.value, scope) for one in call.keywords}
                    function(*(self.value(one, scope) for one in call.args), **keywords)
                    return True
        return False

    def _stand_in(self, function: str, call: ast.Call) -> Callable[..., None] | None:
        if is_quiet_filter(function, call):
            return functools.partial(self._add_filter, _find(function))
        stand_ins: dict[str, Callable[..., None]] = {
            "os.environ.update": self._set_variables,
            "os.environ.setdefault": self._set_default,
            "sys.path.insert": self._insert_path,
            "sys.path.append": functools.partial(self._insert_path, sys.maxsize),
        }
        return stand_ins.get(function)

    def _set_variables(self, variables: Any = (), /, **more: str) -> None:
        for name, value in dict(variables, **more).items():
            self._rank_variables.discard(name)
            before = os.environ.get(name)
            os.environ[name] = self._variables[name] = value
            self._undo.callback(_restore_variable, name, before)

    def _set_default(self, name: str, value: str) -> None:
        if name not in self._rank_variables and name not in os.environ:
            self._set_variables({name: value})

    def _insert_path(self, index: int, directory: str) -> None:
        if not isinstance(directory, str):
            raise Unknown
        directory = _Entry(directory)
        sys.path.insert(index, directory)
        self._undo.callback(_remove, sys.path, directory)

    def _add_filter(self, add: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = list(warnings.filters)
        add(*args, **kwargs)
        for entry in warnings.filters:
            if entry not in before:
                self._undo.callback(_remove, warnings.filters, entry)


class _Entry(str):
    """A string with an identity of its own, so that it can be told from an equal entry of `sys.path`."""


def _remove(entries: Any, entry: object) -> None:
    entries[:] = [one for one in entries if one is not entry]


def _restore_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value


def _names_in(node: ast.AST, scope: Scope) -> Iterator[tuple[str, object]]:
    """The names that a constant needs, with their values. Raises Unknown for any other expression."""
    dotted = scope.resolve(node)
    if isinstance(node, ast.Name) and node.id in scope.values:
        yield node.id, scope.values[node.id]
    elif _is_constant(dotted) or dotted.rpartition(".")[2] in _AVAILABLE:
        root = next(one for one in ast.walk(node) if isinstance(one, ast.Name))
        yield root.id, _find(scope.resolve(root))
    elif isinstance(node, ast.Attribute) and node.attr in _ATTRIBUTES:
        yield from _names_in(node.value, scope)
    elif isinstance(node, _SYNTAX | _MORE_SYNTAX) or not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child, scope)
    else:
        raise Unknown


def _find(dotted: str) -> Any:
    """What a dotted name stands for, in a module that the template has imported."""
    first, *rest = dotted.split(".")
    return functools.reduce(getattr, rest, sys.modules.get(first) or getattr(builtins, first))
