"""Python stacks, as faulthandler and py-spy write them, and as people read them."""

import json
import os
import re
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ..protocol.messages import Snapshot
from ..system.ranges import name_ranks
from .records import RankRecord

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_CRASHES = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Floating": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
}


def crash_signal(dump: str) -> int | None:
    """The signal for which faulthandler has written this dump, if it is a crash's."""
    return next((number for text, number in _CRASHES.items() if f"Fatal Python error: {text}" in dump), None)


def frames(dump: str) -> str:
    """The last stack in a dump, innermost call last as in a traceback, without the wrapper's own frames."""
    python = dump.partition("C stack trace (most recent call first):")[0]  # from Python 3.14 on
    last = python.rpartition("(most recent call first):")[2]
    lines = re.findall(r'(?m)^  (File ".*)$', last)
    return "\n".join(line for line in reversed(lines) if not line.startswith(f'File "{_PACKAGE}{os.sep}'))


def from_py_spy(output: bytes, pid: int) -> str:
    """The main thread's stack in the output of `py-spy dump --json`, in the same form. Empty if it has none."""
    with suppress(ValueError, LookupError, TypeError):
        threads = json.loads(output)
        # Under --nonblocking the system's ids may be missing. Python lists its oldest thread last.
        main = next((one for one in threads if one["os_thread_id"] == pid), threads[-1])
        calls = [call for call in reversed(main["frames"]) if not call["filename"].startswith(_PACKAGE + os.sep)]
        return "\n".join(f'File "{call["filename"]}", line {call["line"]} in {call["name"]}' for call in calls)
    return ""


def of_living(ranks: Iterable[RankRecord], snapshots: Mapping[int, Snapshot]) -> str:
    """The merged stacks of all ranks that have not ended."""
    living = (record.rank for record in ranks if not record.end)
    return merge({rank: snapshots[rank].stack if rank in snapshots else "" for rank in living})


def merge(stacks: Mapping[int, str]) -> str:
    """A headline, and then each stack once. The rarest comes first: that is where a stuck job is held up."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(stacks):
        groups.setdefault(stacks[rank], []).append(rank)
    # Between groups of one size, the one that waits in torch.distributed is not the cause.
    order = sorted(groups, key=lambda stack: (len(groups[stack]), "distributed" in stack.rpartition("\n")[2]))
    headline, body = [], []
    for stack in order:
        who = name_ranks(groups[stack])
        verb = "are" if len(groups[stack]) > 1 else "is"
        if stack:
            headline.append(f"{who} {verb} in {stack.rpartition(' in ')[2]}")
            body += [f"{who}:", *(f"  {line}" for line in stack.splitlines())]
        else:
            headline.append(f"{who} gave no stack")
    return "\n".join(["; ".join(headline), *body])
