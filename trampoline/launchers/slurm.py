"""Slurm: telling a step of srun from a batch script or a shell, and reading the step's layout."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from ..errors import LaunchError
from ..system.ranges import MAX_HOSTS, unfold_hosts
from .identity import Identity
from .process import Context

_LAST_STEP = 0xFFFFFFF0  # higher ids are the batch, extern and interactive steps

ADD_SRUN = "a batch script runs on one node, so start the wrapper on each: srun --ntasks-per-node=1 trampoline ..."


def in_step(context: Context) -> bool:
    """Whether srun has started this command in each task of a step."""
    env = context.env
    step = env.get("SLURM_STEP_ID", "").strip()
    if "SLURM_STEP_NUM_TASKS" not in env or not step.isdecimal() or int(step) > _LAST_STEP:
        return False
    # A job that a task submitted inherits that task's step. Its daemon reads "slurmstepd: [7.batch]".
    if re.search(r"\.(batch|extern|interactive)\b", _daemon(context)):
        return False
    # What is typed in `srun --pty bash` runs in one task only. The shell gives it a process group of its own.
    return not ("SLURM_PTY_PORT" in env and context.terminal_group not in (None, env.get("SLURM_TASK_PID")))


def outside_step(context: Context) -> str:
    """The warning for a wrapper that runs alone in an allocation of several tasks."""
    env = context.env
    if all(env.get(name, "1") == "1" for name in ("SLURM_NTASKS", "SLURM_JOB_NUM_NODES")):
        return ""
    return (
        "this Slurm job has several tasks, but srun did not start this command: it runs as a world of one.\n"
        "fix: srun trampoline -- COMMAND"
    )


def waiting_without_srun(tasks: int) -> str:
    """The warning for a wrapper that waits for others in an allocation. They may yet come, as through ssh."""
    return f"this command waits until {tasks} copies of it run, but srun did not start it.\nfix: {ADD_SRUN}"


def refine(identity: Identity, context: Context) -> Identity:
    """Adds the step's nodes, its id and its PMI."""
    env = context.env
    hosts = unfold_hosts(env.get("SLURM_STEP_NODELIST", ""))
    node = env.get("SLURMD_NODENAME") or _own_name(hosts, context)
    tasks = dict(zip(hosts, task_counts(env.get("SLURM_STEP_TASKS_PER_NODE", "")), strict=False))
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    return replace(
        identity,
        node=node,
        local_size=identity.size if len(hosts) == 1 else None,
        step=step,
        # Only this task can be named by all without a message: rank 0 may be on any node.
        coordinator_host=hosts[0],
        is_coordinator=node == hosts[0] and identity.local_rank == 0,
        pmi=_pmi(context),
        tasks=tasks,
        owns_step=_is_task_of(step, context),
    )


def _own_name(hosts: list[str], context: Context) -> str:
    """Slurm's name for this node, where SLURMD_NODENAME is gone, as under enroot.

    SLURM_NODEID comes last, since it has another order in a heterogeneous step.
    """
    labels, index = context.host.split("."), context.env.get("SLURM_NODEID", "")
    names = [".".join(labels[:count]) for count in range(len(labels), 0, -1)]
    if index.isdecimal() and int(index) < len(hosts):
        names.append(hosts[int(index)])
    return next((name for name in names if name in hosts), context.host)


def is_below_step(context: Context) -> bool:
    """Whether the daemon of a step of srun is among this process's ancestors. It reads "slurmstepd: [7.0]"."""
    return bool(re.match(r"slurmstepd: \[\d+\.\d+", _daemon(context)))


def cancel_step(step: str) -> None:
    """Has Slurm end a step, where there is an `scancel` to ask with."""
    from . import scontrol

    with suppress(scontrol.SlurmError):
        scontrol.run(["scancel", "--quiet", step])


def is_batch_job(env: Mapping[str, str]) -> bool:
    return "SLURM_JOB_ID" in env and env.get("ENVIRONMENT") == "BATCH"


def restart_count(env: Mapping[str, str]) -> int:
    """How often the job has been requeued, as far as its variables tell."""
    text = env.get("SLURM_RESTART_COUNT", "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _is_task_of(step: str, context: Context) -> bool:
    """Whether this very process is a task of that step. Variables can be copied, but its parent cannot."""
    parent = context.lineage[1].argv if len(context.lineage) > 1 else ()
    return bool(re.match(rf"slurmstepd: \[{re.escape(step)}\b", " ".join(parent)))


def _daemon(context: Context) -> str:
    titles = (" ".join(process.argv) for process in context.lineage)
    return next((title for title in titles if title.startswith("slurmstepd")), "")


def task_counts(text: str) -> list[int]:
    """Tasks on each node: "4(x2),3" is 4, 4, 3."""
    counts: list[int] = []
    for item in filter(None, "".join(text.split()).split(",")):
        match = re.fullmatch(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", item)
        if not match or len(counts) + int(match[2] or 1) > MAX_HOSTS:
            cause = f"cannot read SLURM_STEP_TASKS_PER_NODE {text[:200]!r}."
            raise LaunchError(cause, "leave it as srun sets it", 2)
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


def _pmi(context: Context) -> str | None:
    """The kind of PMI that this step offers. SLURM_MPI_TYPE tells its variables from those of an outer srun."""
    env = context.env
    plugin = env.get("SLURM_MPI_TYPE", "")
    if env.get("PMIX_NAMESPACE", "").startswith("slurm.pmix.") and plugin[:4] in ("", "pmix"):
        return "pmix"
    if "PALS_APID" in env and plugin in ("", "cray_shasta"):
        return "cray"
    return None if context.pmi_fd is None else "pmi"
