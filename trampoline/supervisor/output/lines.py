"""Putting several ranks' lines on one console, each whole and with its prefix. There is no I/O here."""

from dataclasses import dataclass, field

_MAX_LINE = 1 << 20  # a longer one is passed on in pieces


@dataclass(eq=False)
class Source:
    """One stream of one rank, as far as it has been formatted."""

    prefix: bytes
    held: bytearray = field(default_factory=bytearray)  # the start of a line
    redraws: bool = False  # the current line began with a carriage return, as a progress bar's does


class Lines:
    """Follows the cursor of one console."""

    def __init__(self) -> None:
        self._unfinished: Source | None = None  # the source whose text is under the cursor
        self._is_at_margin = True

    def format(self, source: Source, data: bytes) -> bytes:
        """What to print for the next bytes of a source. The start of a line is held back, unless it is a bar's."""
        text = self._printable(source, data)
        return b"".join(self._place(source, piece) for piece in _pieces(text))

    def finish(self, source: Source) -> bytes:
        """What to print at the end of a source."""
        text = self._place(source, bytes(source.held)) if source.held else b""
        source.held.clear()
        if self._unfinished is source:
            self._unfinished = None
            return text + b"\n"
        return text

    def _printable(self, source: Source, data: bytes) -> bytes:
        """Adds data to what is held, and takes out all that need not wait. Only the new bytes are searched."""
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        redraws = data[end - 1 : end] == b"\r" if end else source.redraws
        unfinished = len(data) - end if end else len(source.held) + len(data)
        if redraws or unfinished >= _MAX_LINE:
            end = len(data)
        if end == 0:
            source.held += data
            return b""
        text = bytes(source.held) + data[:end]
        source.held = bytearray(data[end:])
        return text

    def _place(self, source: Source, piece: bytes) -> bytes:
        """One piece with its prefixes, on a new line if another source has left the cursor in mid-line."""
        start = b""
        if self._unfinished not in (None, source) and piece != b"\r":
            start = b"\n"
        continues_line = self._unfinished is source and (not self._is_at_margin or piece == b"\n")
        if not continues_line and piece != b"\r":
            start += source.prefix
        self._is_at_margin = piece.endswith((b"\r", b"\n"))
        source.redraws = piece.endswith(b"\r") or (source.redraws and not self._is_at_margin)
        if not piece.endswith(b"\n"):
            self._unfinished = source
            return start + piece
        self._unfinished = None
        return start + piece[:-1].replace(b"\n", b"\n" + source.prefix) + b"\n"


def _pieces(text: bytes) -> list[bytes]:
    """Cuts text after each line end. Whole lines with no carriage return stay together, which is much quicker."""
    if b"\r" in text:
        return text.splitlines(keepends=True)
    first, last = text.find(b"\n") + 1, text.rfind(b"\n") + 1
    return [piece for piece in (text[:first], text[first:last], text[last:]) if piece]
