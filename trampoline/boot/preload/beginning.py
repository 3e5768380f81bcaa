"""Reading how a program begins, for the imports that the template can do in its place. docs/torchrun.md has the rule.

Only listed libraries run in the template. All other modules are read, up to the first line that could change a later
import. Code is *sure* if every rank will come to it. Other code, as under an `if`, is only checked.
"""

import ast
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import ModuleType

from ..program import Program
from ..source import libraries
from ..source.modules import absolute_name, find_spec, is_installed, package_of
from ..source.own import parse
from . import harmless
from .scope import Definition, Scope, Stop
from .settings import Settings, Unknown

_IMMUTABLE = (str, int, bool, type(None), os.PathLike)


class Beginning:
    """`share` runs an import statement in the template. It raises what the program could catch there."""

    def __init__(self, program: Program, settings: Settings, share: Callable[[str], None]) -> None:
        self._program, self._settings, self._share = program, settings, share
        self._main = Scope(program.filename, "__main__", "", {})
        self._were_sure: dict[str, bool] = {}  # each module that has been read
        self._checked: set[Definition] = set()
        self._tries = 0  # in how many the reading is; an error may skip a setting there
        self.shared: dict[str, None] = {}  # the listed libraries, in order
        self.line = ""  # of the import that is being shared

    def read(self) -> str:
        """Returns the line at which it has stopped, if it has."""
        program = self._program
        try:
            if program.kind == "module":
                if parent := program.target.rpartition(".")[0]:  # it may be a listed library's
                    self._load(parent, [], True)
                spec = find_spec(program.target)
                is_package = spec and spec.submodule_search_locations is not None
                self._module(f"{program.target}.__main__" if is_package else program.target, True, "__main__")
            elif tree := parse(program.source()):
                self._main.values.update(__name__="__main__", __file__=program.filename)
                self._block(tree.body, self._main, True)
        except Stop as stop:
            return str(stop) or self.line
        except (ImportError, RecursionError):  # each rank meets the first again
            return self.line
        return ""

    # Statements.

    def _block(self, statements: Sequence[ast.stmt], scope: Scope, is_sure: bool) -> None:
        for statement in statements:
            self._statement(statement, scope, is_sure)
            if is_sure and not isinstance(statement, Definition):
                is_sure = not any(isinstance(node, ast.Return) for node in ast.walk(statement))

    def _statement(self, statement: ast.stmt, scope: Scope, is_sure: bool) -> None:
        if is_sure and not self._tries and self._settings.follow(statement, scope):
            return
        match statement:
            case ast.Import() | ast.ImportFrom():
                if is_sure:
                    self.line = str(scope.stop_at(statement))
                self._import(statement, scope, is_sure)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._definition(statement, scope, is_sure)
            case ast.If(test, body, orelse):
                try:
                    branch = body if self._settings.value(test, scope) else orelse
                except Unknown:
                    self._expression(test, scope, is_sure)
                    branch, is_sure = [*body, *orelse], False
                self._block(branch, scope, is_sure)
            case ast.Try():
                self._try(statement, scope, is_sure)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                self._assign(name, value, scope, is_sure)
            case ast.Expr(ast.Call(function, [], [])) if is_sure and (found := _plain_function(function, scope)):
                self._block(found[0].body, _body_scope(*found), is_sure=True)  # as `main()`
            case ast.Global() | ast.Nonlocal() | ast.Match():
                raise scope.stop_at(statement)
            case ast.For() | ast.While():
                for node in ast.walk(statement):  # the next round sees what this one has bound
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        scope.bind(node.id)
                self._parts(statement, scope, False)
            case _:
                self._parts(statement, scope, is_sure)

    def _parts(self, node: ast.AST, scope: Scope, is_sure: bool) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                self._statement(child, scope, False)
            elif isinstance(child, ast.expr):
                self._expression(child, scope, is_sure)
            else:
                self._parts(child, scope, is_sure)

    def _assign(self, name: str, value: ast.expr, scope: Scope, is_sure: bool) -> None:
        if scope.resolve(value) not in sys.modules:  # a second name for a module is followed
            self._expression(value, scope, is_sure)
        if not is_sure and isinstance(value, ast.Constant):
            scope.bind(name, scope.names.get(name, ""))
            return  # as `except ImportError: wandb = None`, after which it may still be the module
        constant = {}
        with suppress(Unknown):
            if is_sure and isinstance(found := self._settings.value(value, scope), _IMMUTABLE):
                constant = {name: found}
        scope.bind(name, harmless.OWN_LOGGER if harmless.is_own_logger(value, scope) else scope.resolve(value))
        scope.values.update(constant)

    def _try(self, statement: ast.Try, scope: Scope, is_sure: bool) -> None:
        """Its first imports are sure. Whatever follows them may be skipped, by an error that only a rank meets."""
        rest = [*statement.body, *statement.orelse]
        self._tries += 1
        try:
            while rest and isinstance(rest[0], ast.Import | ast.ImportFrom):
                self._statement(rest.pop(0), scope, is_sure)
        except ImportError:
            if not statement.handlers:
                raise
            rest = []
        finally:
            self._tries -= 1
        self._block([*rest, *(one for handler in statement.handlers for one in handler.body)], scope, False)
        self._block(statement.finalbody, scope, is_sure)

    def _definition(self, node: Definition, scope: Scope, is_sure: bool) -> None:
        for decorator in node.decorator_list:
            function = decorator.func if isinstance(decorator, ast.Call) else decorator
            package = package_of(scope.resolve(function))
            if not (libraries.is_shared(package) or package in libraries.IN_EACH_RANK):
                self._call(function, scope)
            if isinstance(decorator, ast.Call):
                self._arguments(decorator, scope, is_sure)
        if isinstance(node, ast.ClassDef):
            for base in (*node.bases, *(one.value for one in node.keywords)):
                self._expression(base, scope, is_sure)
            self._block(node.body, scope.inner(), False)
        else:
            for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
                self._expression(default, scope, is_sure)
        scope.define(node)

    # Expressions.

    def _expression(self, node: ast.expr, scope: Scope, is_sure: bool) -> None:
        """Raises Stop unless it is harmless."""
        dotted = scope.resolve(node)
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                scope.bind(name)
            case ast.Attribute(owner, _, ast.Store() | ast.Del()) | ast.Subscript(owner, _, ast.Store() | ast.Del()):
                if harmless.is_harmless_setting(dotted):
                    self._load_lazy_parts(dotted, is_sure)
                elif _is_own(owner, scope):
                    self._parts(node, scope, is_sure)
                else:
                    raise scope.stop_at(node)
            case ast.Subscript(owner, other) | ast.Compare(other, [ast.In() | ast.NotIn()], [owner]) if scope.resolve(
                owner
            ) in ("os.environ", "sys.path"):
                self._expression(other, scope, is_sure)
            case ast.Call(function):
                if not harmless.is_quiet_filter(scope.resolve(function), node):
                    self._call(function, scope)
                self._expression(function, scope, is_sure)
                self._arguments(node, scope, is_sure)
            case ast.Name() | ast.Attribute() if dotted:
                if harmless.is_import_state(dotted) or dotted in sys.modules:  # whoever gets it could change it
                    raise scope.stop_at(node)
                self._load_lazy_parts(dotted, is_sure)
            case ast.Lambda() | ast.Constant():
                pass
            case _:
                self._parts(node, scope, is_sure)

    def _arguments(self, call: ast.Call, scope: Scope, is_sure: bool) -> None:
        only_looks = scope.resolve(call.func) in ("hasattr", "getattr", "dir")
        for argument in (*call.args, *(one.value for one in call.keywords)):
            if not (only_looks and scope.resolve(argument) in sys.modules):
                self._expression(argument, scope, is_sure)

    def _call(self, function: ast.expr, scope: Scope) -> None:
        """Raises Stop unless a call of this is harmless. One of the program's own functions is read for that."""
        dotted = scope.resolve(function)
        method = function.attr if isinstance(function, ast.Attribute) else ""
        if dotted in scope.definitions:
            self._own_callable(*scope.definitions[dotted])
        elif not (
            harmless.is_harmless_function(dotted)
            or (method in harmless.READING_METHODS and not dotted.startswith("sys.modules"))
            or (method in harmless.OWN_METHODS and not dotted)
        ):
            raise scope.stop_at(function)

    def _own_callable(self, node: Definition, scope: Scope) -> None:
        """A function may return or call those that it defines, as a decorator does."""
        if node in self._checked:
            return
        self._checked.add(node)
        inner = _body_scope(node, scope)
        functions = [one for one in node.body if isinstance(one, ast.FunctionDef)]
        if isinstance(node, ast.ClassDef):
            for base in node.bases:
                self._call(base, scope)
            functions = [one for one in functions if one.name in ("__new__", "__init__", "__post_init__")]
        else:
            self._block(node.body, inner, False)
        for function in functions:
            self._own_callable(function, inner)

    # Imports.

    def _import(self, statement: ast.Import | ast.ImportFrom, scope: Scope, is_sure: bool) -> None:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                self._load(alias.name, [], is_sure)
                name = alias.asname or package_of(alias.name)
                scope.bind(name, alias.name if alias.asname else name)
            return
        module = absolute_name(statement, scope.package)
        self._load(module, [alias.name for alias in statement.names], is_sure)
        for alias in statement.names:
            if alias.name != "*":
                scope.bind(alias.asname or alias.name, scope.attribute(module, alias.name))
            elif module in scope.modules:
                for name, dotted in list(scope.modules[module].names.items()):
                    scope.bind(name, dotted)

    def _load(self, module: str, names: list[str], is_sure: bool) -> None:
        package = package_of(module)
        if module == "__future__":
            return
        if libraries.is_shared(package) and self._is_installed(package):
            if is_sure:
                self._share(f"from {module} import {', '.join(names)}" if names else f"import {module}")
                if package in libraries.SHARED:
                    self.shared[package] = None
        elif package in libraries.IN_EACH_RANK and self._is_installed(package):
            for below in filter(find_spec, libraries.IN_EACH_RANK[package]):
                self._load(below, [], is_sure)
        else:
            self._module(module, is_sure)
            bound = self._main.modules[module].names if module in self._main.modules else {}
            for submodule in filter(find_spec, (f"{module}.{name}" for name in names if name not in bound)):
                self._module(submodule, is_sure)

    def _module(self, name: str, is_sure: bool, run_as: str = "") -> None:
        """Reads a module that each rank will run, after its parents."""
        if parent := name.rpartition(".")[0]:
            self._module(parent, is_sure)
        if name in sys.modules or self._were_sure.get(name) in (True, is_sure):
            return
        if not (spec := find_spec(name)):
            if is_sure:
                raise ImportError(name)
            return
        self._were_sure[name] = is_sure
        path, main = spec.origin or "", self._main
        scope = main.modules[name] = Scope(path, name, spec.parent or "", main.modules, definitions=main.definitions)
        scope.values.update(__name__=run_as or name, __file__=path)
        if path:  # a namespace package has no code
            self._block(_statements_in(path), scope, is_sure)

    def _is_installed(self, package: str) -> bool:
        """False also where a module of the user's has the library's name."""
        if package in sys.modules:
            return True
        origin = (spec := find_spec(package)) and spec.origin
        return origin in ("built-in", "frozen") or bool(origin and is_installed(origin, self._program.directory))

    def _load_lazy_parts(self, dotted: str, is_sure: bool) -> None:
        """A name such as `transformers.Trainer` imports its module when it is first read."""
        for owner, name, module in _steps_of(dotted) if is_sure and package_of(dotted) in self.shared else ():
            if name not in vars(module):
                with suppress(AttributeError):
                    self._share(f"import {package_of(owner)}; {owner}.{name}")


