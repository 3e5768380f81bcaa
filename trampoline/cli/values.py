"""Reading option values as people type them."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import click

from ..launchers import job_names
from ..options import MAX_NPROC, MAX_RANKS
from ..system.signals import SCHEDULER_SIGNALS

MAX_SECONDS = 2_000_000  # the kernel counts a connection's timeout in 31 bits of milliseconds
MAX_BYTES = 1 << 36
MAX_TEXT = 1024

_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:e\d)?"
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


class Value(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A type of value. `read` gets the text, usually stripped, and raises ValueError with what it expects."""

    def __init__(
        self, name: str, read: Callable[[str], Any], keeps_space: bool = False, names: Collection[str] = ()
    ) -> None:
        self.name = name
        self.read = read
        self.names = names  # the usual values, for the shell to complete
        self._keeps_space = keeps_space

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            if not 0 < len(value.strip()) <= MAX_TEXT:
                raise ValueError(f"1 to {MAX_TEXT} characters")
            return self.read(value if self._keeps_space else value.strip())
        except ValueError as error:
            self.fail(f"{value[:80]!r} is not {error}.", param, ctx)

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if self.name in ("path", "command"):
            return [CompletionItem(incomplete, type="file")]
        return [CompletionItem(name) for name in self.names if name.startswith(incomplete)]


def seconds(zero: bool = False, off: float | None = None) -> Value:
    """A time. `off` is the value for "off" and its like, if the limit is one that can be turned off."""

    def read(text: str) -> float:
        if off is not None and text.lower() in ("off", "never", "none", "no", "false"):
            return off
        value = _duration(re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text.lower()))
        if value is None or not (zero or value) or value > MAX_SECONDS:
            examples = "90, 5m, 1h30m or 1:30:00" + ("" if off is None else ", or off")
            raise ValueError(f"a time {'from' if zero else 'above'} 0, up to {MAX_SECONDS} s, such as {examples}")
        return value

    return Value("time", read)


def _duration(text: str) -> float | None:
    """The seconds in a time. A bare number is seconds, and colons are Slurm's: M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if slurm := re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        parts = [float(part) for part in re.split("[-:]", text)]
        units = "dhms" if slurm[1] else "hms"[-len(parts) :]
        return sum(part * _UNITS[unit] for part, unit in zip(parts, units, strict=False))
    term = rf"({_NUMBER})(days?|d|hours?|hrs?|h|minutes?|mins?|m|seconds?|secs?|s)"
    if re.fullmatch(f"({term})+", text):
        return sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(term, text))
    return None


def count(low: int, high: int) -> Value:
    def read(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ValueError(f"a whole number from {low} to {high}")
        return int(text)

    return Value("n", read)


def choice(names: Collection[str], aliases: Mapping[str, str] | None = None) -> Value:
    """One of the names. Letter case, spaces, hyphens and underscores do not count: "Open MPI" is openmpi."""
    known = {re.sub("[_-]", "", name): name for name in names} | dict(aliases or {})

    def read(text: str) -> str:
        if name := known.get(re.sub(r"[\s_-]", "", text.lower())):
            return name
        raise ValueError(f"one of {', '.join(names)}; the nearest is {nearest(text.lower(), names)}")

    return Value("name", read, names=names)


def nearest(word: str, known: Collection[str]) -> str:
    """The known word that a misspelled one is most like."""
    from difflib import get_close_matches

    return get_close_matches(word, known, 1, cutoff=0)[0]


def several(one: Value, separator: str = r"[\s,]+") -> Value:
    """A list of such values, with commas or spaces between them."""
    return Value(
        f"{one.name},...",
        lambda text: [one.read(part) for part in re.split(separator, text) if part] or one.read(text),
    )


def _matching(pattern: str, expected: str, tidy: Callable[[str], str] = str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, tidy(text)):
            raise ValueError(expected)
        return tidy(text)

    return read


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]?)(?:i?b)?", _squeezed(text))
    size = int(float(match[1]) * 1024 ** " kmg".index(match[2] or " ")) if match else 0
    if not 0 < size <= MAX_BYTES:
        raise ValueError("a size from 1 byte to 64G, such as 8, 64K or 1m")
    return size


def _pairs(text: str) -> dict[str, str]:
    pairs = [item.partition("=") for item in re.split("[,;]", text) if item.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError("a list of KEY=VALUE")
    return {key.strip().lower(): value.strip() for key, _, value in pairs}


def _nnodes(text: str) -> tuple[int | None, int]:
    """The ends of a range. One number has no lower end."""
    *low, high = (count(1, MAX_RANKS).read(part) for part in _squeezed(text).split(":", 1))
    if low and low[0] > high:
        raise ValueError("a range MIN:MAX with the smaller number first")
    return (low[0] if low else None), high


def _save_signal(text: str) -> tuple[int, float | None]:
    """The signal's number, and the time if there is one."""
    name, at, time = (part.strip() for part in text.upper().partition("@"))
    for number in SCHEDULER_SIGNALS:
        if name.removeprefix("SIG") in (number.name.removeprefix("SIG"), str(number.value)):
            return number.value, seconds().read(time) if at else None
    names = ", ".join(sorted(number.name.removeprefix("SIG") for number in SCHEDULER_SIGNALS))
    raise ValueError(f"SIGNAL@TIME, such as USR1@5m, with one of {names}")


