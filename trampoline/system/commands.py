"""Running a command beside the event loop, with a time limit and never through a shell."""

import os
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import FileIO

from .loop import Loop

_MAX_OUTPUT = 1 << 20  # bytes; only the last are kept


@dataclass(frozen=True)
class Outcome:
    problem: str  # "exited with status 3"; empty after a success
    output: str = ""  # both streams


@dataclass
class _Run:
    pipe: FileIO
    done: Callable[[Outcome], object]
    output: bytes = b""


class Commands:
    """Starts commands, and gives each one's outcome to its `done`. Whoever reaps children calls `child_exited`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._runs: dict[int, _Run] = {}  # by pid

    @property
    def pids(self) -> Collection[int]:
        return self._runs.keys()

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], seconds: float, done: Callable[[Outcome], object]
    ) -> None:
        reader, writer = os.pipe()
        run = _Run(FileIO(reader), done)
        streams = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_DUP2, writer, 1),
            (os.POSIX_SPAWN_DUP2, writer, 2),
        ]
        try:
            pid = os.posix_spawnp(
                argv[0], list(argv), env, file_actions=streams, setpgroup=0, setsigmask=(), setsigdef=[signal.SIGPIPE]
            )
        except OSError as error:
            run.pipe.close()
            self._loop.after(0, partial(done, Outcome(f"could not be started ({error.strerror})")))
            return
        finally:
            os.close(writer)
        os.set_blocking(reader, False)
        self._runs[pid] = run
        self._loop.on_readable(run.pipe, partial(self._read, run))
        self._loop.after(seconds, partial(self._time_out, pid, run, seconds))

    def child_exited(self, pid: int, exit_code: int) -> None:
        if pid not in self._runs:
            return
        if exit_code < 0:
            self._finish(pid, f"was killed by signal {-exit_code}")
        else:
            self._finish(pid, f"exited with status {exit_code}" if exit_code else "")

    def kill_all(self) -> None:
        for pid in self._runs:
            _kill_group(pid)

    def _read(self, run: _Run) -> None:
        data = None if run.pipe.closed else run.pipe.read(_MAX_OUTPUT)
        if data == b"":
            self._loop.drop(run.pipe)
        elif data:
            run.output = (run.output + data)[-_MAX_OUTPUT:]

    def _time_out(self, pid: int, run: _Run, seconds: float) -> None:
        """Does not wait for the exit, since a command that hangs in a driver may never die."""
        if self._runs.get(pid) is run:
            self._finish(pid, f"did not finish within {seconds:g} s")

    def _finish(self, pid: int, problem: str) -> None:
        run = self._runs.pop(pid)
        _kill_group(pid)
        self._read(run)
        self._loop.drop(run.pipe)
        run.done(Outcome(problem, run.output.decode(errors="replace")))


def _kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
