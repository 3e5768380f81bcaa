"""Commands that only prepare a process for the command that follows them. One row each."""

import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Prefix:
    """One command's grammar. Each text field lists words, separated by spaces."""

    words: str
    valued: str = ""  # its options that take the next word
    operands: int = 0  # words between its options and the command
    forks: bool = False  # it stays as the command's parent, and may close descriptors and change PATH
    opaque: str = ""  # options after which the command gets no environment, or is not there


_CONDA = "-n --name -p --prefix --cwd -r --root-prefix -e --env"
_UV = """
    -p --python -w --with --with-editable --with-requirements --extra --no-extra --group --no-group --only-group
    --env-file --package --project --directory --config-file --cache-dir --index --default-index -i --index-url
    --extra-index-url -f --find-links --index-strategy --link-mode --color --exclude-newer --python-platform
"""
_NUMACTL = "-N --cpunodebind -m --membind -C --physcpubind -i --interleave -p --preferred -P --preferred-many"

PREFIXES = (
    Prefix("env", "-u --unset -C --chdir", opaque="- -i --ignore-environment -S --split-string"),
    Prefix("numactl", _NUMACTL, opaque="-s --show -H --hardware"),
    Prefix("taskset", operands=1, opaque="-p --pid"),
    Prefix("nice", "-n --adjustment"),
    Prefix("uv run", _UV, forks=True, opaque="-s --script --gui-script"),
    Prefix("pixi run", "-e --environment -m --manifest-path --color", forks=True, opaque="--clean-env"),
    Prefix("poetry run", forks=True),
    *(Prefix(f"{name} run", _CONDA, forks=True, opaque="--clean-env") for name in ("conda", "mamba", "micromamba")),
)


def split(argv: Sequence[str]) -> tuple[list[str], list[str], bool]:
    """The prefixes' words, the command after them, and whether one of them forks."""
    for row in PREFIXES:
        start = len(row.words.split())
        if [os.path.basename(argv[0]), *argv[1:start]] == row.words.split() and (end := _end(row, argv, start)):
            inner, command, forks = split(argv[end:])
            if row.words == "uv run" and _uv_adds_python(argv[end - 1], command[0]):
                if argv[end - 1] in ("-m", "--module"):
                    return list(argv[: end - 1]), ["python", "-m", *command], True
                return list(argv[:end]), ["python", *command], True
            return [*argv[:end], *inner], command, forks or row.forks
    return [], list(argv), False


def _end(row: Prefix, argv: Sequence[str], index: int) -> int | None:
    """Where the command starts. None after a bare `env`, which is how a user asks for the variables alone."""
    start, operands = index, row.operands
    while index < len(argv) and argv[index] not in row.opaque.split():
        word = argv[index]
        if not (word.startswith("-") or (row.words == "env" and "=" in word)):
            if not operands:
                return index if row.words != "env" or index > start else None
            operands -= 1
        index += 2 if word in row.valued.split() else 1
    return None


def _uv_adds_python(before: str, name: str) -> bool:
    """Whether `uv run NAME` is the same as `uv run python NAME`. It is not for a script that lists dependencies."""
    if name.endswith(".py") and os.path.isfile(name):
        with open(name, "rb") as script:
            return b"# /// script" not in script.read()
    return before in ("-m", "--module")
