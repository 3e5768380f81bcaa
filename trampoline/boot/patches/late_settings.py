"""`os.putenv`: a variable that torch or CUDA has already read would be ignored without a word."""

import os
import re
import sys
from collections.abc import Callable, Mapping

_READ_BY_TORCH = (
    "(CUDA|HIP|ROCR)_VISIBLE_DEVICES|ZE_AFFINITY_MASK|(OMP|MKL)_NUM_THREADS|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF"
    "|TORCH_(LOGS.*|TRACE|DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES)"
)
_READ_BY_CUDA = "|CUDA_(LAUNCH_BLOCKING|DEVICE_ORDER|DEVICE_MAX_CONNECTIONS|MODULE_LOADING)"
_READ_BY_DYNAMO = "|TORCH(DYNAMO|INDUCTOR|_COMPILE)_(?!CACHE_DIR).*"


def warn_of_changes(in_effect: Mapping[str, str], warn: Callable[[str], None]) -> None:
    putenv, pid, warned = os.putenv, os.getpid(), set()
    has_cuda, has_dynamo = sys.modules["torch"].cuda.is_initialized(), "torch._dynamo" in sys.modules
    read = re.compile(_READ_BY_TORCH + _READ_BY_CUDA * has_cuda + _READ_BY_DYNAMO * has_dynamo)

    def checked_putenv(key: str | bytes, value: str | bytes) -> None:
        putenv(key, value)
        name = os.fsdecode(key)
        is_late = read.fullmatch(name) and in_effect.get(name) != os.fsdecode(value)
        if is_late and name not in warned and os.getpid() == pid and not _in_a_library():
            warned.add(name)
            warn(
                f"warning: the program sets {name}, but torch has already started with the old value.\n"
                "fix: set it before the wrapper, or pass --no-dist-init"
            )

    os.putenv = checked_putenv  # type: ignore[assignment]  # os.environ calls it by this name


def _in_a_library() -> bool:
    """A library that has imported torch itself sets these for its children, and would be too late with no wrapper."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return "site-packages" in frame.f_code.co_filename and "torch" in frame.f_globals
