"""A stack as text, in the form of diagnosis/stacks.py: the innermost call last, and without our own frames."""

from collections.abc import Iterable
from types import CodeType, FrameType, TracebackType

from .stdlib import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_MAX_FRAMES = 100


def of_thread(frame: FrameType | None) -> str:
    """`frame` is the innermost one."""
    calls: list[tuple[CodeType, int]] = []
    while frame and len(calls) < _MAX_FRAMES:
        calls.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return _format(reversed(calls))


def of_traceback(trace: TracebackType | None) -> str:
    calls = []
    while trace:
        if trace.tb_frame.f_globals.get("__name__") != "contextlib":  # boot's own `with`
            calls.append((trace.tb_frame.f_code, trace.tb_lineno))
        trace = trace.tb_next
    return _format(calls[-_MAX_FRAMES:])


def _format(calls: Iterable[tuple[CodeType, int]]) -> str:
    return "\n".join(
        f'File "{code.co_filename}", line {line} in {code.co_name}'
        for code, line in calls
        if not code.co_filename.startswith(_PACKAGE)
    )
