"""The `trampoline` command."""

import gc
import signal
import sys
from typing import NoReturn

from ..errors import Aborted, LaunchError, log
from ..launch import launch, refuse
from .parse import parse


def main() -> NoReturn:
    gc.disable()
    try:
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
