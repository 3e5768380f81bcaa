"""One rank from exec to the program's first line: MPI, then the GPU, then the group."""

import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..options import Options
from ..plan.apply import LIGHTNING, apply, lightning_prefers_slurm
from ..plan.plan import Handover, Plan
from . import group, logs, program, progress
from .backends.requests import Requests
from .ending import Ending
from .imports import after_import, import_torch
from .link import Link
from .mpi import Mpi

_READ_BY_TORCH = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_READ_BY_CUDA = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_ORDER")


def main() -> None:
    if fd := os.environ.pop("_TRAMPOLINE_HANDLER", None):
        from .handler import serve

        serve(int(fd))
    fields = json.loads(os.environ.pop("_TRAMPOLINE_HANDOVER"))
    fields.update(options=Options(**fields["options"]), plan=fields["plan"] and Plan(**fields["plan"]))
    handover = Handover(**fields)
    for held in handover.fds.values():
        os.set_inheritable(held, False)
    link = Link(handover)
    mpi = Mpi(handover, link)
    ending = Ending(link, mpi)
    with ending.guard():
        if handover.options.log_dir:
            logs.survive_full_disk(handover.fds, link)
        if handover.warning:
            link.say_once(f"warning: {handover.warning}")
        run = None if handover.tool else program.load(handover.argv0, sys.argv[1:])
        plan = _start_up(handover, link, mpi, ending)
        if run:
            run()
        else:
            from .tools.run import run_tool

            run_tool(handover, plan, mpi)


def _start_up(handover: Handover, link: Link, mpi: Mpi, ending: Ending) -> Plan:
    options = handover.options
    requests = Requests(options, link, mpi, ending.abort)
    after_import("torch.distributed", requests.intercept)
    if lightning_prefers_slurm(handover.launcher, os.environ):
        for name in LIGHTNING:
            after_import(name, lambda: os.environ.pop("TORCHELASTIC_RUN_ID", None))
    if options.stall_timeout:
        progress.follow()
    with _without_collection():
        mpi.start()
        plan = handover.plan or _plan_over_mpi(handover, link, mpi)
        if options.dist_init is not False:
            link.phase("torch")
            torch = import_torch("the process group")
            link.versions["torch"] = str(torch.__version__)
            group.start(handover, plan, link, requests)
            _warn_of_late_settings(link, _READ_BY_TORCH + (_READ_BY_CUDA if torch.cuda.is_initialized() else ()))
    link.ready()
    return plan


def _plan_over_mpi(handover: Handover, link: Link, mpi: Mpi) -> Plan:
    plan = link.join(mpi.broadcast(handover.notice))
    if warning := apply(plan, handover.rank):
        link.say_once(f"warning: {warning}")
    return plan


@contextmanager
def _without_collection() -> Iterator[None]:
    """torch's import makes objects that all stay, and collecting among them costs a quarter of its time.

    A frozen cycle is never finalized, so nothing of the program's may be frozen.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if "torch" in sys.modules:
            gc.freeze()
        if enabled:
            gc.enable()


def _warn_of_late_settings(link: Link, names: tuple[str, ...]) -> None:
    in_effect = {name: os.environ.get(name) for name in names}
    putenv, pid = os.putenv, os.getpid()

    def watchful(key: str | bytes, value: str | bytes) -> None:
        putenv(key, value)
        name = os.fsdecode(key)
        if in_effect.get(name, os.fsdecode(value)) != os.fsdecode(value) and os.getpid() == pid:
            os.putenv = putenv
            link.say_once(
                f"warning: the program sets {name}, but torch has already started with the old value.\n"
                "fix: set it before the wrapper, or pass --no-dist-init"
            )

    os.putenv = watchful  # type: ignore[assignment]  # os.environ calls it by this name
