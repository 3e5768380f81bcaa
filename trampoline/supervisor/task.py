"""The supervisor: the launcher's task, which stays as the parent of its rank."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from .. import linux
from ..errors import LaunchError, log
from ..ipc import messages as m
from ..ipc.channel import Channel
from ..ipc.loop import Loop
from ..launchers.identity import Identity
from ..rendezvous.client import Aborted
from ..rendezvous.join import Joined
from . import spawn, summary
from .coordinator import Coordinator
from .rank import Rank
from .report import Report
from .signals import Signals
from .state import SCHEDULER_SIGNALS
from .uplink import Uplink

_SHUTDOWN = 3.0  # seconds for the interpreter's shutdown, which comes between Finalizing and MPI_Finalize

# Joins the rendezvous once MPI has carried the coordinator's endpoint.
LateJoin = Callable[[m.Endpoint], tuple[Joined, m.Plan]]


class Supervisor:
    def __init__(self, identity: Identity, spec: spawn.RankSpec, report: Report, join: Joined | LateJoin) -> None:
        self._identity, self._spec, self._report, self._join = identity, spec, report, join
        self._options, self._watched = spec.config.options, spec.config.watched
        self._loop = Loop()
        self._uplink = Uplink(self._loop, identity, self._options, report, self._from_coordinator)
        self._signals = Signals(self._loop, self._signalled, self._forward)
        self._ranks: list[Rank] = []
        self._told: dict[type[m.Message], m.Message] = {m.Idle: m.Idle(False)}
        self._stop: m.Stop | None = None
        self._release: m.Release | None = None
        self._terminated: set[int] = set()  # processes that have had their SIGTERM
        self._term_until = 0.0  # the end of the window of a SIGTERM from outside

    def run(self) -> NoReturn:
        """Fork the rank, and exit as the job does. Raises BlockingIOError if there is no room for a process."""
        mask = self._signals.catch()
        linux.become_subreaper()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
        spec, channel, dumps = spawn.connect(self._spec)
        try:
            pid = spawn.fork(spec, mask)
        except BlockingIOError:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        self._signals.start_witness()
        self._follow(spec, pid, channel, dumps)
        self._exit()

    def follow_start_up(self, spec: spawn.RankSpec, pid: int, channel: Channel, dumps: int) -> None:
        """Supervise a rank that is not this process's child, until it reaches the program."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._follow(spec, pid, channel, dumps)

    def _follow(self, spec: spawn.RankSpec, pid: int, channel: Channel, dumps: int) -> None:
        spawn.close_boots_ends(spec)
        rank = Rank(self._loop, spec.config.rank, pid, self._from_rank)
        self._ranks.append(rank)
        rank.listen(channel, dumps, partial(self._disconnected, rank))
        if isinstance(self._join, Joined):
            self._connect(self._join)
        else:
            self._loop.after(self._options.init_timeout, self._give_up_on_mpi)
        if not spec.boots:
            rank.phase = m.PhaseChanged(rank.number, "program")
            self._from_rank(rank.phase)
        if self._options.stall_timeout:
            self._tick(self._options.stall_timeout)
        while True:
            try:
                return self._loop.run()
            except Exception:  # this process's exit would kill the rank
                import traceback

                log(f"internal error in the supervisor; the job goes on.\n{traceback.format_exc()}")

    def _connect(self, joined: Joined) -> None:
        if joined.members:
            coordinator = Coordinator(
                self._loop, self._options, self._report, joined.members, self._uplink.cancel_at_exit
            )
            coordinator.start(self._watched)
        self._uplink.connect(joined)

    def _living(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.is_alive]

    # Events.

    def _signalled(self, number: int, sender: int) -> bool:
        """Whether the signal is for the ranks. What they send themselves is not, and is not the scheduler's."""
        if number == signal.SIGCHLD:
            self._loop.after(0, self._reap)  # after any other signal that is pending
            return False
        if any(rank.pid == sender for rank in self._ranks) or os.getpid() in linux.lineage(sender):
            return False
        if number == signal.SIGURG:
            self._uplink.send(m.StacksWanted())
            return False
        if number in SCHEDULER_SIGNALS:
            self._uplink.window_end = self._loop.now + self._options.signal_window
            self._loop.at(self._uplink.window_end, lambda: None)  # keeps the loop's clock running
            self._term_until = self._uplink.window_end if number == signal.SIGTERM else self._term_until
            self._uplink.send(m.Signalled(signal.Signals(number).name))
        return True

    def _forward(self, number: int, witnessed: bool) -> None:
        for rank in self._living():
            # A signal to the process group misses a rank that has left the group.
            if not witnessed or not (self._identity.step or os.getpgid(rank.pid) == os.getpgrp()):
                rank.signal(number)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (found := os.wait4(-1, os.WNOHANG))[0]:
                if found[0] == self._signals.witness_pid:
                    self._signals.witness_pid = None
                for rank in self._living():
                    if rank.pid == found[0]:
                        rank.exited(os.waitstatus_to_exitcode(found[1]))
        self._update()

    def _disconnected(self, rank: Rank) -> None:
        if not (self._watched or rank.end):
            rank.report(m.End("vanished", self._stop.status if self._stop else 137))

    def _from_rank(self, message: m.Message) -> None:
        match message:
            case m.Endpoint():
                self._join_late(message)
            case m.Notice(text) if self._release:
                log(text * (self._identity.rank == 0))
            case m.RankEnded(number, end) if not self._uplink.is_connected:
                hint = self._ranks[0].phase.hint
                if end.status and not self._stop and (end.kind in ("problem", "signal") or hint):
                    log(summary.describe(number, self._identity.node, end, hint, self._options))
                self._release = m.Release()
            case m.Finalizing():
                pass
            case _:
                self._uplink.send(message)
        if isinstance(message, m.RankEnded) and not self._watched:  # there is no exit to wait for
            self._ranks[0].exit_code = message.end.status
        self._update()

    def _from_coordinator(self, message: m.Message) -> None:
        match message:
            case m.Stop() if not self._stop:
                self._begin_stop(message)
            case m.AbandonFinalize():
                self._abandon_finalize()
            case m.DumpStacks():
                for rank in self._living():
                    rank.dump_stack()
            case m.Release() if not self._release:
                self._release = message
        self._update()

    def _join_late(self, endpoint: m.Endpoint) -> None:
        assert not isinstance(self._join, Joined)
        try:
            joined, plan = self._join(endpoint)
        except (LaunchError, Aborted) as error:
            log(str(error) if isinstance(error, LaunchError) else "")
            self._begin_stop(m.Stop(error.status, 0))
        else:
            self._connect(joined)
            self._ranks[0].tell(plan)

    def _give_up_on_mpi(self) -> None:
        if not (self._uplink.is_connected or self._stop):
            where = f"rank {self._identity.rank} on {self._identity.node}"
            log(f"{where} waited {self._options.init_timeout:g} s for MPI to bring the coordinator's address.")
            self._begin_stop(m.Stop(1, 0))

    def _tick(self, timeout: float) -> None:
        step = min(1.0, timeout / 4)
        for rank in self._living():
            rank.tick(step)
        # Boot looks for progress once a step, and the first step counts in full: allow for both.
        self._tell(m.Idle(all((rank.idle_for or 0) >= timeout + 2 * step for rank in self._living())))
        self._loop.after(step, partial(self._tick, timeout))

    def _update(self) -> None:
        """Tell the coordinator what now holds for the task as a whole, and stop the loop when all is over."""
        living = self._living()
        if all(rank.phase.name == "program" for rank in self._ranks):
            self._tell(m.TaskStarted())
        skipped = any(rank.owes_finalize for rank in self._ranks if not rank.is_alive) and self._watched
        if skipped:
            self._tell(m.SkippedFinalize())
        if living and all(rank.finalizing for rank in living):
            self._tell(m.Finalizing())
        if living or (self._stop and self._clear_leftovers()):
            return
        # Launchers kill the job, or its output, when a task exits badly or without MPI_Finalize.
        failed = any(rank.exit_code or rank.abandoned for rank in self._ranks)
        self._tell(m.TaskExited(stays=failed or skipped or (self._watched and self._uplink.is_deputy)))
        if not (self._watched or failed):
            self._ranks[0].disconnect()  # boot waits for this, and a coordinator may have to stay
        if self._release:
            self._loop.stop()

    def _tell(self, message: m.Message) -> None:
        if self._told.get(type(message)) != message:
            self._told[type(message)] = message
            self._uplink.send(message)

    # Stopping.

    def _begin_stop(self, stop: m.Stop) -> None:
        self._stop = stop
        for rank in self._living():
            rank.tell(stop)
        # Before the program there is nothing to save. An unwatched rank exits by itself, with the right status.
        delay = stop.delay if any(rank.phase.name == "program" for rank in self._ranks) else 2 * (not self._watched)
        self._loop.after(delay, self._terminate)
        self._loop.after(delay + self._options.kill_after, self._kill)

    def _terminate(self) -> None:
        self._abandon_finalize()
        if self._loop.now >= self._term_until:
            # A rank that is already on its way out may finish its shutdown.
            running = [rank.pid for rank in self._living() if not rank.end]
            self._send_term(running if self._spec.boots else self._descendants())

    def _abandon_finalize(self) -> None:
        for rank in self._living():
            if rank.finalizing:
                self._loop.after(_SHUTDOWN, rank.abandon_finalize)

    def _kill(self) -> None:
        for rank in self._living():
            rank.signal(signal.SIGKILL)
        for pid in self._descendants():
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)

    def _clear_leftovers(self) -> bool:
        """End what the ranks of a failed job have left behind. Returns whether any is still there."""
        leftovers = self._descendants()
        self._send_term(leftovers)
        return bool(leftovers)

    def _send_term(self, pids: list[int]) -> None:
        for pid in set(pids) - self._terminated:
            self._terminated.add(pid)
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _descendants(self) -> list[int]:
        """Those in the task's process group. A daemon that has left it would outlive a job with no wrapper too."""
        found = (pid for pid in linux.descendants(os.getpid()) if pid != self._signals.witness_pid)
        return [pid for pid in found if linux.stat(pid)[2:3] == [str(os.getpgrp())]]

    def _exit(self) -> NoReturn:
        assert self._release
        self._signals.stop_witness()
        self._uplink.close()
        codes = [rank.exit_code or 0 for rank in self._ranks]
        status = max(128 - code if code < 0 else code for code in codes)
        if self._stop or any(rank.abandoned for rank in self._ranks):
            status = (self._stop or self._release).status  # srun returns the highest status of all tasks
        if self._identity.pmi_fd is not None and any(rank.owes_finalize or rank.abandoned for rank in self._ranks):
            with suppress(OSError):  # else Hydra kills the other tasks, and returns a status of its own
                os.write(self._identity.pmi_fd, b"cmd=finalize\n")
                os.read(self._identity.pmi_fd, 256)
        if status > 128 and 128 - status in codes:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the rank's core is the one to keep
            with suppress(OSError):
                signal.signal(status - 128, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [status - 128])
            os.kill(os.getpid(), status - 128)
        os._exit(status)
