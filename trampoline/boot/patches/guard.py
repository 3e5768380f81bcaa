"""`is_initialized`: a caller that guards its own `init_process_group` with it, as its bytecode shows, can get False."""

import dis
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FrameType, FunctionType

_INIT = "init_process_group"
# Functions that ask, and leave the init to an object that they make, unless this argument is False.
_ASKS_ELSEWHERE = {"deepspeed.comm.comm.init_distributed": "dist_init_required"}
_MOST_CALLS = 3  # from the guard down to the init
_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_NEUTRAL = ("TO_BOOL", "COPY", "NOT_TAKEN", "EXTENDED_ARG", "NOP", "UNARY_NOT")


hides_from: list[Callable[[FrameType], bool]] = []  # once there is a rank: whether a caller is told False


@functools.cache
def install() -> None:
    """Call it before Dynamo is imported, which knows the function by its identity."""
    torch, dist = sys.modules["torch"], sys.modules["torch.distributed"]
    real = dist.is_initialized

    def is_initialized() -> bool:
        if not real() or torch.compiler.is_compiling():
            return bool(real())
        return not (hides_from and hides_from[0](sys._getframe(1)))

    is_initialized.__module__, is_initialized.__qualname__ = "torch.distributed", "is_initialized"
    vars(dist)["is_initialized"] = is_initialized


def guards_init(frame: FrameType | None, answer: bool = False) -> bool:
    """Whether the frame goes on to initialize if its pending call returns `answer`, and not otherwise."""
    if not frame:
        return False
    if (asker := f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}") in _ASKS_ELSEWHERE:
        return frame.f_locals.get(_ASKS_ELSEWHERE[asker]) is not False
    names, returned = _branches(frame.f_code, frame.f_lasti, answer)
    if returned is not None:  # a helper such as `is_distributed()`
        return guards_init(frame.f_back, returned)
    return _initializes(names, frame.f_globals, frame)


@functools.cache
def _branches(code: CodeType, call: int, answer: bool) -> tuple[set[str], bool | None]:
    """The names that are used after this answer alone, or the value if it is passed up."""
    steps = list(dis.get_instructions(code))
    here = next(index for index, step in enumerate(steps) if step.offset > call)
    while steps[here].opname in _NEUTRAL:
        answer ^= steps[here].opname == "UNARY_NOT"
        here += 1
    step, places = steps[here], {step.offset: index for index, step in enumerate(steps)}
    if step.opname == "RETURN_VALUE":
        return set(), answer
    if not step.opname.endswith(("IF_TRUE", "IF_FALSE")):  # the answer is kept for later
        return _names(steps, _reachable(steps, places, here, stop=-1)), None
    taken, other = places[step.argval], here + 1
    if step.opname.endswith("IF_TRUE") != answer:
        taken, other = other, taken
    first, *second = [one for one in steps[taken : taken + 4] if one.opname not in _NEUTRAL]
    returns = first.opname == "RETURN_CONST" or (first.opname == "LOAD_CONST" and second[0].opname == "RETURN_VALUE")
    returned = first.argval if returns and isinstance(first.argval, bool) else None
    if _INIT in code.co_names:
        returned = None
    return _names(steps, _reachable(steps, places, taken, here) - _reachable(steps, places, other, here)), returned


def _reachable(steps: list[dis.Instruction], places: Mapping[int, int], start: int, stop: int) -> set[int]:
    seen, todo = set[int](), [start]
    while todo:
        if (index := todo.pop()) not in seen and index not in (stop, len(steps)):
            seen.add(index)
            todo += [places[steps[index].argval]] if steps[index].opcode in dis.hasjrel + dis.hasjabs else []
            todo += [] if steps[index].opname.startswith(_ENDS) else [index + 1]
    return seen


def _names(steps: list[dis.Instruction], indices: set[int]) -> set[str]:
    return {steps[index].argval for index in indices if steps[index].opcode in dis.hasname}


def _initializes(names: Iterable[str], scope: Mapping[str, object], frame: FrameType | None, depth: int = 0) -> bool:
    """It follows calls of global functions, and of the methods of the asking frame's `self`."""
    if _INIT in names:
        return True
    owner = type(frame.f_locals.get("self")) if frame and "self" in frame.f_code.co_varnames else object
    found = (scope.get(name) or getattr(owner, name, None) for name in names if depth < _MOST_CALLS)
    return any(
        _initializes(function.__code__.co_names, function.__globals__, None, depth + 1)
        for function in found
        if type(function) is FunctionType and not function.__module__.startswith("torch.")
    )
