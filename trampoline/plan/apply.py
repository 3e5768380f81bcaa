"""Putting a plan into effect in this process."""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress

from ..ipc.messages import Plan
from .variables import publish

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def apply(plan: Plan, rank: int) -> str | None:
    """A warning, if the log files could not be opened."""
    publish(plan.variables)
    if plan.cpus:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), plan.cpus)
    try:
        if plan.log_directory:
            _redirect(plan.log_directory, rank)
    except OSError as error:
        return f"cannot write logs in {plan.log_directory} ({error.strerror}), so output stays on the console."
    return None


def lightning_prefers_slurm(launcher: str, env: Mapping[str, str]) -> bool:
    """Whether Lightning would take this step as Slurm's, but for TORCHELASTIC_RUN_ID.

    Only then does it save and requeue on USR1. In other steps it needs the variable to run at all.
    """
    interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    fits = "SLURM_NTASKS_PER_NODE" in env or env.get("SLURM_NTASKS") == "1"
    return launcher == "slurm" and fits and not interactive


def drop_run_id_for_lightning(launcher: str) -> None:
    """Boot hides the variable once Lightning is imported. Behind another command, there is no boot to do so."""
    if lightning_prefers_slurm(launcher, os.environ) and any(map(importlib.util.find_spec, LIGHTNING)):
        del os.environ["TORCHELASTIC_RUN_ID"]


def _redirect(directory: str, rank: int) -> None:
    """The program writes to the files itself. A copying process in between could lose the last lines."""
    os.makedirs(directory, exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
    files = [os.open(os.path.join(directory, f"rank-{rank}.{kind}"), flags, 0o666) for kind in ("out", "err")]
    os.write(files[0], b"\n")  # a full disk still lets empty files be made
    os.ftruncate(files[0], 0)
    for fd, file in enumerate(files, 1):
        os.dup2(file, fd)
        os.close(file)
