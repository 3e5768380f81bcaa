"""The `trampoline` command."""

import gc
import os
import signal
import sys
from typing import NoReturn

from ..errors import Aborted, LaunchError, log
from ..launch import launch, refuse
from ..system.linux import fill_closed_streams
from ..system.signals import end_on_signals_as_pid_1
from . import commands
from .parse import parse, parse_status

_COMPLETE = "_TRAMPOLINE_COMPLETE"


def main() -> NoReturn:
    gc.disable()
    end_on_signals_as_pid_1()
    fill_closed_streams()
    if instruction := os.environ.get(_COMPLETE):
        _complete(instruction)
    try:
        if sys.argv[1:2] == ["status"]:
            _status(sys.argv[2:])
        try:
            options, argv, tool = parse(sys.argv[1:])
        except LaunchError as error:
            refuse(error)
        launch(options, argv, tool)
    except LaunchError as error:
        log(str(error))
        sys.exit(error.status)
    except Aborted as aborted:
        sys.exit(aborted.status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _complete(instruction: str) -> NoReturn:
    from click.shell_completion import shell_complete

    sys.exit(shell_complete(commands.wrapper(), {}, "trampoline", _COMPLETE, instruction))


def _status(words: list[str]) -> NoReturn:
    from ..tools.status import status

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # as for `| head`
    given = parse_status(words)
    text = status(given["job"], bool(given["json"]), bool(given["stacks"]), bool(given["all"]))
    sys.stdout.buffer.write(f"{text}\n".encode(errors="replace"))
    sys.exit(0)
