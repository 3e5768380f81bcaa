"""One rank's process, as its supervisor sees it. `wait4` decides how it ended; boot's messages add detail."""

import errno
import os
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from io import FileIO

from ..diagnosis import stacks, stalls
from ..options import Options
from ..protocol import messages as m
from ..protocol.connection import Connection
from ..system import processes
from ..system.commands import Commands
from ..system.loop import Loop
from .memory import OomWatch
from .observer import Observer
from .spawn import Process

_DUMP_WAIT = 0.5  # seconds for the rest of a crash dump
_MAX_DUMP = 1 << 21  # faulthandler writes up to 100 frames for each of 100 threads
_SHUTDOWN = 30.0  # seconds after the program's end that count toward no stall
_KILLED_CHILD = re.compile("killed by signal: Killed|exited unexpectedly|signal SIGKILL|SIGKILL: 9|terminated abruptly")


class Rank:
    """Signals the process, and listens to boot in it. `send` gets the messages that others must act on."""

    def __init__(
        self,
        loop: Loop,
        commands: Commands,
        oom: OomWatch,
        options: Options,
        number: int,
        send: Callable[[m.Message], None],
    ) -> None:
        self.number = number
        self.observer = Observer(loop, commands, number, lambda: self.python_pid, self.tell)
        self.pid: int | None = None  # None until it is spawned
        self.phase = m.PhaseChanged(number, "python")
        self.end: m.End | None = None  # known before the exit, where boot or a crash dump tells
        self._loop = loop
        self._oom = oom
        self._options = options
        self._send = send
        self._connection: Connection | None = None
        self._untold: list[m.Message] = []  # what has come for it before it was spawned
        self._python: int | None = None  # its Python, where a command in between, such as `conda run`, has started it
        self._has_exited = False
        self._forced_exit_code: int | None = None  # what a SIGKILL of ours stands for
        self._is_using_mpi = False  # between MPI_Init and MPI_Finalize
        self._dumps: FileIO | None = None
        self._dump = ""
        self._is_overdue = False  # an NCCL collective is at its timeout
        self._store_pipe: int | None = None  # while it is open, the rank keeps its store up
        self._may_keep_store = True
        self._boots = True
        self._has_reached_program = False

    @property
    def python_pid(self) -> int:
        """The process that runs the program. It is the one that was spawned, unless a command stands in between."""
        assert self.pid
        if self._python and self.pid in processes.lineage(self._python):
            return self._python
        return self.pid

    def is_in_own_process_group(self) -> bool:
        """Whether it is still in the supervisor's."""
        facts = processes.stat(self.pid) if self.pid else None
        return facts is not None and facts.group == os.getpgrp()

    def attach(self, process: Process, boots: bool, closed: Callable[[], object]) -> None:
        """Follows the process that has been spawned. `closed` is called if boot's connection ends."""

        def lost(_: OSError) -> None:
            self.observer.can_answer = False
            closed()

        self.pid, self._boots = process.pid, boots
        self._connection = Connection(self._loop, process.channel, self._received, lost)
        os.set_blocking(process.dumps, False)
        self._dumps = FileIO(process.dumps)
        self._loop.on_readable(self._dumps, self._read_dump)
        for message in self._untold:
            self.tell(message)
        if not boots:
            self._received(m.PhaseChanged(self.number, "program"))

    def fail_to_start(self, error: OSError) -> None:
        limit = "-n" if error.errno == errno.EMFILE else "-u"
        self._has_exited = True
        self.report(m.End("problem", 1, f"cannot start it ({error.strerror}).\nfix: raise ulimit {limit}"))

    def tell(self, message: m.Message) -> None:
        """Sends a message to boot."""
        if self._connection:
            self._connection.send(message)
        else:
            self._untold.append(message)

    def signal(self, number: int) -> None:
        if self.pid and not self._has_exited:
            with suppress(ProcessLookupError):
                os.kill(self.pid if number == signal.SIGKILL else self.python_pid, number)

    def abandon(self) -> None:
        """Kills a rank that waits in MPI_Finalize in vain. Its program has ended well, so its status is 0."""
        self._kill_as(0)

    def abort(self, status: int) -> None:
        """Ends a rank that has called MPI_Abort. MPICH leaves that to its launcher, and returns to the program."""
        status = status % 256 or 1
        if self._connection:
            self._connection.read()
        self.report(m.End("exit", status, "It called MPI_Abort.", aborted=True))
        self._kill_as(status)

    def report(self, end: m.End) -> None:
        """Notes how the rank has ended, and passes that on."""
        self._note_end(end)
        self._send(m.RankEnded(self.number, end))

    def exited(self, exit_code: int, peak_memory: int) -> int | None:
        """Takes what `wait4` says. Returns the rank's exit code, or None if its Python runs on."""
        assert self._connection
        self._connection.read()
        self._read_dump()
        if self._python and self._python != self.pid:
            python = processes.stat(self._python)
            if python and python.parent == os.getpid():  # the command in between has died, and the program may save
                self.pid = self._python
                return None
            exit_code = self._pythons_exit_code(exit_code)
        if self._forced_exit_code is not None:
            exit_code = self._forced_exit_code
        self._has_exited = True
        self.observer.stop()
        last = self.observer.latest()
        self._send(last if exit_code else replace(last, stack=""))
        self._send(m.Usage(self.number, peak_memory, self.observer.waits))
        end = self._end_for(exit_code, peak_memory)
        if not self.end or self.end.status != end.status:
            self.report(end)
        self.disconnect()
        return exit_code

    def disconnect(self) -> None:
        if self._connection and self._dumps:
            self._connection.close()
            self._loop.drop(self._dumps)
        self.release_store(for_good=True)

    def release_store(self, for_good: bool) -> None:
        """Lets rank 0 close its store, and exit if it only waits for that. `for_good` also covers any later store."""
        if self._store_pipe is not None:
            os.close(self._store_pipe)
            self._store_pipe = None
            self.tell(m.StoreUnused())  # wakes the rank's monitor, which then finds the pipe closed
        if for_good:
            self._may_keep_store = False

    def _kill_as(self, exit_code: int) -> None:
        if not self._has_exited:
            self._forced_exit_code = exit_code
            with suppress(ProcessLookupError):
                os.kill(self.python_pid, signal.SIGKILL)

    def _pythons_exit_code(self, commands_exit_code: int) -> int:
        """For a Python behind another command. gdb exits with 0, and conda has its own status for a signal."""
        if crash := stacks.crash_signal(self._dump):
            return -crash
        return self.end.status if self.end and self.end.status else commands_exit_code

    def _end_for(self, exit_code: int, peak_memory: int) -> m.End:
        if exit_code < 0:
            end = self._death_by(-exit_code)
            if exit_code == -signal.SIGKILL and (limit := self._oom.explain()):
                return replace(end, out_of_memory=f"its peak was {peak_memory >> 20} MiB, and {limit}")
            return end
        if self.phase.name == "mpi" and self.phase.hint:  # an MPI library that gives up may do so with any status
            return m.End("exit", exit_code or 1)
        # Boot reports every exit that Python makes. With MPI up, any other is most likely MPI_Abort's.
        end = m.End("exit", exit_code, aborted=exit_code != 0 and self._is_using_mpi and not self.end)
        return end if self.end else self._explained(end)

    def _explained(self, end: m.End) -> m.End:
        """An exit or an exception, with what only the supervisor knows of it."""
        has_lost_a_child = end.status == 128 + signal.SIGKILL or _KILLED_CHILD.search(end.detail)
        if end.status and has_lost_a_child:
            end = replace(end, out_of_memory=self._oom.explain())
        is_early = end.kind == "exception" and not stalls.is_training(self.observer.latest())
        return replace(end, is_early=is_early, is_scripts=bool(end.status) and not self._boots)

    def _death_by(self, number: int) -> m.End:
        detail = stacks.frames(self._dump) if stacks.crash_signal(self._dump) else ""
        is_watchdogs = number == signal.SIGABRT and self._is_overdue  # NCCL's answer to a timeout
        return m.End("signal", 128 + number, detail, timed_out=is_watchdogs, stack=detail)

    def _note_end(self, end: m.End) -> None:
        self.end = end
        self.observer.can_answer = False
        if not end.status:
            self.observer.excuse(_SHUTDOWN)

    def _received(self, message: m.Message) -> None:
        """Takes a message from boot. Those that concern only this object stop here."""
        if self._options.independent and hasattr(message, "rank"):  # boot takes itself for rank 0
            message = replace(message, **{"rank": self.number})
        match message:
            case m.Snapshot():
                self.observer.note_snapshot(message)
            case m.Loading(seconds):
                self.observer.excuse(seconds)
            case m.Waits():
                self.observer.note_waits(message)
            case m.Monitoring():
                self.observer.can_answer = not self.end
            case m.Forked(pid):
                self._python = pid
            case m.RankEnded(_, end):
                if end.kind != "unwatched":
                    self.tell(m.EndHeard())
                message = replace(message, end=self._explained(end))
                self._note_end(message.end)
                self._send(message)
            case _:
                self._note(message)
                self._send(message)

    def _note(self, message: m.Message) -> None:
        """Keeps what this object needs of a message that goes on to others."""
        assert self._connection
        match message:
            case m.MpiStarted():  # the descriptor that came with it stays open, as boot/mpi/world.py asks
                self._is_using_mpi = True
            case m.Finalizing():
                self._is_using_mpi = False
            case m.HostsStore():
                self.release_store(for_good=False)
                self._store_pipe = self._connection.channel.take_fds()[-1]
                if not self._may_keep_store:
                    self.release_store(for_good=True)
            case m.Overdue(_, groups):
                self._is_overdue = bool(groups)
            case m.PhaseChanged():
                if message.name == "program" and not self._has_reached_program:
                    self._has_reached_program = True
                    self.observer.start(self._options.progress_interval, is_script=not self._boots)
                self.phase = message

    def _read_dump(self) -> None:
        if not self._dumps or self._dumps.closed:
            return
        data = self._dumps.read(_MAX_DUMP)
        if data == b"":
            self._loop.drop(self._dumps)
        elif data:
            self._dump = (self._dump + data.decode(errors="replace"))[-_MAX_DUMP:]
            is_complete = "Extension modules" in self._dump
            self._loop.after(0 if is_complete else _DUMP_WAIT, self._report_crash)

    def _report_crash(self) -> None:
        """Reports a crash before the exit, since a core dump can take minutes."""
        number = stacks.crash_signal(self._dump)
        if number and not self._has_exited and not (self.end and self.end.status):
            self.report(self._death_by(number))
