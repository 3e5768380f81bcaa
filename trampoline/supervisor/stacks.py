"""Python stacks, as faulthandler writes them and as people read them."""

import os
import re
import signal
from collections.abc import Mapping

from ..ranges import name_ranks

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


def crash_signal(dump: str) -> int | None:
    return next((number for text, number in _CRASHES.items() if f"Fatal Python error: {text}" in dump), None)


def frames(dump: str) -> str:
    """The last stack in a dump, innermost call last as in a traceback, without the wrapper's own frames."""
    python = dump.partition("C stack trace (most recent call first):")[0]  # from Python 3.14 on
    last = python.rpartition("(most recent call first):")[2]
    lines = re.findall(r'(?m)^  (File ".*)$', last)
    return "\n".join(line for line in reversed(lines) if not line.startswith(f'File "{_PACKAGE}{os.sep}'))


def merge(stacks: Mapping[int, str]) -> str:
    """Equal stacks once, and the rarest first: that is where a stuck job is held up."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(stacks):
        groups.setdefault(stacks[rank], []).append(rank)
    # Between groups of one size, the one that waits in torch.distributed is not the cause.
    order = sorted(groups, key=lambda stack: (len(groups[stack]), "distributed" in stack.rpartition("\n")[2]))
    headline, body = [], []
    for stack in order:
        who = name_ranks(groups[stack])
        verb = "are" if len(groups[stack]) > 1 else "is"
        headline.append(f"{who} {verb} in {stack.rpartition(' in ')[2]}" if stack else f"{who} gave no stack")
        body += [f"{who}:", *(f"  {line}" for line in stack.splitlines())] if stack else []
    return "\n".join(["; ".join(headline), *body])
