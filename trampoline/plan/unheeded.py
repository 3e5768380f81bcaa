"""Options that the user has given, and that this launch cannot act on."""

import re
from collections.abc import Iterator, Sequence

from ..options import Options
from ..rendezvous.endpoint import OWN_BACKENDS
from .command import Command

_NEED_BOOT = ("backend", "imports", "round_robin", "timeout", "stall_timeout")
_NEED_SUPERVISOR = ("grace", "kill_after", "node_timeout", "signal_window")


def warnings(options: Options, command: Command, boots: bool, watches: bool, size: int) -> Iterator[str]:
    name = command.launcher or command.argv[0]
    if command.launcher:
        yield f"{name} starts its own ranks, so it runs as it would alone.\nfix: {_instead(name)}"
        unheeded = [*_NEED_BOOT, *("dist_init",) * bool(options.dist_init), *("mpi_init",) * bool(options.mpi_init)]
        yield from _no_effect(options, unheeded, f"before {name}.")
    elif not boots:
        why = "unless all ranks are Python programs" if command.interpreter else f"on {name!r}, which is not Python"
        yield from _no_effect(options, _NEED_BOOT, f"{why}.\nfix: put the wrapper just before each `python`")
    if not watches:
        fix = "leave out --no-watch" if options.watch is False else "pass --watch"
        yield from _no_effect(options, _NEED_SUPERVISOR, f"on a job that is not watched.\nfix: {fix}")
    unused = {
        "rdzv_conf": options.rdzv_backend in OWN_BACKENDS and not options.nproc_per_node and "with this rendezvous.",
        "rdzv_endpoint": options.rdzv_backend == "mpi" and "with --rdzv-backend mpi.",
        "wrap_ranks": "without --wrap." if not options.wrap else _beyond(options.wrap_ranks, size),
        "show_ranks": _beyond(options.show_ranks, size),
        "local_addr": options.interface and "beside --interface.",
        "preload": options.preload and not options.is_agent and "without --nproc-per-node or --max-restarts.",
    }
    for option, reason in unused.items():
        yield from _no_effect(options, [option] if reason else [], str(reason))


def _no_effect(options: Options, names: Sequence[str], reason: str) -> Iterator[str]:
    if flags := [f"--{name.replace('_', '-').replace('imports', 'import')}" for name in names if name in options.typed]:
        yield f"{' and '.join(flags)} {'have' if flags[1:] else 'has'} no effect {reason}"


def _beyond(ranks: str | None, size: int) -> str:
    return f"beyond rank {size - 1}, the job's last." * bool(ranks and max(map(int, re.findall(r"\d+", ranks))) >= size)


def _instead(launcher: str) -> str:
    if "torch" in launcher:
        return f"write `trampoline` in place of `trampoline -- {launcher}`, and keep the rest of the line"
    return "write `trampoline --nproc-per-node gpu SCRIPT`, in one task for each node"
