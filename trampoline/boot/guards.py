"""Whether a caller of `is_initialized()` asks "must I initialize?", as opposed to "am I distributed?".

Before any group exists, the first must be told False, or its `init_process_group` and the arguments are skipped. The
second must be told True, or every rank trains alone. docs/programs.md states the rule.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from . import bytecode
from .bytecode import Flow, Name

_INITS = {"init_process_group", "init_device_mesh"}
_MAX_CALLS = 4  # from the guard down to the init
# Functions in which both answers lead to an init, unless this argument is False.
_OPT_OUTS = {"deepspeed.comm.comm.init_distributed": "dist_init_required"}


def guards_init(frame: FrameType | None, no: object = False, yes: object = True) -> bool:
    """Whether the frame guards an init with its pending call, which returns `no` or `yes`."""
    if not frame:
        return False
    code = frame.f_code
    if opt_out := _OPT_OUTS.get(f"{frame.f_globals.get('__name__')}.{code.co_name}"):
        return frame.f_locals.get(opt_out) is not False
    start, if_no, if_yes, names = _flows(code, frame.f_lasti, no, yes)
    if names:
        scope = {**frame.f_globals, **frame.f_locals}
        if inits := {index for index, name in names.items() if _initializes(name, code, scope, _MAX_CALLS)}:
            always_initializes = not bytecode.follow(code, start, no, stop_at=inits).returns
            return always_initializes or _decides_one_branch(code, if_no, if_yes)
    if len(if_no.returns) == 1 and if_no.returns != if_yes.returns:  # a helper, such as `is_distributed()`
        (returned,) = if_no.returns
        return isinstance(returned, bool) and guards_init(frame.f_back, returned, not returned)
    return False


@functools.cache
def _flows(code: CodeType, call: int, no: object, yes: object) -> tuple[int, Flow, Flow, dict[int, Name]]:
    """Where the code goes on, what follows each answer, and the names that only `no` leads to."""
    start = bytecode.index_after(code, call)
    if_no, if_yes = bytecode.follow(code, start, no), bytecode.follow(code, start, yes)
    only_if_no = if_no.reached - if_yes.reached
    return start, if_no, if_yes, {index: name for index, name in bytecode.names(code).items() if index in only_if_no}


def _decides_one_branch(code: CodeType, *flows: Flow) -> bool:
    """Whether the answer decides just one branch. An attribute, or a variable that others read, may decide more."""
    read_elsewhere = {name for inner in bytecode.nested(code) for name in (*inner.co_names, *inner.co_freevars)}
    if code.co_flags & inspect.CO_OPTIMIZED:  # a function's `global`
        read_elsewhere.update(step.argval for step in bytecode.instructions(code) if step.opname == "STORE_GLOBAL")
    variables = [name for flow in flows for name in flow.variables]
    if any(flow.escapes for flow in flows) or any(len(name) > 1 or name[0] in read_elsewhere for name in variables):
        return False
    # `if not (a or answer)` can take two jumps for one condition, so only a stored answer's jumps are counted.
    return not variables or len({index for flow in flows for index in flow.branches}) == 1


def _initializes(name: Name, code: CodeType, scope: Mapping[str, Any], calls: int) -> bool:
    """Whether calling what `name` stands for in `code` can lead to an init, in at most this many further calls."""
    if _INITS.intersection(name):
        return True
    first, *attributes = name
    found, owner = scope.get(first), None
    if first not in scope and (imported := bytecode.imported_names(code).get(first)):
        level, module, inner = imported
        with suppress(ImportError):
            module = importlib.util.resolve_name("." * level + module, scope.get("__package__"))
        found, attributes = sys.modules.get(module), [*inner, *attributes]
        if not found:
            return _mentions_init(module)
    for attribute in attributes:
        if isinstance(found, ModuleType) and attribute not in vars(found):
            return _mentions_init(f"{found.__name__}.{attribute}")
        found, owner = inspect.getattr_static(found, attribute, None), found
    return calls > 0 and _calls_init(found, owner, calls - 1)


def _calls_init(callee: Any, owner: object, calls: int) -> bool:
    """Whether a callable leads to an init, found without running it. `owner` is what it is an attribute of."""
    kind = type(callee)
    if issubclass(kind, type):
        return _calls_init(inspect.getattr_static(callee, "__init__", None), callee, calls)
    if kind is dict:  # a table of functions
        return any(_calls_init(one, None, calls) for one in callee.values() if type(one) is FunctionType)
    if kind is MethodType:
        return _calls_init(callee.__func__, callee.__self__, calls)
    if kind is functools.partial:
        return _calls_init(callee.func, None, calls)
    if kind is FunctionType and callee.__name__ in _INITS:
        return True
    if wrapped := inspect.getattr_static(callee, "__wrapped__", None):  # a decorator's, or a static or class method's
        wrapped = callee.__func__ if kind in (staticmethod, classmethod) else wrapped
        return calls > 0 and _calls_init(wrapped, owner, calls - 1)
    if kind is not FunctionType or _is_torch_or_stdlib(callee.__module__ or ""):
        return False
    code = callee.__code__
    scope = dict(callee.__globals__)
    for variable, cell in zip(code.co_freevars, callee.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            scope[variable] = cell.cell_contents
    for variable in code.co_varnames:
        scope.pop(variable, None)
    if code.co_varnames[:1] in (("self",), ("cls",)):
        scope[code.co_varnames[0]] = owner
    return any(_initializes(name, code, scope, calls) for name in set(bytecode.names(code).values()))


def _is_torch_or_stdlib(module: str) -> bool:
    package = module.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


@functools.cache
def _mentions_init(module: str) -> bool:
    """For a module that has not been imported yet: whether any of its code names an init."""
    from .sources import find_spec

    spec = None if _is_torch_or_stdlib(module) else find_spec(module)
    with suppress(AttributeError, ImportError, OSError, SyntaxError, ValueError):
        code = spec.loader.get_code(module)  # type: ignore[union-attr]
        return any(_INITS.intersection(one.co_names) for one in (code, *bytecode.nested(code)))
    return False
