"""Stacks that a rank cannot give itself: its own while it holds the GIL, and those of the processes that it waits for.

py-spy reads a process's memory from outside, and neither stops nor signals it.
"""

import os
import shutil
import sys
from collections.abc import Callable, Generator

from ..diagnosis import stacks
from ..system import processes
from ..system.commands import Commands, Outcome
from ..system.loop import Loop

_MAX_CHILDREN = 8  # of one process

_Walk = Generator[int, str, str]  # it yields a pid, is sent that process's stack, and returns the whole text


class StackReader:
    """Runs py-spy on one process after another. `done` gets what has been found by the deadline.

    `own` is the stack that the rank has given, if any.
    """

    def __init__(
        self, loop: Loop, commands: Commands, pid: int, own: str | None, deadline: float, done: Callable[[str], None]
    ) -> None:
        self._loop = loop
        self._commands = commands
        self._walk = _walk(pid, own)
        self._deadline = deadline
        self._done = done

    def start(self) -> None:
        self._advance(lambda: next(self._walk))

    def _advance(self, resume: Callable[[], int]) -> None:
        try:
            pid = resume()
            while self._loop.now >= self._deadline:
                pid = self._walk.send("")
        except StopIteration as finished:
            self._done(finished.value)
            return

        def dumped(outcome: Outcome) -> None:
            self._advance(lambda: self._walk.send(stacks.from_py_spy(outcome.output, pid)))

        command = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or "py-spy"
        argv = [command, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
        self._commands.start(argv, {**os.environ, "RUST_LOG": "off"}, self._deadline - self._loop.now, dumped)


def _walk(pid: int, own: str | None = None, tree: dict[int, processes.Stat] | None = None) -> _Walk:
    """A process's stack, followed by those of its stuck loader worker, or of the children that it waits for."""
    if own is None:
        own = stacks.after_fork((yield pid)) if processes.is_python(pid) else ""
    is_in_loader = stacks.is_in_loader(own)
    waits_for_child = stacks.waits_for_child(own) or processes.kernel_function(pid) == "do_wait"
    if own and not (is_in_loader or waits_for_child):
        return own
    tree = processes.descendants(pid) if tree is None else tree
    if is_in_loader:
        return stacks.with_worker(own, (yield from _busy_worker(pid, tree)))
    found = []
    children = [child for child, facts in tree.items() if facts.parent == pid and _may_do_work(child)]
    for child in children[:_MAX_CHILDREN]:
        found.append((yield from _walk(child, None, tree)))
    return stacks.with_children(own, found)


def _busy_worker(pid: int, tree: dict[int, processes.Stat]) -> _Walk:
    """The stack of the first worker that is making a batch. An idle one sits in `poll`, so those come last."""
    workers = [one for one in tree if processes.is_loader_worker(one) and pid in processes.lineage(one)]
    for worker in sorted(workers, key=lambda one: "poll" in processes.kernel_function(one)):
        if stack := stacks.of_busy_worker((yield worker)):
            return stack
    return ""


def _may_do_work(pid: int) -> bool:
    """False for the helpers of multiprocessing and of torch."""
    line = " ".join(processes.command_line(pid))
    return not (processes.is_loader_worker(pid) or "resource_tracker" in line or "compile_worker" in line)
