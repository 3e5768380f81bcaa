"""The `trampoline` command."""

import gc
import signal
import sys
from dataclasses import replace
from typing import NoReturn

import click

from ..errors import LaunchError, log
from ..launch import launch, refuse
from ..options import Options, Tool
from ..rendezvous.client import Aborted
from ..version import RELEASE
from . import params

_RUN = """Run COMMAND as one rank of a job, with MPI and torch.distributed started.

\b
    srun trampoline -- python train.py
    srun trampoline check      is this cluster ready?
    srun trampoline bench      time the collectives

Each option can also be set as TRAMPOLINE_<NAME>.
"""
_TOOLS = {
    "check": "Go through a job's start-up, show its nodes, and try an all_reduce.",
    "bench": "Time collectives over a range of sizes, on any backend.",
}
_CHECK_TIMEOUT = 60.0


def main() -> NoReturn:
    gc.disable()
    try:
        try:
            options, argv, tool = _parse(sys.argv[1:])
        except click.UsageError as error:
            refuse(LaunchError(error.format_message(), "see trampoline --help", 2))
        except LaunchError as error:
            refuse(error)
        launch(options, argv, tool)
    except click.exceptions.Exit as done:  # --help, --version
        sys.exit(done.exit_code)
    except LaunchError as error:
        log(str(error))
        sys.exit(error.status)
    except Aborted as aborted:
        sys.exit(aborted.status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _parse(words: list[str]) -> tuple[Options, list[str], Tool | None]:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    run = click.Command(
        "trampoline",
        {**settings, "allow_interspersed_args": False},
        params=[*params.wrapper(), click.Argument(["command"], nargs=-1, metavar="[--] COMMAND [ARGS]...")],
        help=_RUN,
    )
    click.version_option(RELEASE, prog_name="trampoline")(run)
    given = run.make_context("trampoline", list(words)).params
    argv = list(given.pop("command"))
    if not argv:
        raise LaunchError("there is no command to run.", "trampoline [OPTIONS] -- python train.py", 2)
    before = words[: -len(argv)]
    name = argv[0]
    if name not in _TOOLS or before[-1:] == ["--"]:
        return params.to_options(given)[0], argv, None

    flags = [*(params.bench() if name == "bench" else []), *params.tool(), *params.wrapper()]
    subcommand = click.Command(name, settings, params=flags, help=_TOOLS[name])
    given = subcommand.make_context(f"trampoline {name}", before + argv[1:]).params
    hurried = name == "check" and given["timeout"] is None
    options, tool = params.to_options(given)
    if name == "bench" and tool["begin_size"] > (tool["end_size"] or tool["begin_size"]):
        raise LaunchError("the first size (--b) is larger than the last (--e).", "swap them", 2)
    python = tool.pop("python") or sys.executable
    return replace(options, timeout=_CHECK_TIMEOUT) if hurried else options, [python, "-c", ""], Tool(name, **tool)
