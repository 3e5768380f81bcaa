"""The rank's GPU: it becomes the current device when the program starts CUDA, and not before."""

import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from ... import torch_compat
from ...errors import LaunchError
from ...plan.gpus import MASKS
from ...system.processes import has_gpu_open
from .. import native
from ..stdlib import _thread, os

_KINDS = ("cuda", "xpu")


def built_for(torch: Any) -> str | None:
    """The kind of GPU that this build of torch can use."""
    return next(
        (kind for kind in _KINDS if hasattr(torch, kind) and torch_compat.is_compiled(getattr(torch, kind))), None
    )


def own_device(torch: Any, slot: int) -> Any:
    """This rank's GPU, or None if it has none. This starts the driver."""
    kind = built_for(torch)
    if kind and getattr(torch, kind).is_available():
        return torch.device(kind, slot % getattr(torch, kind).device_count())
    return None


def expected_kind(torch: Any) -> str | None:
    """The kind of GPU that this rank will have, without starting the driver: the program may yet set a mask."""
    kind = built_for(torch)
    return kind if kind and getattr(torch, kind).device_count() else None


def select_when_started(slot: int) -> None:
    """Call it once torch is imported."""
    torch = sys.modules["torch"]
    if kind := built_for(torch):
        module = getattr(torch, kind)
        torch_compat.call_when_started(module, partial(_select, module, slot))


def _select(module: Any, slot: int) -> None:
    """The current device belongs to a thread. It is set in the one that starts CUDA, and in the main one."""

    def make_current() -> None:
        if module.current_device() == 0:  # else another library has chosen one for the program
            torch_compat.set_device_without_context(module, slot % module.device_count())

    make_current()
    if _thread.get_native_id() != os.getpid():
        native.call_in_main_thread(make_current)


def _why_unusable(torch: Any) -> LaunchError | None:
    """On a node that has GPUs: why torch cannot use them, if it cannot. This starts the driver."""
    kind = built_for(torch)
    if not kind:
        fix = "install a build for these GPUs; to run on CPUs, hide them, and give --nproc-per-node a number"
        return LaunchError(f"torch {torch.__version__} was built for CPUs only.", fix)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch_compat.count_in_driver(getattr(torch, kind)):
            return None
    reason = str(caught[0].message).partition(". ")[0] if caught else "its driver finds no device"
    fix = "install a torch that fits the node's driver (see nvidia-smi), or have the driver updated"
    return LaunchError(f"torch {torch.__version__} cannot use them: {reason}.", fix)


def require_usable(launch_env: Mapping[str, str], why_needed: str) -> None:
    """Raises if torch cannot use the GPUs that the launch has. The program would train on CPUs instead."""
    if has_gpu_open():
        return  # the program has started the driver through another library

    def ask() -> str:
        for name in MASKS:  # a mask of the program's may hide the GPUs on purpose
            os.unsetenv(name)
            if name in launch_env:
                os.putenv(name, launch_env[name])
        return str(_why_unusable(sys.modules["torch"]) or "")

    if reason := ask_in_child(ask):
        raise LaunchError(f"{why_needed}, but {reason}")


def ask_in_child(question: Callable[[], str]) -> str:
    """For a question that starts the driver. This process can then still set a mask, or fork."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python 3.12 warns of a fork beside our thread
        child = os.fork()
    if not child:
        try:
            os.write(writer, question().encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
    return answer
