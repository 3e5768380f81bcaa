"""Checking a node before an attempt: its GPUs, and --health-check."""

import os
from collections.abc import Callable
from functools import partial

from ..options import Options
from ..plan import gpus
from ..system.commands import Commands, Outcome
from ..system.ranges import count_of

_TAIL_LINES = 5
_LINE_WIDTH = 300


class HealthCheck:
    """Make it at the task's start, so that it knows how many GPUs there were."""

    def __init__(self, commands: Commands, options: Options) -> None:
        self._commands = commands
        self._options = options
        self._gpus = gpus.count_working(os.environ) if options.has_attempts else 0
        self._round = 0

    def start(self, runs_command: bool, done: Callable[[str], None]) -> None:
        """`done` gets what is wrong with the node, or "". An earlier check that still runs no longer counts."""
        self.cancel()
        found = gpus.count_working(os.environ) if self._gpus else 0
        if found < self._gpus:
            done(f"has {count_of(found, 'GPU')}, and had {self._gpus} at the start.")
        elif runs_command and self._options.health_check:
            finished = partial(self._finished, self._round, done)
            self._commands.start(self._options.health_check, os.environ, self._options.health_timeout, finished)
        else:
            done("")

    def cancel(self) -> None:
        self._round += 1

    def _finished(self, number: int, done: Callable[[str], None], outcome: Outcome) -> None:
        if number != self._round:
            return
        if not outcome.problem:
            done("")
            return
        name = os.path.basename(self._options.health_check[0])  # its arguments may hold a secret
        tail = [f"  {line[:_LINE_WIDTH]}" for line in outcome.output.strip().splitlines()[-_TAIL_LINES:]]
        done("\n".join([f"failed its health check: {name} {outcome.problem}.", *tail]))
