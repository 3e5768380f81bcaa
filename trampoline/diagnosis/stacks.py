"""Python stacks, as faulthandler and py-spy write them, and as people read them.

A stack is text with one call on each line, the innermost last. After a line in brackets come another process's calls.
"""

import functools
import json
import os
import re
import signal
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from ..protocol.messages import Snapshot
from ..system.ranges import name_ranks
from .records import RankRecord

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_WORKER, _CHILD = "[in its loader worker]", "[in a child process]"
_FRAME = re.compile(r'File "(.*)", line (\w+) in (.*)')
_LIBRARY = re.compile(r"(site|dist)-packages/|/lib/python3[\d.t]*/|^<frozen")
_IN_LOADER = re.compile(r'/torch/utils/data/dataloader\.py", line \w+ in __(next|iter)__')
_WAITS_FOR_CHILD = re.compile(r'/(multiprocessing/(process|pool|spawn|context)|subprocess|futures/_base)\.py"')
_START_OF_CHILD = re.compile(r'(?s).*/multiprocessing/process\.py", line \w+ in _bootstrap\n[^\n]*\n')
_MAX_GROUPS = 16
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
    """The stack of the thread that has crashed, without the wrapper's own frames.

    For one that runs no Python, such as gloo's, it is the main thread's, which comes last in a dump.
    """
    python = dump.partition("C stack trace (most recent call first):")[0]  # from Python 3.14 on
    threads = [text for text in re.split(r"(?m)^(?=Thread 0x|Current thread 0x)", python) if '  File "' in text]
    chosen = next((text for text in threads if text.startswith("Current")), threads[-1] if threads else "")
    lines = re.findall(r'(?m)^  (File ".*)$', chosen)
    return "\n".join(line for line in reversed(lines) if not line.startswith(f'File "{_PACKAGE}{os.sep}'))


def from_py_spy(output: str, pid: int) -> str:
    """The main thread's stack in the output of `py-spy dump --json`, in the same form. Empty if it has none."""
    with suppress(ValueError, LookupError, TypeError):
        threads = json.loads(output)
        # Under --nonblocking the system's ids may be missing. Python lists its oldest thread last.
        main = next((one for one in threads if one["os_thread_id"] == pid), threads[-1])
        calls = [call for call in reversed(main["frames"]) if not call["filename"].startswith(_PACKAGE + os.sep)]
        places = ((call["filename"], call["line"], call["name"].rpartition(".")[2]) for call in calls)  # no class
        return "\n".join(f'File "{path}", line {line} in {function}' for path, line, function in places)
    return ""


def is_in_loader(stack: str) -> bool:
    return bool(_IN_LOADER.search(stack))


def waits_for_child(stack: str) -> bool:
    """Whether the program's own innermost call is one that joins or reads from another process."""
    frames = _FRAME.findall(stack)
    own = max((index for index, (path, _, _) in enumerate(frames) if not _LIBRARY.search(path)), default=-1)
    return any(_WAITS_FOR_CHILD.search(f'{path}"') for path, _, _ in frames[own + 1 :])


def after_fork(stack: str) -> str:
    """Without the calls that a child of multiprocessing's has from its parent, or needs to start."""
    return _START_OF_CHILD.sub("", stack)


def of_busy_worker(stack: str) -> str:
    """What a loader's worker is doing. Empty if it waits for its next order."""
    calls = stack.partition(" in _worker_loop\n")[2]
    return "" if '/multiprocessing/queues.py"' in calls.partition("\n")[0] else calls


def with_worker(own: str, worker: str) -> str:
    return f"{own}\n{_WORKER}\n{worker}" if worker else own


def worker_of(stack: str) -> str:
    """The part that `with_worker` has added."""
    return stack.partition(f"{_WORKER}\n")[2].partition("\n[")[0]


def with_children(own: str, children: Sequence[str]) -> str:
    """Each distinct stack once. One that waits in torch.distributed is not the cause, so it comes first."""
    distinct = sorted(dict.fromkeys(filter(None, children)), key=lambda stack: not _is_in_distributed(stack))
    return f"\n{_CHILD}\n".join(filter(None, [own, *distinct]))


@functools.lru_cache(256)
def where(stack: str) -> str:
    """The program's own innermost line, and the library function that it has called: "train.py:7 in step > wait"."""
    frames = _FRAME.findall(stack)
    if not frames:
        return ""
    path, line, function = next((frame for frame in reversed(frames) if not _LIBRARY.search(frame[0])), frames[-1])
    place = f"{os.path.basename(path)}:{line} in {function}"
    if frames[-1] != (path, line, function):
        place += f" > {frames[-1][2]}"
    if _WORKER in stack:
        place += " (in a loader worker)"
    elif _CHILD in stack:
        place += " (in a child process)"
    return f"waiting for data: {place}" if is_in_loader(stack) else place


def of_living(ranks: Iterable[RankRecord], snapshots: Mapping[int, Snapshot]) -> str:
    """A headline that says where the ranks are that have not ended, and then their merged stacks."""
    living = {record.rank: snapshots.get(record.rank) for record in ranks if not record.end}
    stacks = {rank: snapshot.stack if snapshot else "" for rank, snapshot in living.items()}
    stopped = {rank for rank, snapshot in living.items() if snapshot and snapshot.state == "stopped"}
    headline = [f"{name_ranks(stopped)} {_verb(stopped)} stopped"] if stopped else []
    groups = _by_rarity({rank: stack for rank, stack in stacks.items() if rank not in stopped})
    for stack, group in groups[:_MAX_GROUPS]:
        doing = "waiting for data in" if is_in_loader(stack) else "in"
        place = f"{_verb(group)} {doing} {stack.rpartition(' in ')[2]}" if stack else "gave no stack"
        headline.append(f"{name_ranks(group)} {place}")
    return "\n".join(filter(None, ["; ".join(headline), merge(stacks)]))


def merge(stacks: Mapping[int, str]) -> str:
    """Each stack once, with its ranks."""
    return "\n".join(block(name_ranks(group), stack) for stack, group in _by_rarity(stacks) if stack)


def block(who: str, stack: str) -> str:
    return "\n".join([f"{who}:", *(f"  {line}" for line in stack.splitlines())])


def _by_rarity(stacks: Mapping[int, str]) -> list[tuple[str, list[int]]]:
    """The rarest comes first: that is where a stuck job is held up. Among equals, one that waits for others is not."""
    groups: dict[str, list[int]] = {}
    for rank in sorted(stacks):
        groups.setdefault(stacks[rank], []).append(rank)
    return sorted(groups.items(), key=lambda pair: (len(pair[1]), _is_in_distributed(pair[0])))


def _is_in_distributed(stack: str) -> bool:
    return "distributed" in stack.rpartition("\n")[2]


def _verb(ranks: Collection[int]) -> str:
    return "are" if len(ranks) > 1 else "is"
