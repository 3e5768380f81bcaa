"""The flags. Each can also be set as TRAMPOLINE_<NAME>."""

import os
import re
from typing import Any

import click

from ..errors import LaunchError
from ..launchers.table import ALIASES, LAUNCHERS
from ..options import MAX_RANKS, Options
from ..plan.decide import TRIAL, TRIALS
from ..rendezvous import secret
from . import values
from .values import choice, count, seconds, several

CONFIG_VARIABLE = "TRAMPOLINE_CONFIG"

_TRUE, _FALSE = ("1", "true", "yes", "on", "y", "t"), ("0", "false", "no", "off", "n", "f")
_LIMIT = seconds(off=values.MAX_SECONDS)
_NUMBERS = ("n", values.NPROC.name, values.NNODES.name, "time")  # the names of those types


class _Flag(click.Option):
    """An option that also reads its variables. `ctx.obj` says whether torchrun's PET_<NAME> count too."""

    is_torchruns = False

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """The value of the first variable that is set. A switch also has a negative one: TRAMPOLINE_NO_WATCH=1."""
        prefixes = ["TRAMPOLINE_", "PET_"] if self.is_torchruns and ctx.obj else ["TRAMPOLINE_"]
        for prefix in prefixes:
            for flag in (*self.opts, *self.secondary_opts):
                name = _variable(prefix, flag)
                if flag.startswith("--") and (text := os.environ.get(name, "").strip()):
                    ctx.meta[f"variable of {self.name}"] = name
                    return self._switch(name, text, flag in self.opts) if self.is_flag else os.environ[name]
        return None

    def _switch(self, name: str, text: str, positive: bool) -> str:
        if text.lower() not in _TRUE + _FALSE:
            raise LaunchError(f"{name} is {text[:80]!r}, which is neither on nor off.", "set it to 1 or 0", 2)
        return str((text.lower() in _TRUE) == positive).lower()

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        """torchrun takes empty text for an unset flag, and TorchX writes `--role ""`. An empty number is an error."""
        if value == "" and self.type.name in _NUMBERS:
            raise click.BadParameter("it is empty. Is a variable in the job script unset?", ctx, self)
        return None if self.is_torchruns and value == "" else super().type_cast_value(ctx, value)

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return record and (re.sub(r", --\w+_\w+", "", record[0]), record[1])


def _flag(names: str, kind: click.ParamType | None, text: str, **more: Any) -> _Flag:
    """An option, or a switch if `kind` is None. Options holds the defaults, so an unset flag is None here."""
    settings: dict[str, Any] = {"type": kind} if kind else {"is_flag": True}
    if "multiple" not in more:
        settings["default"] = None
    flag = _Flag(names.split(), help=text, **{**settings, **more})
    default = more.get("default") or getattr(Options, flag.name or "", None)
    if kind and default:
        flag.help = f"{text} [default: {_as_time(default) if kind.name == 'time' else default}]"
    return flag


def _as_time(seconds: float) -> str:
    return f"{seconds / 60:g}m" if seconds % 60 == 0 else f"{seconds:g}s"


def _torchruns(names: str, kind: click.ParamType | None, text: str = "") -> _Flag:
    """A flag that torchrun has, in both its spellings. One without a text is left out of --help."""
    long = names.split()[-1]
    spellings = dict.fromkeys([*names.split(), "--" + long[2:].replace("-", "_")])
    flag = _flag(" ".join(spellings), kind, text, hidden=not text)
    flag.is_torchruns = True
    return flag


