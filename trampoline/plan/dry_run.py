"""The lines that `--dry-run` prints, one for each rank."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ..launchers.identity import Identity
from ..options import Options, Setting
from ..protocol.messages import TaskAssignment
from ..system.ranges import fold
from . import gpus
from .command import Command
from .decide import plan_task


def lines(identity: Identity, options: Options, command: Command, task: TaskAssignment | None) -> Iterator[str]:
    """A line of JSON for each of the task's ranks."""
    if task and task.is_standby:
        return
    plans = plan_task(identity, task, options, command) if task else []
    python, seen = command.boots, gpus.visible(os.environ)
    for index, plan in enumerate(plans or [None]):
        variables, sources = (dict(plan.variables), dict(plan.sources)) if plan else ({}, {})
        for one in options.variables:
            if one.name not in variables or sources.get(one.name) == "environment":
                variables[one.name], sources[one.name] = one.value, one.source
        line = {
            "rank": task.ranks[index].rank if task else identity.rank,
            "world_size": task.job.world_size if task else identity.size,
            "host": identity.node,
            "launcher": identity.launcher,
            "pmi": identity.pmi,
            "python": python,
            "interpreter": command.interpreter[-1] if python else None,
            "dist_init": python and options.dist_init is not False,
            "mpi_init": python and ("auto" if options.mpi_init is None else options.mpi_init),
            "backend": options.backend or "auto",
            "gpu": task.ranks[index].gpu_slot % len(seen) if task and seen else None,
            "cpus": fold(plan.cpus) if plan and plan.cpus else None,
            "env": variables,
            "sources": sources,
            "options": by_name(options.settings),
        }
        yield json.dumps(line, separators=(",", ":"))


def by_name(settings: Sequence[Setting]) -> dict[str, dict[str, object]]:
    """Settings as JSON gives them."""
    return {one.name: {key: value for key, value in asdict(one).items() if key != "name"} for one in settings}
