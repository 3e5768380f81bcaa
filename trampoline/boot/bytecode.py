"""Where a function's bytecode goes once a call has returned a known value, and which names it uses on the way."""

import dis
import functools
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType

Name = tuple[str, ...]  # a dotted name: ("self", "backend", "setup")

UNKNOWN = object()  # a return value that is neither the answer nor a constant

_NO_EFFECT = ("TO_BOOL", "NOT_TAKEN", "EXTENDED_ARG", "NOP", "POP_BLOCK", "PRECALL")
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_MAX_STATES = 50_000


@dataclass
class Flow:
    """What can follow one answer. Instructions are given by their index."""

    reached: set[int] = field(default_factory=set)
    returns: set[object] = field(default_factory=set)
    branches: set[int] = field(default_factory=set)  # the jumps that the answer decides
    variables: set[Name] = field(default_factory=set)  # those that hold the answer
    escapes: bool = False  # the answer is also used for something other than a branch


@dataclass(frozen=True)
class _Value:
    value: object
    is_answer: bool  # if not, it is a constant


@dataclass(frozen=True)
class _State:
    index: int
    stack: tuple[_Value, ...]  # the top of the stack, as far as it is known
    variables: frozenset[tuple[Name, _Value]] = frozenset()


@functools.cache
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def index_after(code: CodeType, offset: int) -> int:
    """The index of the instruction that follows a frame's `f_lasti`."""
    return next(index for index, step in enumerate(instructions(code)) if step.offset > offset)


@functools.cache
def names(code: CodeType) -> dict[int, Name]:
    """Each dotted name that the code loads, by the index of its last part. ("", "x") is an attribute of a result."""
    found: dict[int, Name] = {}
    last = -1
    for index, step in enumerate(instructions(code)):
        if step.opname.startswith(_LOADS):
            found[index] = (step.argval[-1] if isinstance(step.argval, tuple) else step.argval,)
        elif step.opname in _ATTRIBUTES:
            found[index] = (*found.pop(last, ("",)), step.argval)
        if step.opname != "EXTENDED_ARG":
            last = index
    return found


