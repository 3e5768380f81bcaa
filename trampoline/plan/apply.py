"""Putting a plan into effect in this process."""

import importlib.util
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ..protocol.messages import BootConfig, Plan
from .variables import publish

LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


def enter(config: BootConfig) -> BootConfig:
    """Make this process the rank: its streams, variables and CPUs. Returns what boot needs to know of that."""
    fds = config.fds
    if (config.options.log_dir or config.options.needs_supervisor) and not config.preload:
        fds = replace(fds, stdout=os.dup(1), stderr=os.dup(2))
    for fd, new in enumerate((fds.new_stdout, fds.new_stderr), 1):
        if new:
            os.dup2(new, fd)
            os.close(new)
    if fds.pmi:
        os.environ.update(PMI_RANK=str(config.rank), PMI_SIZE=str(config.size))
        offer_pmi(fds.pmi)
    config = replace(config, fds=replace(fds, new_stdout=None, new_stderr=None))
    return replace(config, warning=apply(config.plan, config)) if config.plan else config


def offer_pmi(fd: int) -> None:
    """Makes a socket the one on which MPI starts."""
    os.environ["PMI_FD"] = str(fd)
    os.set_inheritable(fd, True)


def apply(plan: Plan, config: BootConfig) -> str | None:
    """Sets this process's variables, CPUs and log files. Returns a warning if the files could not be opened."""
    # To a wrapper further in, an agent's variables stand for a launcher, as torchrun's do.
    if config.options.is_agent:
        os.environ.update(plan.variables)
    else:
        publish(plan.variables)
    if plan.cpus:
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), plan.cpus)
    try:
        # The program writes to the files itself. A copying process in between could lose the last lines.
        for fd, file in {fd: open_log(plan, config.rank, fd) for fd in plan.logged}.items():
            os.dup2(file, fd)
            os.close(file)
    except OSError as error:
        return unwritable(plan, error)
    return None


def log_path(plan: Plan, rank: int, fd: int) -> str:
    return f"{plan.log_directory}/rank-{rank}.{'out' if fd == 1 else 'err'}"


def open_log(plan: Plan, rank: int, fd: int) -> int:
    """Makes a rank's file for descriptor 1 or 2. One rank of each node also points `latest` at its directory."""
    assert plan.log_directory
    os.makedirs(plan.log_directory, exist_ok=True)
    file = os.open(log_path(plan, rank, fd), os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666)
    os.write(file, b"\n")  # a full disk still lets empty files be made
    os.ftruncate(file, 0)
    if plan.latest_link and fd == 1 and (os.path.islink(plan.latest_link) or not os.path.exists(plan.latest_link)):
        draft = f"{plan.log_directory}/.latest-{rank}"
        with suppress(OSError):  # some file systems have no links
            os.symlink(os.path.relpath(plan.log_directory, os.path.dirname(plan.latest_link)), draft)
            os.replace(draft, plan.latest_link)
    return file


def unwritable(plan: Plan, error: OSError) -> str:
    return f"cannot write logs in {plan.log_directory} ({error.strerror}), so output stays on the console."


def lightning_prefers_slurm(config: BootConfig, env: Mapping[str, str]) -> bool:
    """Whether Lightning would take this step as Slurm's, but for TORCHELASTIC_RUN_ID.

    Only then does it save and requeue on USR1. In other steps it needs the variable to run at all.
    """
    interactive = env.get("SLURM_JOB_NAME") in ("bash", "interactive")
    fits = "SLURM_NTASKS_PER_NODE" in env or env.get("SLURM_NTASKS") == "1"
    return config.launcher == "slurm" and config.is_task and fits and not interactive


def drop_run_id_for_lightning(config: BootConfig) -> None:
    """Removes TORCHELASTIC_RUN_ID where Lightning is installed, for a command that has no boot to do so later."""
    if lightning_prefers_slurm(config, os.environ) and any(map(importlib.util.find_spec, LIGHTNING)):
        os.environ.pop("TORCHELASTIC_RUN_ID", None)
