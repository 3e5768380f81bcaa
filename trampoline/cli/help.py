"""The text of --help and --help-all."""

import click

from . import params

_USAGE = """\
Usage: trampoline [OPTIONS] [--] COMMAND [ARGS]...

Run COMMAND as the ranks of a PyTorch job. It finds the ranks and the address.

  srun trampoline --nproc-per-node gpu train.py   with one task for each node
  srun trampoline -- python train.py              with one task for each rank
  srun trampoline check                           is this cluster ready?
  srun trampoline bench                           time the collectives
  trampoline status [JOB]                         where is it, how did it end?
"""

SHORT = f"""{_USAGE}
Start-up:
  --nproc-per-node N|gpu  Start this many ranks in each task, as torchrun does.
  --backend NAME          nccl, gloo, mpi, ... By default, the device decides.
  --timeout TIME          Limit on a collective. The default is 30m.
  --no-dist-init          Leave torch.distributed to the program.
  --no-mpi-init           Leave MPI to the program.

Carrying on:
  --max-restarts N        Start all ranks again after a failure, up to N times.
  --spare-nodes N         Keep N of the nodes on standby, for those that fail.
  --max-requeues N        Requeue a batch job at its time limit, up to N times.
  --resume-args TEXT      Add these arguments in every attempt but the first.
  --stall-timeout TIME    End an attempt that has been stuck for this long.

Seeing what happens:
  --log-dir PATH          Give each rank its own output files.
  --dry-run               Print each value and its source, and run nothing.

  -h, --help              Show this page.
  --help-all              Show every option, and how to set up completion.
  --version               Show the release.

A TIME is such as 90, 5m, 1h30m or 1:30:00. An option can also be set as
TRAMPOLINE_<NAME>, or in ~/.config/trampoline.toml or /etc/trampoline.toml.
"""

_GROUPS = {  # each begins with this option of params.wrapper()
    "dist_init": "Start-up",
    "nproc_per_node": "Ranks and nodes",
    "launcher": "Finding the other tasks",
    "watch": "Failures",
    "max_restarts": "Carrying on",
    "log_dir": "Output",
    "dry_run": "Seeing what happens",
}
_COMPLETION = """
torchrun's other flags are accepted too. For completion in bash (or zsh), add to its start-up file:

  eval "$(_TRAMPOLINE_COMPLETE=bash_source trampoline)"
"""


def in_full(ctx: click.Context) -> str:
    """Every option that is not hidden, in groups."""
    groups: list[tuple[str, list[tuple[str, str]]]] = []
    for flag in params.wrapper():
        if flag.name in _GROUPS:
            groups.append((_GROUPS[flag.name], []))
        if record := flag.get_help_record(ctx):
            groups[-1][1].append(record)
    formatter = ctx.make_formatter()
    formatter.write(_USAGE)
    for title, records in groups:
        with formatter.section(title):
            formatter.write_dl(records)
    return formatter.getvalue() + _COMPLETION
