"""Reading a thread's frames. A stack's text has the form of diagnosis/stacks.py, without our own frames."""

import gc
import operator
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from types import CodeType, FrameType, TracebackType
from typing import Any

from ..stdlib import os

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_MAX_FRAMES = 100


def innermost(thread: int) -> Any:
    """The frame that a thread is in, or None if it runs no Python."""
    return _without_collection(sys._current_frames).get(thread)


def of_thread(frame: FrameType | None) -> str:
    """`frame` is the innermost one."""
    calls: list[tuple[CodeType, int]] = []
    while frame and len(calls) < _MAX_FRAMES:
        calls.append((frame.f_code, frame.f_lineno))
        frame = _without_collection(partial(getattr, frame, "f_back"))
    return _format(reversed(calls))


def of_traceback(trace: TracebackType | None) -> str:
    calls = []
    while trace:
        if trace.tb_frame.f_globals.get("__name__") != "contextlib":  # boot's own `with`
            calls.append((trace.tb_frame.f_code, trace.tb_lineno))
        trace = trace.tb_next
    return _format(calls[-_MAX_FRAMES:])


def _without_collection(read: Callable[[], Any]) -> Any:
    """Calls a C function that makes the objects for another thread's frames.

    In Python 3.11, that can start a collection. If a finalizer then gives up the GIL, the other thread pops the frame
    that is being read, and the process crashes. The collector is off only within one call into C, where no other thread
    runs, so the program never finds its own setting changed.
    """
    if sys.version_info < (3, 11) or sys.version_info >= (3, 12):
        return read()
    results: list[Any] = []
    enable_if_it_was = compress([gc.enable], results)
    try:
        results.extend(map(operator.call, chain([gc.isenabled, gc.disable, read], enable_if_it_was)))
    except BaseException:
        if results == [True, None]:  # it is `read` that has failed
            gc.enable()
        raise
    return results.pop(2)  # or this frame and the result form a cycle, which keeps the program's locals alive


def _format(calls: Iterable[tuple[CodeType, int]]) -> str:
    return "\n".join(
        f'File "{code.co_filename}", line {line} in {code.co_name}'
        for code, line in calls
        if not code.co_filename.startswith(_PACKAGE)
    )
