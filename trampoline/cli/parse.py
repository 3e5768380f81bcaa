"""From the words of the command line to Options, the command, and the tool if there is one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import click

from ..errors import WINDOWS_LINE_ENDS, LaunchError
from ..options import Options, Tool
from ..plan.command import default_python
from . import combine, commands, config, defaults, params, torchrun

_CHECK_TIMEOUT = 60.0
# A tool is a program like any other. boot/main.py has given the package this name.
_RUN_TOOL = "__import__('_trampoline_boot.tools.run', fromlist=['main']).main()"


def parse(words: list[str]) -> tuple[Options, list[str], Tool | None]:
    with _as_launch_errors(words):
        return _parse(words)


def parse_status(words: list[str]) -> dict[str, Any]:
    with _as_launch_errors(words):
        return commands.status().make_context("trampoline status", list(words)).params


@contextmanager
def _as_launch_errors(words: list[str]) -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        if _has_windows_line_end(words):
            raise LaunchError(WINDOWS_LINE_ENDS, status=2) from None
        raise LaunchError(error.format_message(), "see trampoline --help, or --help-all", 2) from None
    except click.exceptions.Exit as done:  # --help, --version
        sys.exit(done.exit_code)


def _has_windows_line_end(words: list[str]) -> bool:
    return bool(words) and words[-1].endswith("\r")


def _parse(words: list[str]) -> tuple[Options, list[str], Tool | None]:
    wrapper = commands.wrapper()
    typed = _read(wrapper, words, pet=False)
    argv = list(typed.params["command"])
    if not argv:
        raise LaunchError("there is no command to run.", "trampoline [OPTIONS] -- python train.py", 2)
    before = words[: -len(argv)]
    after_dashes = before[-1:] == ["--"]
    if argv[0] in commands.TOOLS and not (after_dashes or typed.params["module"] or typed.params["no_python"]):
        return _parse_tool(argv[0], before + argv[1:])
    if torchrun.heeds_pet_variables(typed.params, argv):
        typed = _read(wrapper, words, pet=True)
    options, argv, _ = _with_defaults(typed, argv, after_dashes, shows_sources=bool(typed.params["dry_run"]))
    if _has_windows_line_end(words):
        options = replace(options, warnings=(*options.warnings, WINDOWS_LINE_ENDS))
    return options, argv, None


def _parse_tool(name: str, words: list[str]) -> tuple[Options, list[str], Tool]:
    typed = commands.tool(name).make_context(f"trampoline {name}", words)
    python = typed.params.pop("python") or default_python()
    shows_sources = name == "check" or bool(typed.params["dry_run"])
    options, argv, tool = _with_defaults(typed, [python, "-c", _RUN_TOOL], True, shows_sources)
    if options.independent:
        raise LaunchError(f"{name} needs its ranks to form one world.", "leave out --independent", 2)
    if name == "bench" and tool["begin_size"] > (tool["end_size"] or tool["begin_size"]):
        raise LaunchError("the first size (--b) is larger than the last (--e).", "swap them", 2)
    if name == "check" and "timeout" not in options.typed:
        settings = [replace(one, applies=False) if one.name == "timeout" else one for one in options.settings]
        options = replace(options, timeout=_CHECK_TIMEOUT, settings=settings)
    return options, argv, Tool(name, **tool)


def _with_defaults(
    typed: click.Context, argv: list[str], after_dashes: bool, shows_sources: bool
) -> tuple[Options, list[str], dict[str, Any]]:
    """The options from flags, variables and files; the command to run; and the values that belong to a tool."""
    files = config.read(os.environ, checks_all_partitions=shows_sources)
    variable_sources = defaults.export(files)
    given = dict(typed.params)
    nproc = None if given["nproc_per_node"] else defaults.nproc_per_node(files, given, argv, after_dashes)
    given["nproc_per_node"] = given["nproc_per_node"] or nproc
    argv = torchrun.translate(given, argv, after_dashes)
    given["warnings"] += [*params.misspelled_variables(), *files.warnings]
    options = replace(combine.to_options(given), defaulted=("nproc_per_node",) if nproc else ())
    options = combine.with_logs_for_a_sweep(defaults.apply(files, options, argv))
    if shows_sources:
        from . import settings

        variables = list(settings.of_variables(variable_sources))
        options = replace(options, settings=list(settings.of_options(typed, files, options)), variables=variables)
    return options, argv, given


def _read(command: click.Command, words: list[str], pet: bool) -> click.Context:
    """Parses the words. As under torchrun, its flags may be cut short: `--nnode=1` is completed in `words`."""
    try:
        return command.make_context("trampoline", list(words), obj=pet)
    except click.NoSuchOption as error:
        typed = error.option_name
        flags = [flag for flag in command.params if getattr(flag, "is_torchruns", False)]
        fits = [flag.opts[-1] for flag in flags if any(name.startswith(typed) for name in flag.opts)]
        if len(fits) != 1 or not typed.startswith("--"):
            raise
        index = [word.partition("=")[0] for word in words].index(typed)
        words[index] = fits[0] + words[index].removeprefix(typed)
        return _read(command, words, pet)