def wrapper() -> list[click.Option]:
    launchers = [*(row.name for row in LAUNCHERS), "none"]
    return [
        # Start-up. help.py lists the flags in these groups.
        _flag("--dist-init/--no-dist-init", None, "Make the process group first, or never. [default: by the source]"),
        _flag("--mpi-init/--no-mpi-init", None, "Require MPI, or leave it alone. [default: start it where it fits]"),
        _flag("--backend", values.BACKEND, "nccl, gloo, mpi, ucc, ... [default: by the device]"),
        _flag("--import imports", several(values.MODULE), "Load a module before the group.", multiple=True),
        _flag("--round-robin", count(1, 64), "Groups that take collectives in turn."),
        _flag("--timeout", _LIMIT, "Limit on a collective."),
        _flag("--init-timeout", _LIMIT, "Limit on start-up."),
        _flag("--preload/--no-preload", None, "Do the first imports once, and fork the ranks. [default: where safe]"),
        # Ranks and nodes.
        _torchruns("--nproc-per-node", values.NPROC, "Start this many ranks in each task, as torchrun does."),
        _torchruns("--nnodes", values.NNODES, "The number of nodes, where no launcher gives it; or a range."),
        _torchruns("--node-rank", count(0, MAX_RANKS - 1), "This node's place among them."),
        _torchruns("--standalone", None, "Run on this node alone."),
        _flag("--rank", count(0, MAX_RANKS - 1), "This rank, where no launcher gives it."),
        _flag("--world-size --world_size", count(1, MAX_RANKS), "The number of ranks, where no launcher gives it."),
        _torchruns("--role", values.TEXT, "ROLE_NAME, and the prefix under --tee."),
        _torchruns("-m --module", None, "COMMAND is a Python module."),
        _torchruns("--no-python", None, "COMMAND is no Python script, whatever its name."),
        _flag("--bind", choice(("none", "cores", "gpu")), "none, cores, or gpu for the cores near the rank's GPU."),
        _torchruns("--virtual-local-rank", None, "Show each rank one GPU, and LOCAL_RANK=0."),
        _flag("--independent", None, "Run a sweep: each task is a world of one, and its failure stops no other."),
        # Finding the other tasks.
        _flag("--launcher", choice(launchers, ALIASES), f"Overrule detection: {', '.join(launchers)}."),
        _flag(
            "--interface",
            several(values.TEXT),
            "The network interface; of a list, the first that a node has.",
            metavar="NAME,...",
        ),
        _torchruns("--master-addr", values.TEXT, "The address of node 0."),
        _torchruns("--master-port", count(0, 65535), "A free port on node 0."),
        _torchruns("--local-addr", values.TEXT, "The address at which other nodes reach this one."),
        _torchruns("--rdzv-backend", values.RENDEZVOUS, "static, c10d, mpi, file, or one of torch's."),
        _torchruns("--rdzv-endpoint", values.TEXT, "HOST[:PORT], or a path for file."),
        _torchruns("--rdzv-id", values.TEXT, "A name for this launch."),
        _torchruns("--rdzv-conf", values.PAIRS, "Settings for a rendezvous of torch's."),
        # Failures.
        _flag("--watch/--no-watch", None, "End the job when a rank fails. [default: on for Python]"),
        _flag("--grace", seconds(zero=True), "From a failure to the other ranks' SIGTERM."),
        _flag("--kill-after", seconds(zero=True, off=values.MAX_SECONDS), "From that SIGTERM to SIGKILL."),
        _flag("--signal-window", seconds(zero=True), "Limit on saving after a signal or a failure."),
        _flag("--node-timeout", _LIMIT, "A node that is silent this long is lost; 10 where the job can recover."),
        _flag(
            "--stall-warning", seconds(zero=True, off=0), "Say where the ranks are after this long without progress."
        ),
        _flag("--stall-timeout", seconds(zero=True, off=0), "End a job that has been stuck for this long."),
        # Carrying on.
        _torchruns("--max-restarts", count(0, 10**6), "Start all ranks again after a failure, this often."),
        _flag("--spare-nodes", count(0, MAX_RANKS), "Keep this many of the nodes on standby, for those that fail."),
        _flag("--health-check", values.WORDS, "Run this on each node before each attempt."),
        _flag("--health-timeout", _LIMIT, "Limit on that check."),
        _flag("--max-requeues", count(0, 10**6), "Requeue a Slurm batch job at its time limit or a node's loss."),
        _flag("--save-signal", values.SAVE_SIGNAL, "What the ranks get before the time limit. [default: TERM@5m]"),
        _flag("--resume-args", values.ARGUMENTS, "Add these to the program's arguments after the first attempt."),
        # Output.
        _torchruns("--log-dir", values.JOB_PATH, "Give each rank its own output files in this directory."),
        _torchruns("-t --tee", values.STREAMS, "Prefix each line: 1 for standard output, 2 for error, 3 for both."),
        _torchruns("-r --redirects", values.STREAMS, "Send these streams to files alone."),
        _torchruns("--log-line-prefix-template", values.PREFIX, "That prefix, such as '${hostname}:${rank}: '."),
        _torchruns("--local-ranks-filter", values.RANKS, "Show the output of these local ranks alone."),
        _flag("--show-ranks", values.RANKS, "Show the output of these ranks alone, such as 0-1,8."),
        _flag("--report", values.JOB_PATH, "Write a JSON record of the run to this file."),
        # Seeing what happens.
        _flag("--dry-run", None, "Print each value and its source as JSON, and run nothing."),
        _flag("-v --verbose", None, "Log each phase with its time."),
        _flag(
            "--wrap", values.WORDS, "Put a profiler or debugger before the program, such as 'nsys profile -o {rank}'."
        ),
        _flag("--wrap-ranks", values.RANKS, "Wrap these ranks alone, such as 1,3."),
        # Only for torchrun's lines.
        _torchruns("--run-path", None),
        _torchruns("--numa-binding", choice(("node", "socket", "exclusive", "core-complex"))),
        _torchruns("--shutdown-timeout", seconds(zero=True)),
        _torchruns("--monitor-interval", seconds(zero=True)),
        _torchruns("--start-method", choice(("spawn", "fork", "forkserver"))),
        _torchruns("--signals-to-handle", values.TEXT),
        _torchruns("--event-log-handler", values.TEXT),
        _torchruns("--logs-specs", values.TEXT),
        _torchruns("--duplicate-stdout-filters", values.TEXT),
        _torchruns("--duplicate-stderr-filters", values.TEXT),
    ]


