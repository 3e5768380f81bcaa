"""Python's own command line, split into the interpreter's flags and the program."""

from collections.abc import Sequence
from dataclasses import dataclass

_PLAIN_FLAGS = "bBdEiIOPqRsStuvx"


@dataclass(frozen=True)
class PythonArgs:
    flags: tuple[str, ...]  # one flag each, with its value: ("-u", "-W", "error")
    kind: str  # "script", "module", "code" or "stdin"
    target: str  # for "stdin", "-" or ""
    args: tuple[str, ...]


def parse(words: Sequence[str]) -> PythonArgs | None:
    """Splits the words after `python`. None where it would run no program, as after `--version` or a bad flag."""
    flags: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word == "--check-hash-based-pycs" and rest:
            flags += [word, rest.pop(0)]
            continue
        letters = word[1:].lstrip(_PLAIN_FLAGS)  # "-uBmhttp.server" leaves "mhttp.server"
        flags += [f"-{letter}" for letter in word[1 : len(word) - len(letters)]]
        if not letters:
            continue
        if letters[0] not in "cmWX" or not (letters[1:] or rest):
            return None
        value = letters[1:] or rest.pop(0)
        if letters[0] in "cm":
            return PythonArgs(tuple(flags), "code" if letters[0] == "c" else "module", value, tuple(rest))
        flags += [f"-{letters[0]}", value]
    kind = "script" if rest and rest[0] != "-" else "stdin"
    return PythonArgs(tuple(flags), kind, rest[0] if rest else "", tuple(rest[1:]))
