"""Copying ranks' output to the console and to their files. It has a thread, so a slow reader delays no signal."""

import os
import re
import select
import selectors
import threading
from dataclasses import dataclass

from ..errors import log

_LONGEST_LINE = 1 << 20  # a longer one is passed on in pieces
_PIECES = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


@dataclass(eq=False)
class Stream:
    console: int
    prefix: bytes
    file: int | None
    held: bytes = b""  # the start of a line
    redraws: bool = False  # the current line began with a carriage return, as a progress bar's does


class Lines:
    """Puts several streams' lines on one console, each whole and with its prefix."""

    def __init__(self) -> None:
        self._unfinished: Stream | None = None  # the stream whose text is under the cursor
        self._at_margin = True

    def format(self, stream: Stream, data: bytes) -> list[bytes]:
        """Empty `data` is the end of the stream."""
        pieces = _PIECES.findall(stream.held + data)
        stream.held, out = b"", []
        for piece in pieces:
            is_open = not piece.endswith((b"\r", b"\n"))
            if data and is_open and not stream.redraws and len(piece) < _LONGEST_LINE:
                stream.held = piece
                break
            if self._unfinished not in (None, stream) and piece != b"\r":
                out.append(b"\n")
                self._at_margin = True
            continues = self._unfinished is stream and (not self._at_margin or piece == b"\n")
            out.append(piece if continues or piece == b"\r" else stream.prefix + piece)
            stream.redraws = piece.endswith(b"\r") or (is_open and stream.redraws)
            self._unfinished, self._at_margin = None if piece.endswith(b"\n") else stream, not is_open
        if not data and self._unfinished is stream:
            out.append(b"\n")
            self._unfinished = None
        return out


class Tee:
    def __init__(self) -> None:
        self._streams: dict[int, Stream] = {}  # by the pipe's reading end
        self._thread: threading.Thread | None = None
        self._lines = {1: Lines(), 2: Lines()}
        self._closed_consoles: set[int] = set()
        self._warned = False

    def add(self, console: int, prefix: str, file: int | None) -> int:
        """The descriptor to which the rank writes."""
        reader, writer = os.pipe()
        self._streams[reader] = Stream(console, os.fsencode(prefix), file)
        return writer

    def start(self) -> None:
        if self._streams:
            if os.path.sameopenfile(1, 2):
                self._lines[2] = self._lines[1]
            stopped, self._stop = os.pipe()
            self._thread = threading.Thread(target=self._run, args=(stopped,), daemon=True)
            self._thread.start()

    def close(self) -> None:
        """Returns once all that the ranks have written is out."""
        if self._thread:
            os.write(self._stop, b".")
            self._thread.join()
            os.close(self._stop)
            self._thread = None

    def _run(self, stopped: int) -> None:
        with selectors.DefaultSelector() as selector:
            for fd in (stopped, *self._streams):
                selector.register(fd, selectors.EVENT_READ)
            while stopped not in (ready := [key.fd for key, _ in selector.select()]):
                for fd in ready:
                    if not self._copy(fd):
                        selector.unregister(fd)
            for fd in ready:  # one read empties a pipe, and a daemon that still writes must not hold up the job
                if fd != stopped:
                    self._copy(fd)
        for fd, stream in self._streams.items():
            self._show(stream, b"")
            for own in filter(None, (fd, stream.file)):
                os.close(own)
        os.close(stopped)

    def _copy(self, fd: int) -> bool:
        stream, data = self._streams[fd], os.read(fd, _LONGEST_LINE)
        try:
            if stream.file:
                _write(stream.file, data)
        except OSError as error:
            if not self._warned:
                log(f"warning: cannot write a log ({error.strerror}), so output goes on at the console.")
            self._warned = True
        self._show(stream, data)
        return bool(data)

    def _show(self, stream: Stream, data: bytes) -> None:
        pieces = self._lines[stream.console].format(stream, data) if stream.prefix else [data]
        batches = [b""]  # up to PIPE_BUF bytes, a write does not mix with that of another task
        for piece in pieces:
            if len(batches[-1]) + len(piece) > select.PIPE_BUF:
                batches.append(b"")
            batches[-1] += piece
        try:
            for batch in batches if stream.console not in self._closed_consoles else ():
                _write(stream.console, batch)
        except BrokenPipeError:
            self._closed_consoles.add(stream.console)
        except OSError:
            pass  # a full disk may have room again later


def _write(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            select.select([], [fd], [])
