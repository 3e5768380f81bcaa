"""The record that each run leaves in the home directory, from which `status` shows it after its end.

A file has two lines of JSON: a short head, which is all that a list of jobs reads, and the report with a few more
fields. Users keep these files, so a later release must read version 1. Only add fields.
"""

import json
import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..system import files

VERSION = 1
MAX_RANKS = 1024  # with their own entry

_MAX_BYTES = 1 << 20  # of one record
_MAX_RECORDS, _MAX_TOTAL_BYTES = 500, 64 << 20
_MAX_TEXT = 1 << 14  # characters, in a record that is too large
_LAST_WAIT = 3.0  # seconds for which a job's end waits for its home directory
_SECRET_NAME = re.compile("SECRET|TOKEN|PASSW|CREDENTIAL|KEY")
_PUBLIC_NAME = re.compile("SLURM|HOST|USER$|LOGNAME$|LANG|LC_|TERM")
_TEXT_FIELDS = ("summary", "cause", "bad_nodes")

Fields = dict[str, Any]


def directory() -> str:
    return f"{files.state_directory()}/jobs"


class RecordWriter:
    """Writes on a thread and says nothing of errors, so that no state of the home directory can harm the job."""

    def __init__(self, name: str) -> None:
        self._path = f"{directory()}/{name}.jsonl"
        self._thread: threading.Thread | None = None

    def save(self, head: Fields, body: Fields) -> None:
        """The final one is waited for. Any other is dropped while the one before it is still being written."""
        is_first = self._thread is None
        if self._thread:
            self._thread.join(_LAST_WAIT if head["is_final"] else 0.1)
            if self._thread.is_alive():
                return
        text = _as_text({"version": VERSION, **head}, body)
        thread = threading.Thread(target=self._write, args=(text, is_first), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the limit on processes is reached
            return
        self._thread = thread
        if head["is_final"]:
            thread.join(_LAST_WAIT)

    def _write(self, text: str, makes_room: bool) -> None:
        with suppress(OSError):
            for path in (files.state_directory(), directory()):
                os.makedirs(path, 0o700, exist_ok=True)
            if makes_room:
                _remove_oldest()
            files.write_shared(self._path, text, must_be_private=True)


def heads() -> dict[str, Fields]:
    """The head of each record by its path, the oldest run first. A damaged file is passed over."""
    found = {}
    for entry in _entries():
        with suppress(OSError, ValueError, TypeError, LookupError), files.open_private(entry.path) as file:
            head = json.loads(file.readline(_MAX_BYTES))
            if entry.name.endswith(".jsonl") and head["version"] and head["names"][0] and head["start_time"] > 0:
                found[entry.path] = head
    return dict(sorted(found.items(), key=lambda pair: pair[1]["start_time"]))


def body(path: str) -> Fields:
    """Raises OSError or ValueError if the file is gone or damaged."""
    with files.open_private(path) as file:
        file.readline(_MAX_BYTES)
        return dict(json.loads(file.readline(_MAX_BYTES)))


def _entries() -> Iterator[os.DirEntry[str]]:
    with suppress(OSError), os.scandir(directory()) as entries:
        yield from entries


def _remove_oldest() -> None:
    """Leaves room for one more record. A running job's is always recent, and is written again anyway."""
    found = []
    for entry in _entries():
        with suppress(OSError):  # another job is doing the same
            facts = entry.stat(follow_symlinks=False)
            found.append((facts.st_mtime, facts.st_size, entry.path))
    total = _MAX_BYTES
    for count, (_, size, path) in enumerate(sorted(found, reverse=True), 2):
        total += size
        if count > _MAX_RECORDS or total > _MAX_TOTAL_BYTES:
            files.remove(path)


def _as_text(head: Fields, body: Fields) -> str:
    """The file's text, cut down until it is within its limit."""
    public = {head["program"], head["host"], *(rank["host"] for rank in body["ranks"])}
    values = {value: name for value, name in _private_values(os.environ).items() if value not in public}
    head, body = _redacted(head, values), _redacted(body, values)
    length = MAX_RANKS
    while len(text := f"{json.dumps(head)}\n{json.dumps(body)}\n") > _MAX_BYTES and length > 1:
        length //= 2
        cut = {name: _shortened(value, length) for name, value in body.items()}
        body = cut | {"attempts": _shortened(body["attempts"][-length:], length), "is_shortened": True}
    return text


def _shortened(value: Any, length: int) -> Any:
    """With at most `length` items in each list and in each long table."""
    if isinstance(value, list):
        return [_shortened(item, length) for item in value[:length]]
    if isinstance(value, dict):
        return {name: _shortened(item, length) for name, item in list(value.items())[: max(length, 64)]}
    return value[:_MAX_TEXT] if isinstance(value, str) else value


def _private_values(env: Mapping[str, str]) -> dict[str, str]:
    """The values that no record may quote, with their variables' names; the longest comes first.

    A short one, or a path, is too likely to be in a text for another reason, unless its name marks it as a secret.
    """
    found = {}
    for name, value in env.items():
        is_distinct = len(value) >= 8 and not value.startswith("/") and not _PUBLIC_NAME.match(name)
        if is_distinct or (len(value) >= 4 and _SECRET_NAME.search(name.upper())):
            found[value] = name
    return dict(sorted(found.items(), key=lambda pair: -len(pair[0])))


def _redacted(value: Any, private: Mapping[str, str], is_quoted: bool = False) -> Any:
    """An exception's message, or a health check's output, may quote a variable. Its name takes the value's place."""
    if isinstance(value, Mapping):
        return {name: _redacted(item, private, is_quoted or name in _TEXT_FIELDS) for name, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, private, is_quoted) for item in value]
    if isinstance(value, str) and is_quoted:
        for text, name in private.items():
            value = value.replace(text, f"${name}")
    return value
