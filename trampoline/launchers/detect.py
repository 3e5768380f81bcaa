"""Choosing the innermost launcher, and reading this rank's identity from it."""

import os
from dataclasses import replace

from ..errors import LaunchError
from ..options import Options
from . import kubernetes, slurm
from .identity import Identity, number
from .process import Context
from .table import LAUNCHERS, Launcher


def choose(context: Context, options: Options) -> Launcher | None:
    """The launcher that --launcher names, or else the innermost one."""
    return _named(context, options.launcher) if options.launcher else _innermost(context)


def identify(context: Context, options: Options) -> Identity:
    """This task's identity, from its launcher and from --rank and --world-size."""
    launcher = choose(context, options)
    identity = _read(launcher, context) if launcher else Identity("none", context.host)
    is_below_hpc = any(row.is_hpc for row in _present(context))  # whichever launcher gives the ranks
    # SageMaker's mpirun is the exception: its nodes have one account, and no directory in common.
    needs_secret = is_below_hpc and not context.env.get("SM_CURRENT_HOST")
    identity = replace(_overrule(identity, options), needs_secret=needs_secret, shares_output=is_below_hpc)
    if identity.order:  # any rank but 0 will do, until the rendezvous has counted those that come before it
        identity = replace(identity, rank=identity.size - 1)
    if identity.rank is None and options.world_size in (None, 1):
        warning = "" if options.launcher or options.world_size else slurm.outside_step(context) or _hidden(context)
        sources = {"rank": "no launcher", "size": "no launcher"}
        identity = replace(identity, rank=0, sources=sources, warning=warning)
    if "size" not in identity.sources:
        source = identity.sources["rank"]
        raise LaunchError(f"{source} gives a rank, but nothing gives the world size.", "pass --world-size N", 2)
    if identity.rank is not None and identity.rank >= identity.size:
        rank, size = identity.sources["rank"], identity.sources["size"]
        cause = f"rank {identity.rank} ({rank}) lies outside a world of {identity.size} ({size})."
        raise LaunchError(cause, "ranks run from 0 to the world size minus 1", 2)
    return _with_advice(identity, context)


def _with_advice(identity: Identity, context: Context) -> Identity:
    """Adds what to tell the user where the tasks are started one by one, and some may never come."""
    if identity.is_hpc:
        return identity
    if kubernetes.is_pod(context.env):
        return replace(identity, advice=kubernetes.ADVICE, has_own_log=not identity.local_rank)
    if "SLURM_JOB_ID" in context.env and identity.launcher == "none" and not slurm.in_step(context):
        return replace(identity, advice=slurm.ADD_SRUN, notice=slurm.waiting_without_srun(identity.size))
    return identity


def _hidden(context: Context) -> str:
    """The warning for a task whose launcher's variables were removed on the way, as `apptainer --cleanenv` does."""
    rows = [row for row in LAUNCHERS if row.is_hpc]
    if any(_is_present(row, context) for row in rows):
        return ""
    sizes = [one.variables.get(name) for one in context.lineage for row in rows for name in row.size.split()[:1]]
    daemons = {name for row in rows for name in row.daemons.split()}
    parents = {os.path.basename(one.argv[0]) for one in context.lineage if one.argv}
    is_lone_task = next(filter(None, sizes), None) == "1"
    is_below_launcher = any(sizes) or slurm.is_below_step(context) or parents & daemons
    if is_lone_task or not is_below_launcher:
        return ""
    return (
        "a launcher started this process, but its variables are gone: it runs as a world of one.\n"
        "fix: leave out what clears the environment, such as --cleanenv; or pass --launcher none"
    )


def _is_present(launcher: Launcher, context: Context) -> bool:
    return all(context.env.get(name, "").strip() for name in launcher.marker.split())


def _named(context: Context, name: str) -> Launcher | None:
    launcher = next((row for row in LAUNCHERS if row.name == name), None)
    if launcher and not _is_present(launcher, context):
        cause = f"--launcher {name} needs {' and '.join(launcher.marker.split())} to be set."
        raise LaunchError(cause, "start the wrapper with that launcher, or leave out --launcher", 2)
    return launcher


def _present(context: Context) -> list[Launcher]:
    """The launchers whose variables are set, and can be believed."""
    present = [row for row in LAUNCHERS if _is_present(row, context)]
    if slurm.in_step(context):
        return present
    # Batch scripts export RANK and WORLD_SIZE for the tasks that they mean to start.
    unsound = ("slurm", "env") if "SLURM_PROCID" in context.env else ("slurm",)
    return [row for row in present if row.name not in unsound]


def _innermost(context: Context) -> Launcher | None:
    """The launcher whose daemon is this process's nearest ancestor, or else the first in the table."""
    present = _present(context)
    for depth, process in enumerate(context.lineage):
        programs = {os.path.basename(word) for word in process.argv[:4]} if depth else set()
        for row in present:
            if programs.intersection(row.daemons.split()):
                return row
        if str(process.pid) == context.env.get("SLURM_TASK_PID"):
            # What Slurm's task already had at its start came from outside Slurm.
            present = [r for r in present if r.name == "slurm" or r.marker.split()[0] not in process.variables]
            break
    return present[0] if present else None


def _read(launcher: Launcher, context: Context) -> Identity:
    """The identity that a launcher's variables give."""
    env = context.env

    def first_set(names: str) -> str:
        return next((name for name in names.split() if env.get(name, "").strip()), "")

    fields = ("rank", "size", "local_rank", "local_size")
    sources = {field: name for field in fields if (name := first_set(getattr(launcher, field)))}
    if launcher.rank and "rank" not in sources:
        cause = f"{launcher.marker} points to the launcher {launcher.name}, but {launcher.rank} is not set."
        raise LaunchError(cause, "name the right launcher with --launcher", 2)
    values = {field: number(env, name, low=1 if "size" in field else 0) for field, name in sources.items()}
    is_pmi_closed = launcher.pmi == "pmi" and context.pmi_fd is None and "PMI_PORT" not in env
    identity = Identity(
        launcher.name,
        context.host,
        rank=values.get("rank"),
        size=values.get("size", 1),
        local_rank=values.get("local_rank"),
        local_size=values.get("local_size"),
        key=" ".join(env.get(name, "") for name in launcher.key.split()),
        coordinator_host=env.get(first_set(launcher.master), "").strip() or None,
        pmi=None if is_pmi_closed else launcher.pmi,
        pmi_fd=context.pmi_fd,
        sources=sources,
        is_hpc=launcher.is_hpc,
        sets_torch_variables=launcher.sets_torch_variables,
        kills_on_signal_exit=launcher.kills_on_signal_exit,
    )
    return launcher.refine(identity, context) if launcher.refine else identity


def _overrule(identity: Identity, options: Options) -> Identity:
    """Puts --rank and --world-size in the place of what the launcher says."""
    sources = dict(identity.sources)
    if options.rank is not None:
        if options.world_size not in (None, identity.size):
            # The world is not the launcher's, so nothing that the launcher says describes it.
            identity, sources = Identity("none", identity.node), {}
        sources["rank"] = "--rank"
        identity = replace(identity, rank=options.rank, pmi=None)
    if options.world_size is not None:
        if "size" in sources and options.world_size != identity.size:
            cause = f"--world-size is {options.world_size}, but {sources['size']} is {identity.size}."
            raise LaunchError(cause, "leave out --world-size, or give each process its --rank", 2)
        sources["size"] = "--world-size"
        identity = replace(identity, size=options.world_size)
    return replace(identity, sources=sources)
