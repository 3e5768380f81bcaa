"""From the words of the command line to Options, the command, and the tool if there is one."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click

from ..errors import LaunchError
from ..options import Options, Tool
from ..version import RELEASE
from . import params, torchrun

_RUN = """Run COMMAND as the ranks of a job, with MPI and torch.distributed started.

\b
    srun trampoline -- python train.py
    trampoline --nproc-per-node 8 train.py
    trampoline status          where is each rank of my job, or what became of it?
    srun trampoline check      is this cluster ready?
    srun trampoline bench      time the collectives

Each option can also be set as TRAMPOLINE_<NAME>.
"""
_TOOLS = {
    "check": "Go through a job's start-up, show its nodes, and try an all_reduce.",
    "bench": "Time collectives over a range of sizes, on any backend.",
}
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_CHECK_TIMEOUT = 60.0
# A tool is a program like any other. boot/main.py has given the package this name.
_RUN_TOOL = "__import__('_trampoline_boot.tools.run', fromlist=['main']).main()"


def parse(words: list[str]) -> tuple[Options, list[str], Tool | None]:
    with _as_launch_errors():
        return _parse(words)


def parse_status(words: list[str]) -> dict[str, Any]:
    text = "Show where each rank of your running job is. With a job's id, also show what became of one that has ended."
    with _as_launch_errors():
        command = click.Command("status", _SETTINGS, params=params.status(), help=text)
        return command.make_context("trampoline status", words).params


@contextmanager
def _as_launch_errors() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise LaunchError(error.format_message(), "see trampoline --help", 2) from None
    except click.exceptions.Exit as done:  # --help, --version
        sys.exit(done.exit_code)


def _parse(words: list[str]) -> tuple[Options, list[str], Tool | None]:
    run = click.Command(
        "trampoline",
        {**_SETTINGS, "allow_interspersed_args": False},
        params=[*params.wrapper(), click.Argument(["command"], nargs=-1, metavar="[--] COMMAND [ARGS]...")],
        help=_RUN,
    )
    click.version_option(RELEASE, prog_name="trampoline")(run)
    given = _read(run, words, pet=False)
    argv = list(given.pop("command"))
    if not argv:
        raise LaunchError("there is no command to run.", "trampoline [OPTIONS] -- python train.py", 2)
    before = words[: -len(argv)]
    after_dashes = before[-1:] == ["--"]
    if argv[0] in _TOOLS and not (after_dashes or given["module"] or given["no_python"]):
        return _parse_tool(argv[0], before + argv[1:])
    if torchrun.heeds_pet_variables(given, argv):
        given = _read(run, words, pet=True)
        del given["command"]
    argv = torchrun.translate(given, argv, after_dashes)
    return params.to_options(given)[0], argv, None


def _parse_tool(name: str, words: list[str]) -> tuple[Options, list[str], Tool]:
    flags = [*(params.bench() if name == "bench" else []), *params.tool(), *params.wrapper()]
    given = (
        click.Command(name, _SETTINGS, params=flags, help=_TOOLS[name]).make_context(f"trampoline {name}", words).params
    )
    needs_short_timeout = name == "check" and given["timeout"] is None
    argv = torchrun.translate(given, [given.pop("python") or sys.executable, "-c", _RUN_TOOL], after_dashes=True)
    options, tool = params.to_options(given)
    if options.independent:
        raise LaunchError(f"{name} needs its ranks to form one world.", "leave out --independent", 2)
    if name == "bench" and tool["begin_size"] > (tool["end_size"] or tool["begin_size"]):
        raise LaunchError("the first size (--b) is larger than the last (--e).", "swap them", 2)
    if needs_short_timeout:
        options = replace(options, timeout=_CHECK_TIMEOUT)
    return options, argv, Tool(name, **tool)


def _read(command: click.Command, words: list[str], pet: bool) -> dict[str, Any]:
    """Parses the words. As under torchrun, its flags may be cut short: `--nnode=1` is completed in `words`."""
    try:
        return command.make_context("trampoline", list(words), obj=pet).params
    except click.NoSuchOption as error:
        typed = error.option_name
        flags = [flag for flag in command.params if getattr(flag, "is_torchruns", False)]
        fits = [flag.opts[-1] for flag in flags if any(name.startswith(typed) for name in flag.opts)]
        if len(fits) != 1 or not typed.startswith("--"):
            raise
        index = [word.partition("=")[0] for word in words].index(typed)
        words[index] = fits[0] + words[index].removeprefix(typed)
        return _read(command, words, pet)
