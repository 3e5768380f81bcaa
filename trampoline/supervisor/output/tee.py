"""Copying ranks' output from their pipes to the console and to their files.

The ranks write to pipes and not to files, so that a full disk or `echo >/dev/stderr` cannot harm them or their output.
The pipes are always read at once: what the console cannot take yet waits in writer.py.
"""

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import FileIO

from ...errors import log, send_logs_to
from ...system.loop import Loop
from ...system.signals import ENDING_SIGNALS
from .lines import Lines, Source
from .writer import Writer

_MAX_READ = 1 << 20  # no pipe holds more, so one read empties it
_PAUSE = 0.05  # seconds for which a pipe is left alone while there is no room for its output
_LINGER = 0.3  # seconds in which the ranks' helpers, such as multiprocessing's, exit after them
_PATIENCE = 1.0  # seconds of the last wait for the reader in which no signal ends the task


@dataclass(eq=False)
class _Stream:
    """One pipe from a rank, and where its bytes go."""

    pipe: FileIO
    console: int | None = None
    source: Source | None = None  # if its lines get a prefix
    log: int | None = None
    open_log: Callable[[], int | None] | None = None  # for output that comes after the job
    tail: bytes = b""
    tail_size: int = 0


class Tee:
    """Copies the streams of all attempts of one task."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._streams: list[_Stream] = []
        self._hidden: dict[int, _Stream] = {}  # by rank
        self._old_logs: list[int] = []  # of earlier attempts; the writer may not be done with them
        self._has_warned = False
        self._log_writer = Writer(self._log_failed)
        self._writers = {1: Writer(_console_failed)}
        self._lines = {1: Lines()}
        is_one_console = os.path.sameopenfile(1, 2)
        self._writers[2] = self._writers[1] if is_one_console else Writer(_console_failed)
        self._lines[2] = self._lines[1] if is_one_console else Lines()
        send_logs_to(partial(self._writers[2].write, 2))  # the supervisor's own lines must not block it either

    def copy(self, console: int, prefix: str, file: int | None, open_log: Callable[[], int | None]) -> int:
        """Returns the descriptor to which the rank writes. `open_log` makes its file, if one is needed only later."""
        reader, writer = os.pipe()
        source = Source(os.fsencode(prefix)) if prefix else None
        self._add(_Stream(FileIO(reader), console, source, file, open_log))
        return writer

    def keep_tail(self, rank: int, size: int) -> int:
        """Returns a descriptor whose output goes nowhere, except that its last bytes are kept."""
        reader, writer = os.pipe()
        self._hidden[rank] = _Stream(FileIO(reader), tail_size=size)
        self._add(self._hidden[rank])
        return writer

    def tail(self, rank: int) -> bytes:
        if rank not in self._hidden:
            return b""
        self._read(self._hidden[rank])
        return self._hidden[rank].tail

    def end_streams(self) -> None:
        """Call it between two attempts, when no process of the first is left."""
        for stream in self._streams:
            self._read(stream)
            self._end(stream)
        self._old_logs += [stream.log for stream in self._streams if stream.log]
        self._streams, self._hidden = [], {}
        if self._log_writer.wait(_LINGER):
            while self._old_logs:
                os.close(self._old_logs.pop())

    def mark(self) -> None:
        """Notes where the output of the ranks ends. What a daemon of theirs writes later is no backlog."""
        for stream in self._streams:
            self._read(stream)
        for writer in self._all_writers():
            writer.mark()

    def has_backlog(self) -> bool:
        """Whether some of what came before the mark is not out yet."""
        return not all(writer.has_reached_mark for writer in self._all_writers())

    def close(self) -> None:
        """Returns once all that the ranks have written is out. A child that outlives them can go on printing."""
        self._read_to_the_end()
        outliving = [stream for stream in self._streams if not stream.pipe.closed]
        for stream in outliving:
            self._flush_line(stream)
        if not self._is_written(within=_PATIENCE):
            mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_SIGNALS)  # the reader may never come back
            while not self._is_written(within=_PATIENCE):  # timed, since another thread may take the signal
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for stream in outliving:
            _leave_to_cat(stream)

    def _is_written(self, within: float) -> bool:
        return all(writer.wait(within) for writer in self._all_writers())

    def _all_writers(self) -> list[Writer]:
        return [self._log_writer, *self._writers.values()]

    def _add(self, stream: _Stream) -> None:
        os.set_blocking(stream.pipe.fileno(), False)
        self._streams.append(stream)
        self._watch(stream)

    def _watch(self, stream: _Stream) -> None:
        if not stream.pipe.closed:
            self._loop.on_readable(stream.pipe, partial(self._readable, stream))

    def _readable(self, stream: _Stream) -> None:
        has_no_room = self._log_writer.is_full or (stream.console and self._writers[stream.console].is_full)
        if has_no_room:  # holding the rank up is better than losing its output
            self._loop.forget(stream.pipe)
            self._loop.after(_PAUSE, partial(self._watch, stream))
        else:
            self._read(stream)

    def _read(self, stream: _Stream) -> None:
        data = None if stream.pipe.closed else stream.pipe.read(_MAX_READ)
        if data == b"":
            self._end(stream)
        if not data:
            return
        if stream.tail_size:
            stream.tail = (stream.tail + data)[-stream.tail_size :]
        if stream.log:
            self._log_writer.write(stream.log, data)
        if stream.console:
            shown = self._lines[stream.console].format(stream.source, data) if stream.source else data
            self._writers[stream.console].write(stream.console, shown)

    def _read_to_the_end(self) -> None:
        """Reads until every pipe is closed, or for a moment. A daemon that still writes must not hold up the job."""
        deadline = time.monotonic() + _LINGER
        while open_streams := [stream for stream in self._streams if not stream.pipe.closed]:
            poll = select.poll()
            for stream in open_streams:
                poll.register(stream.pipe, select.POLLIN)
            poll.poll(max(0, deadline - time.monotonic()) * 1000)
            for stream in open_streams:
                self._read(stream)
            if time.monotonic() >= deadline:
                return

    def _end(self, stream: _Stream) -> None:
        self._flush_line(stream)
        self._loop.drop(stream.pipe)

    def _flush_line(self, stream: _Stream) -> None:
        if stream.console and stream.source:
            self._writers[stream.console].write(stream.console, self._lines[stream.console].finish(stream.source))

    def _log_failed(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log(f"warning: cannot write a log ({error.strerror}), so output goes on at the console.")


def _console_failed(_: OSError) -> None:
    """A reader that has gone away ends no job, and a full disk may have room again later."""


def _leave_to_cat(stream: _Stream) -> None:
    """Starts a process that reads a pipe for as long as anything writes to it. Else that writer would die of SIGPIPE.

    As under torchrun, the rest of a prefixed stream goes to its file. Any other goes where it went before.
    """
    target = stream.log or stream.console
    if stream.source and not stream.log and stream.open_log:
        target = stream.open_log()
    os.set_blocking(stream.pipe.fileno(), True)
    streams = [
        (os.POSIX_SPAWN_DUP2, stream.pipe.fileno(), 0),
        (os.POSIX_SPAWN_DUP2, target, 1) if target else (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
    ]
    with suppress(OSError):
        os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=streams, setsigmask=())
