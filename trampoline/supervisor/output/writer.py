"""Writing on a thread, so that a slow reader holds up neither a rank nor its supervisor."""

import os
import select
import stat
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

_MAX_MEMORY = 4 << 20  # bytes of backlog; the rest waits in a temporary file
_MAX_READ = 1 << 20


@dataclass
class _Item:
    """Bytes for one descriptor: in memory, or else in the spill file."""

    fd: int
    data: bytes = b""
    offset: int = 0
    length: int = 0  # in the spill file


class Writer:
    """Writes what it is given in order. `failed` gets any error, on the thread; that write is then dropped."""

    def __init__(self, failed: Callable[[OSError], None]) -> None:
        self._failed = failed
        self._changed = threading.Condition()  # guards all that follows
        self._items: deque[_Item] = deque()
        self._is_writing = False
        self._in_memory = 0
        self._given = 0  # bytes so far
        self._done = 0  # those of them that are written, or dropped
        self._marked = 0
        self._spill: int | None = None
        self._spill_end = 0
        threading.Thread(target=self._run, daemon=True).start()

    @property
    def is_full(self) -> bool:
        """Whether the backlog has outgrown both the memory and the spill file. The caller should then pause."""
        return self._in_memory > 2 * _MAX_MEMORY

    def write(self, fd: int, data: bytes) -> None:
        """Returns at once."""
        if not data:
            return
        with self._changed:
            self._given += len(data)
            if self._in_memory < _MAX_MEMORY or not self._write_to_spill(fd, data):
                self._items.append(_Item(fd, data))
                self._in_memory += len(data)
            self._changed.notify_all()

    def mark(self) -> None:
        """Notes how much has been given so far."""
        self._marked = self._given

    @property
    def has_reached_mark(self) -> bool:
        return self._done >= self._marked

    def wait(self, seconds: float) -> bool:
        """Waits until all is written. Returns whether it is."""
        with self._changed:
            return self._changed.wait_for(lambda: not (self._items or self._is_writing), seconds)

    def _write_to_spill(self, fd: int, data: bytes) -> bool:
        """Returns whether there was room."""
        try:
            if self._spill is None:
                self._spill = _temporary_file()
            if os.pwrite(self._spill, data, self._spill_end) < len(data):
                return False
        except OSError:
            return False
        last = self._items[-1] if self._items else None
        if last and last.length and last.fd == fd and last.length < _MAX_READ:
            last.length += len(data)
        else:
            self._items.append(_Item(fd, offset=self._spill_end, length=len(data)))
        self._spill_end += len(data)
        return True

    def _run(self) -> None:
        while True:
            item = self._next_item()
            try:
                data = item.data
                if self._spill is not None and item.length:
                    data = os.pread(self._spill, item.length, item.offset)
                _write_lines(item.fd, data)
            except OSError as error:
                self._failed(error)
            self._done += item.length or len(item.data)

    def _next_item(self) -> _Item:
        with self._changed:
            self._is_writing = False
            if not self._items:
                if self._spill is not None:  # this gives its space back
                    os.close(self._spill)
                self._spill, self._spill_end = None, 0
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._items)
            item = self._items.popleft()
            self._in_memory -= len(item.data)
            self._is_writing = True
            return item


def _temporary_file() -> int:
    """A file with no name, in TMPDIR."""
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _write_lines(fd: int, data: bytes) -> None:
    """Writes all of the data. A pipe gets whole lines of up to PIPE_BUF bytes, which no other task's can split."""
    limit = len(data) if stat.S_ISREG(os.fstat(fd).st_mode) else select.PIPE_BUF
    start = 0
    while start < len(data):
        end = start + limit
        if end < len(data):
            line_end = data.rfind(b"\n", start, end)
            if line_end < 0:  # the line is longer than that
                line_end = data.find(b"\n", end)
            end = line_end + 1 if line_end >= 0 else len(data)
        try:
            start += os.write(fd, data[start:end])
        except BlockingIOError:
            select.select([], [fd], [])
