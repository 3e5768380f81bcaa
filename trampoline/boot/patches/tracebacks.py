"""`sys.excepthook`, for one call: an uncaught exception's traceback starts at the program's first frame, as usual."""

import os
import sys
from types import TracebackType

from .. import program

_BOOT = os.path.dirname(os.path.abspath(program.__file__))


def hide_boot_frames() -> None:
    """Call it just before an exception leaves boot."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = hook
        sys.last_traceback = error.__traceback__ = _programs_part(trace)
        hook(kind, error, error.__traceback__)

    sys.excepthook = show


def format_error(error: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(type(error), error, _programs_part(error.__traceback__)))


def _programs_part(trace: TracebackType | None) -> TracebackType | None:
    """A traceback from the program's first frame on. All of it, if start-up itself raised."""
    last_of_ours = None
    step = trace
    while step and (_is_ours(step) or step.tb_frame.f_globals.get("__name__") == "contextlib"):
        last_of_ours, step = step, step.tb_next
    in_program = last_of_ours and last_of_ours.tb_frame.f_globals is vars(program)
    return step if in_program else trace


def _is_ours(trace: TracebackType) -> bool:
    return os.path.dirname(trace.tb_frame.f_code.co_filename) == _BOOT
