"""Options that the user has given, and that this launch cannot act on."""

import re
from collections.abc import Iterator, Sequence

from ..options import OWN_RENDEZVOUS, Options
from .command import Command

_NEED_BOOT = ("backend", "imports", "round_robin", "timeout")
NEED_SUPERVISOR = ("grace", "kill_after", "node_timeout", "signal_window", "stall_timeout", "stall_warning")


def warnings(options: Options, command: Command, boots: bool, watches: bool, size: int) -> Iterator[str]:
    """One warning for each reason why typed options have no effect."""
    name = command.launcher or command.argv[0]
    if command.launcher:
        yield f"{name} starts its own ranks, so it runs as it would alone.\nfix: {_instead(name)}"
        inits = [init for init in ("dist_init", "mpi_init") if getattr(options, init)]
        yield from _no_effect(options, [*_NEED_BOOT, *inits], f"before {name}.")
    elif not boots:
        why = "unless all ranks are Python programs" if command.interpreter else f"on {name!r}, which is not Python"
        yield from _no_effect(options, _NEED_BOOT, f"{why}.\nfix: put the wrapper just before each `python`")
    if not watches:
        fix = "leave out --no-watch" if options.watch is False else "pass --watch"
        yield from _no_effect(options, NEED_SUPERVISOR, f"on a job that is not watched.\nfix: {fix}")
    for option, reason in _out_of_place(options, size):
        yield from _no_effect(options, [option], reason)


def _out_of_place(options: Options, size: int) -> Iterator[tuple[str, str]]:
    """The options that the other options, or the job's size, leave nothing to do. Each comes with the reason."""
    if options.rdzv_backend in OWN_RENDEZVOUS and not options.nproc_per_node:
        yield "rdzv_conf", "with this rendezvous."
    if options.rdzv_backend == "mpi":
        yield "rdzv_endpoint", "with --rdzv-backend mpi."
    if not options.wrap:
        yield "wrap_ranks", "without --wrap."
    elif _goes_beyond(options.wrap_ranks, size):
        yield "wrap_ranks", f"beyond rank {size - 1}, the job's last."
    if _goes_beyond(options.show_ranks, size):
        yield "show_ranks", f"beyond rank {size - 1}, the job's last."
    if not options.health_check:
        yield "health_timeout", "without --health-check."
    if options.interface:
        yield "local_addr", "beside --interface."
    else:
        yield "interface", "on a node that has none of those interfaces."
    if options.preload and not options.is_agent:
        yield "preload", "without --nproc-per-node or --max-restarts."


def _no_effect(options: Options, names: Sequence[str], reason: str) -> Iterator[str]:
    """The warning for those of the options that the user has typed, if there are any."""
    flags = [f"--{name.replace('_', '-').replace('imports', 'import')}" for name in names if name in options.typed]
    if flags:
        verb = "have" if len(flags) > 1 else "has"
        yield f"{' and '.join(flags)} {verb} no effect {reason}"


def _goes_beyond(ranks: str | None, size: int) -> bool:
    return any(int(number) >= size for number in re.findall(r"\d+", ranks or ""))


def _instead(launcher: str) -> str:
    """What to write in the place of another launcher."""
    if "torch" in launcher:
        return f"write `trampoline` in place of `trampoline -- {launcher}`, and keep the rest of the line"
    return "write `trampoline --nproc-per-node gpu SCRIPT`, in one task for each node"
