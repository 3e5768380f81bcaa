"""Putting a plan into effect in this process."""

import os
from collections.abc import Mapping
from contextlib import suppress

from .plan import Plan, publish

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def apply(plan: Plan, rank: int) -> str:
    """A warning, if the log files could not be opened."""
    publish(plan.variables)
    if plan.cpus:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), plan.cpus)
    try:
        if plan.log_folder:
            _redirect(plan.log_folder, rank)
    except OSError as error:
        return f"cannot write logs in {plan.log_folder} ({error.strerror}), so output stays on the console."
    return ""


def lightning_prefers_slurm(launcher: str, env: Mapping[str, str]) -> bool:
    """Whether Lightning would take this step as Slurm's, but for TORCHELASTIC_RUN_ID.

    Only then does it save and requeue on USR1. In other steps it needs the variable to run at all.
    """
    interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    fits = "SLURM_NTASKS_PER_NODE" in env or env.get("SLURM_NTASKS") == "1"
    return launcher == "slurm" and fits and not interactive


def _redirect(folder: str, rank: int) -> None:
    """The program writes to the files itself. A copying process in between could lose the last lines."""
    os.makedirs(folder, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
    files = [os.open(os.path.join(folder, f"rank-{rank}.{kind}"), flags, 0o666) for kind in ("out", "err")]
    os.write(files[0], b"\n")  # a full disk still lets empty files be made
    os.ftruncate(files[0], 0)
    for fd, file in enumerate(files, 1):
        os.dup2(file, fd)
        os.close(file)
