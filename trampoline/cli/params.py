"""The flags. Each can also be set as TRAMPOLINE_<NAME>."""

import os
from typing import Any

import click

from ..errors import LaunchError
from ..launchers.table import ALIASES, LAUNCHERS
from ..options import MAX_RANKS, Options
from . import values
from .values import choice, count, seconds, several

_TRUE, _FALSE = ("1", "true", "yes", "on", "y", "t"), ("0", "false", "no", "off", "n", "f")


class _Flag(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """A switch also answers to its negative name: TRAMPOLINE_NO_WATCH=1."""
        for flag in (*self.opts, *self.secondary_opts):
            name = "TRAMPOLINE_" + flag[2:].upper().replace("-", "_")
            if flag.startswith("--") and (text := os.environ.get(name, "").strip()):
                if not self.is_flag:
                    return text
                if text.lower() not in _TRUE + _FALSE:
                    raise LaunchError(f"{name} is {text[:80]!r}, which is neither on nor off.", "set it to 1 or 0", 2)
                return str((text.lower() in _TRUE) == (flag in self.opts)).lower()
        return None


def _flag(names: str, kind: click.ParamType | None, text: str, **more: Any) -> click.Option:
    """A switch if `kind` is None. Options holds the wrapper's defaults, so an unset flag is None here."""
    settings = {"type": kind} if kind else {"is_flag": True}
    flag = _Flag(names.split(), help=text, **{**settings, **({} if "multiple" in more else {"default": None}), **more})
    default = more.get("default") or getattr(Options, flag.name or "", None)
    if kind and default:
        flag.help = f"{text} [default: {default}]"
    return flag


def wrapper() -> list[click.Parameter]:
    launchers = [*(row.name for row in LAUNCHERS), "none"]
    return [
        _flag(
            "--dist-init/--no-dist-init",
            None,
            "Start the process group, or leave it to the program. [default: on]",
        ),
        _flag(
            "--mpi-init/--no-mpi-init",
            None,
            "Require MPI, or leave it alone. [default: start it where it fits]",
        ),
        _flag("--backend", values.BACKEND, "nccl, gloo, mpi, ucc, ... [default: by the device]"),
        _flag("--import imports", several(values.MODULE), "Load a module before the group.", multiple=True),
        _flag("--round-robin", count(1, 64), "Groups that take collectives in turn."),
        _flag("--timeout", seconds(), "Limit on a collective."),
        _flag("--init-timeout", seconds(), "Limit on start-up."),
        _flag("--launcher", choice(launchers, ALIASES), f"Overrule detection: {', '.join(launchers)}."),
        _flag("--interface", values.TEXT, "The network interface for torch.", metavar="NAME"),
        _flag("--rdzv-backend --rdzv_backend", values.RENDEZVOUS, "static, c10d, mpi, file, or one of torch's."),
        _flag("--rdzv-endpoint --rdzv_endpoint", values.TEXT, "HOST[:PORT], or a path for file."),
        _flag("--rdzv-id --rdzv_id", values.TEXT, "A name for this launch."),
        _flag("--rdzv-conf --rdzv_conf", values.PAIRS, "Settings for a rendezvous of torch's."),
        _flag("--rank", count(0, MAX_RANKS - 1), "This rank, where no launcher gives it."),
        _flag(
            "--world-size --world_size",
            count(1, MAX_RANKS),
            "The number of ranks, where no launcher gives it.",
        ),
        _flag("--watch/--no-watch", None, "End the job when a rank fails. [default: on for Python]"),
        _flag("--grace", seconds(zero=True), "From a failure to the other ranks' SIGTERM."),
        _flag("--kill-after", seconds(zero=True), "From that SIGTERM to SIGKILL."),
        _flag("--node-timeout", seconds(), "End the job once a node has been unreachable this long."),
        _flag(
            "--stall-timeout",
            seconds(zero=True),
            "End the job once no collective has completed for this long.",
        ),
        _flag("--signal-window", seconds(zero=True), "How long ranks have to leave after the scheduler's signal."),
        _flag("--log-dir", values.PATH, "Give each rank its own output files in this directory."),
        _flag("--report", values.PATH, "Write a JSON record of the run to this file."),
        _flag(
            "--bind",
            choice(("none", "cores", "gpu")),
            "none, cores, or gpu for the cores near the rank's GPU.",
        ),
        _flag("--virtual-local-rank --virtual_local_rank", None, "Show each rank one GPU, and LOCAL_RANK=0."),
        _flag("--dry-run", None, "Print what was decided as JSON, and run nothing."),
        _flag("-v --verbose", None, "Log each phase with its time."),
    ]


def tool() -> list[click.Parameter]:
    return [
        _flag("--python", values.TEXT, "The Python that has torch. [default: the wrapper's]", metavar="PATH"),
        _flag("--json", None, "Print JSON."),
    ]


def bench() -> list[click.Parameter]:
    names = ("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "pt2pt")
    dtypes = ("float32", "float64", "float16", "bfloat16", "int8", "uint8", "int32", "int64")
    aliases = {"float": "float32", "double": "float64", "half": "float16", "int": "int32", "long": "int64"}
    switch = choice(("0", "1"), dict.fromkeys(_TRUE, "1") | dict.fromkeys(_FALSE, "0"))
    return [
        _flag("--collective --collectives", several(choice(names)), ", ".join(names) + ".", default="all_reduce"),
        _flag("--begin-size --b", values.SIZE, "First size in bytes, such as 8, 64K or 1m.", default="8"),
        _flag("--end-size --e", values.SIZE, "Last size. [default: 16M, or the first if that is larger]"),
        _flag("--step-factor --f", count(2, 1 << 20), "From one size to the next.", default=2),
        _flag("--warmup-iters --w", count(0, 10**6), "Calls before the timed ones.", default=5),
        _flag("--num-iters --n", count(1, 10**6), "Timed calls.", default=20),
        _flag(
            "--blocking --z",
            switch,
            "1 waits for each call, 0 for all at the end.",
            default="1",
            metavar="0|1",
        ),
        _flag("--check --c", switch, "1 checks the values.", default="0", metavar="0|1"),
        _flag(
            "--data-types --data-type",
            several(choice(dtypes, aliases)),
            ", ".join(dtypes) + ".",
            default="float32",
        ),
        _flag(
            "--device",
            choice(("cpu", "cuda", "xpu"), {"rocm": "cuda"}),
            "[default: the rank's GPU, else cpu]",
        ),
        _flag("--compare", several(values.BACKEND), "Run these backends side by side, such as gloo,mpi."),
        _flag("--plot", values.PATH, "Draw the results in this file (needs matplotlib)."),
    ]


def to_options(given: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """The wrapper's options, and the values that belong to a subcommand."""
    given["imports"] = [name for names in given["imports"] for name in names]
    given["stall_timeout"] = given["stall_timeout"] or None
    own = {name: given.pop(name) for name in Options.__dataclass_fields__}
    options = Options(**{name: value for name, value in own.items() if value is not None})
    if options.mpi_init is False and "mpi" in (options.backend, options.rdzv_backend):
        raise LaunchError("--no-mpi-init rules out --backend mpi and --rdzv-backend mpi.", "leave out one of them", 2)
    if options.stall_timeout and options.watch is False:
        raise LaunchError(
            "--stall-timeout needs the supervisor, which --no-watch turns off.", "leave out one of them", 2
        )
    return options, given
