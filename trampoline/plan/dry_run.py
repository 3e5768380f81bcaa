"""The lines that `--dry-run` prints, one for each rank."""

import json
import os

from ..launchers.identity import Identity
from ..options import Options
from ..protocol.messages import TaskAssignment
from ..system.ranges import fold
from . import gpus
from .command import Command
from .decide import plan_task


def describe(identity: Identity, options: Options, command: Command, task: TaskAssignment | None) -> None:
    """Prints a line for each of the task's ranks. They are short, since srun cuts lines at 1,024 bytes."""
    plans = plan_task(identity, task, options, command) if task else []
    python, seen = command.boots, gpus.visible(os.environ)
    for index, plan in enumerate(plans or [None]):
        line = {
            "rank": task.ranks[index].rank if task else identity.rank,
            "world_size": task.job.world_size if task else identity.size,
            "host": identity.node,
            "launcher": identity.launcher,
            "pmi": identity.pmi,
            "python": python,
            "dist_init": python and options.dist_init is not False,
            "mpi_init": python and ("auto" if options.mpi_init is None else options.mpi_init),
            "backend": options.backend or "auto",
            "gpu": task.ranks[index].gpu_slot % len(seen) if task and seen else None,
            "cpus": fold(plan.cpus) if plan and plan.cpus else None,
            "env": plan.variables if plan else {},
            "sources": plan.sources if plan else {},
        }
        os.write(1, json.dumps(line, separators=(",", ":")).encode() + b"\n")