def _nproc(text: str) -> str:
    kinds = ("gpu", "xpu", "cpu", "auto")
    if text.lower() in kinds or (text.isdecimal() and 0 < int(text) <= MAX_NPROC):
        return text.lower()
    raise ValueError(f"a number from 1 to {MAX_NPROC}, or one of {', '.join(kinds)}")


def _streams(text: str) -> dict[str, int]:
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", _squeezed(text)):
        raise ValueError("0, 1 (standard output), 2 (standard error) or 3 (both), or a list such as 0:3,1:2")
    pairs = (item.rpartition(":") for item in _squeezed(text).split(","))
    return {str(int(rank)) if rank else "*": int(streams) for rank, _, streams in pairs if streams != "0"}


def _ranks(text: str) -> str:
    tidy = re.sub(r"[\s,]+", ",", re.sub(r"\s*-\s*", "-", text)).strip(",")
    spans = [re.fullmatch(r"(\d+)(?:-(\d+))?", item) for item in tidy.split(",")]
    if not all(span and int(span[1]) <= int(span[2] or span[1]) < MAX_RANKS for span in spans):
        raise ValueError("a list of ranks, such as 0-1,8")
    return tidy


def _words(text: str) -> list[str]:
    import shlex

    try:
        return shlex.split(text)
    except ValueError:
        raise ValueError("a command whose quotes are closed") from None


WORDS = Value("command", _words)
ARGUMENTS = Value("text", _words)
NNODES = Value("n|min:max", _nnodes)
SAVE_SIGNAL = Value("signal@time", _save_signal)
NPROC = Value("n|gpu|cpu|auto", _nproc, names=("gpu", "cpu", "auto"))
STREAMS = Value("0-3", _streams)
RANKS = Value("ranks", _ranks)
TEXT = Value("text", str)
PREFIX = Value("text", str, keeps_space=True)
PATH = Value("path", lambda text: os.path.abspath(os.path.expanduser(text)))
JOB_PATH = Value("path", lambda text: PATH.read(job_names.expand(text, os.environ)))
SIZE = Value("size", _size)
PAIRS = Value("key=value,...", _pairs)
MODULE = Value("module", _matching(r"(?!\d)\w+(\.\w+)*", "the name of a module, such as package.plugin"))
RENDEZVOUS = Value("name", _matching(r"[\w.-]+", "the name of a rendezvous", _squeezed))
BACKENDS = ("gloo", "nccl", "xccl", "mpi", "ucc", "smddp", "ccl")  # a plug-in may add any other
BACKEND = Value(
    "name",
    _matching(r"[\w-]+|\w+:[\w-]+(,\w+:[\w-]+)*", "a backend's name, or a map such as cpu:gloo,cuda:nccl", _squeezed),
    names=BACKENDS,
)