def tool() -> list[click.Parameter]:
    return [
        _flag(
            "--python",
            values.TEXT,
            "The Python that has torch. [default: the wrapper's, else the active one]",
            metavar="PATH",
        ),
        _flag("--json", None, "Print JSON."),
    ]


def status() -> list[click.Parameter]:
    return [
        click.Argument(["job"], required=False, type=values.TEXT),
        _flag("--json", None, "Print JSON."),
        _flag("--stacks", None, "Also print whole stacks."),
        _flag("--all", None, "List your recent jobs, running or ended."),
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
        _flag("--blocking --z", switch, "1 waits for each call, 0 for all at the end.", default="1", metavar="0|1"),
        _flag("--check --c", switch, "1 checks the values.", default="0", metavar="0|1"),
        _flag("--data-types --data-type", several(choice(dtypes, aliases)), ", ".join(dtypes) + ".", default="float32"),
        _flag("--device", choice(("cpu", "cuda", "xpu"), {"rocm": "cuda"}), "[default: the rank's GPU, else cpu]"),
        _flag("--compare", several(values.BACKEND), "Run these backends side by side, such as gloo,mpi."),
        _flag("--plot", values.PATH, "Draw the results in this file (needs matplotlib)."),
    ]


def misspelled_variables() -> list[str]:
    """A warning for each TRAMPOLINE_* variable that nothing reads."""
    others = (secret.VARIABLE, CONFIG_VARIABLE, TRIAL, TRIALS)
    if not (exported := {name for name in os.environ if name.startswith("TRAMPOLINE_") and name not in others}):
        return []
    flags = [flag for one in (*wrapper(), *tool(), *status(), *bench()) for flag in (*one.opts, *one.secondary_opts)]
    known = [*(_variable("TRAMPOLINE_", flag) for flag in flags if flag.startswith("--")), *others]
    return [
        f"{name[:80]} is no option's variable. The nearest is {values.nearest(name.upper(), known)}."
        for name in sorted(exported.difference(known))
    ]


def source(ctx: click.Context, name: str) -> str:
    """Where an option that is set has its value from: the command line, or a variable by its name."""
    if ctx.get_parameter_source(name) is click.core.ParameterSource.ENVIRONMENT:
        return str(ctx.meta[f"variable of {name}"])
    return "command line"


def _variable(prefix: str, flag: str) -> str:
    return prefix + flag[2:].upper().replace("-", "_")