@functools.cache
def imported_names(code: CodeType) -> dict[str, tuple[int, str, Name]]:
    """The variables that the code's own imports bind: each with the import's level, its module and the name in it."""
    found: dict[str, tuple[int, str, Name]] = {}
    steps = [step for step in instructions(code) if step.opname != "EXTENDED_ARG"]
    level, module = 0, ""
    for index, step in enumerate(steps[:-1]):
        if step.opname == "IMPORT_NAME":
            level, module = steps[index - 2].argval, step.argval
        if steps[index + 1].opname.startswith("STORE_"):
            if step.opname == "IMPORT_NAME":
                found[_stored(steps[index + 1])] = (level, module.partition(".")[0], ())
            elif step.opname == "IMPORT_FROM":
                found[_stored(steps[index + 1])] = (level, module, (step.argval,))
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    """The functions and classes that the code defines, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


def is_default_argument(code: CodeType, index: int) -> bool:
    """Whether the instruction is part of a `def` or a `lambda`, and not of its body."""
    for step in instructions(code)[index:]:
        if step.opname == "MAKE_FUNCTION":
            return True
        if step.opname.startswith(("STORE_", "POP_", "RETURN_", "GET_ITER")):
            break
    return False


def follow(code: CodeType, start: int, answer: object, stop_at: Container[int] = ()) -> Flow:
    """Follow every path from `start`, where `answer` is on top of the stack. Other conditions go both ways."""
    walk = _Walk(code)
    seen, todo = set[_State](), [_State(start, (_Value(answer, is_answer=True),))]
    while todo and len(seen) < _MAX_STATES:
        state = todo.pop()
        asks_again = state.index == start - 1
        if not (state in seen or asks_again or state.index in stop_at or state.index == len(walk.steps)):
            seen.add(state)
            walk.flow.reached.add(state.index)
            todo += walk.successors(state)
    return walk.flow


def _stored(step: dis.Instruction) -> str:
    """The name that an instruction stores to. Python 3.13 joins a store and the next load, with both names."""
    return str(step.argval[0] if isinstance(step.argval, tuple) else step.argval)


class _Walk:
    """An interpreter that knows only the answer and the constants True, False and None."""

    def __init__(self, code: CodeType) -> None:
        self.flow = Flow()
        self.steps = instructions(code)
        self._code = code
        self._index_of = {step.offset: index for index, step in enumerate(self.steps)}

    def successors(self, state: _State) -> list[_State]:
        """The states that can follow one instruction."""
        step = self.steps[state.index]
        after = replace(state, index=state.index + 1)
        if step.opname.startswith("RETURN_"):
            top = state.stack[-1].value if state.stack else UNKNOWN
            self.flow.returns.add(step.argval if step.opname == "RETURN_CONST" else top)
            return []
        if step.opname.startswith(("RAISE_", "RERAISE")):
            return []
        if step.opcode in dis.hasjrel + dis.hasjabs:
            return self._jump(step, state)
        if step.opname.startswith("STORE_"):
            after = self._store(step, after)
        elif (stack := self._compute(step, state.stack)) is not None:
            return [replace(after, stack=stack)]
        elif not self._is_target_of_store(state.index):
            after = self._forget_stack(after)
        held = dict(after.variables).get(names(self._code).get(state.index, ()))
        return [replace(after, stack=(held,)) if held else after]

    def _compute(self, step: dis.Instruction, stack: tuple[_Value, ...]) -> tuple[_Value, ...] | None:
        """The stack after an instruction that works on known values alone. None for any other."""
        name = step.opname
        if name in _NO_EFFECT:
            return stack
        if name == "LOAD_CONST" and (step.argval is None or isinstance(step.argval, bool)):
            return (*stack[-1:], _Value(step.argval, is_answer=False))
        if not stack:
            return None
        *rest, top = stack
        if name == "POP_TOP":
            return tuple(rest)
        if name == "DUP_TOP" or (name == "COPY" and step.arg == 1):
            return (top, top)
        if name == "UNARY_NOT":
            return (*rest, replace(top, value=not top.value))
        if name in ("CALL", "CALL_FUNCTION") and step.arg == 1 and top.is_answer and "bool" in self._code.co_names:
            return (replace(top, value=bool(top.value)),)
        if rest and (name == "IS_OP" or (name == "COMPARE_OP" and step.argval in ("==", "!="))):
            is_negated = step.argval in (1, "!=")
            return (_Value((rest[-1].value is top.value) != is_negated, rest[-1].is_answer or top.is_answer),)
        return None

    def _jump(self, step: dis.Instruction, state: _State) -> list[_State]:
        taken, not_taken = replace(state, index=self._index_of[step.argval]), replace(state, index=state.index + 1)
        if step.opname.startswith(_ALWAYS_JUMPS):
            return [taken]
        if not (state.stack and "_IF_" in step.opname):
            return [self._forget_stack(taken), self._forget_stack(not_taken)]
        top, popped = state.stack[-1], state.stack[:-1]
        if top.is_answer:
            self.flow.branches.add(state.index)
        condition = step.opname.partition("_IF_")[2].removesuffix("_OR_POP")
        holds = {"TRUE": top.value, "FALSE": not top.value, "NONE": top.value is None}
        if not holds.get(condition, top.value is not None):
            return [replace(not_taken, stack=popped)]
        return [taken if step.opname.endswith("_OR_POP") else replace(taken, stack=popped)]

    def _store(self, step: dis.Instruction, after: _State) -> _State:
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return self._forget_stack(after)
        owner = names(self._code).get(after.index - 2, ("",)) if step.opname == "STORE_ATTR" else ()
        variable = (*owner, _stored(step))
        variables = {name: value for name, value in after.variables if name != variable}
        if after.stack and after.stack[-1].is_answer:
            variables[variable] = after.stack[-1]
            self.flow.variables.add(variable)
        return _State(after.index, after.stack[:-1], frozenset(variables.items()))

    def _is_target_of_store(self, index: int) -> bool:
        """Whether this loads the `self` of `self.x = value`, which leaves the value where it is."""
        following = self.steps[index + 1 : index + 2]
        return index in names(self._code) and bool(following) and following[0].opname == "STORE_ATTR"

    def _forget_stack(self, state: _State) -> _State:
        if any(value.is_answer for value in state.stack):
            self.flow.escapes = True
        return replace(state, stack=())
