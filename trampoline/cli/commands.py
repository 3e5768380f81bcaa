"""The click commands: the wrapper itself, `check`, `bench` and `status`."""

from typing import Any

import click

from ..version import RELEASE
from . import params

TOOLS = {
    "check": "Go through a job's start-up, show its nodes and settings, and try an all_reduce.",
    "bench": "Time collectives over a range of sizes, on any backend.",
}
_STATUS = "Show where each rank of your running job is. With a job's id, also show what became of one that has ended."
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Wrapper(click.Command):
    def get_help(self, ctx: click.Context) -> str:
        from . import help

        return help.SHORT.rstrip()

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        """Completes a flag. After a subcommand it is one of that, and after any other command it is not ours."""
        if not (words := ctx.params.get("command")):
            return [item for item in super().shell_complete(ctx, incomplete) if "_" not in item.value]
        if words[0] not in (*TOOLS, "status"):
            return []
        command = status() if words[0] == "status" else tool(words[0])
        return command.shell_complete(click.Context(command), incomplete)


def wrapper() -> click.Command:
    help_all = click.Option(["--help-all"], is_flag=True, is_eager=True, expose_value=False, callback=_show_all)
    words = click.Argument(["command"], nargs=-1, shell_complete=_complete_command)
    settings = {**_SETTINGS, "allow_interspersed_args": False}
    command = _Wrapper("trampoline", settings, params=[*params.wrapper(), help_all, words])
    return click.version_option(RELEASE, prog_name="trampoline")(command)


def tool(name: str) -> click.Command:
    shared = params.wrapper()
    for flag in shared:
        flag.hidden = True
    flags: list[click.Parameter] = [*(params.bench() if name == "bench" else []), *params.tool(), *shared]
    epilog = "It also takes the options of `trampoline --help-all`, such as --backend and --nproc-per-node."
    return click.Command(name, _SETTINGS, params=flags, help=TOOLS[name], epilog=epilog)


def status() -> click.Command:
    return click.Command("status", _SETTINGS, params=params.status(), help=_STATUS)


def _show_all(ctx: click.Context, _: click.Parameter, is_set: bool) -> None:
    if is_set and not ctx.resilient_parsing:
        from . import help

        click.echo(help.in_full(ctx), nl=False)
        ctx.exit()


def _complete_command(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[Any]:
    """A subcommand where the word begins as one does, and else a file. bash cannot offer both at once."""
    from click.shell_completion import CompletionItem

    names = [name for name in (*TOOLS, "status") if name.startswith(incomplete)]
    if names and not ctx.params.get("command"):
        return [CompletionItem(name) for name in names]
    return [CompletionItem(incomplete, type="file")]