def _steps_of(dotted: str) -> Iterator[tuple[str, str, ModuleType]]:
    """Each module on the way of a dotted name, with its name and that of the next attribute."""
    owner, *names = dotted.split(".")
    module: object = sys.modules.get(owner)
    for name in names:
        if not isinstance(module, ModuleType):
            return
        yield owner, name, module
        owner, module = f"{owner}.{name}", vars(module).get(name)


def _statements_in(path: str) -> list[ast.stmt]:
    """Raises Stop for a module that cannot be read, such as a compiled one."""
    with suppress(OSError), open(path, "rb") as file:
        if path.endswith(".py") and (tree := parse(file.read())):
            return tree.body
    raise Stop


def _is_own(node: ast.expr, scope: Scope) -> bool:
    """Whether it is an object that the code has made or defined, as opposed to a module or a library's object."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    dotted = scope.resolve(node)
    return isinstance(node, ast.Name) and (not dotted or dotted in scope.definitions)


def _plain_function(node: ast.expr, scope: Scope) -> tuple[ast.FunctionDef, Scope] | None:
    """The function of the program's that this names, if a call just runs its body."""
    found, home = scope.definitions.get(scope.resolve(node), (None, scope))
    if not isinstance(found, ast.FunctionDef) or found.decorator_list:
        return None
    return None if any(isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(found)) else (found, home)


def _body_scope(node: Definition, scope: Scope) -> Scope:
    inner = scope.inner()
    if not isinstance(node, ast.ClassDef):
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                inner.bind(argument.arg)
    return inner
