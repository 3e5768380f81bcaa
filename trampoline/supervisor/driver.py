"""The supervisor: the launcher's task, which stays as the parent of its ranks.

It turns what happens into events for state.py, and carries out that machine's actions. It decides nothing itself.
"""

import gc
import os
import resource
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NoReturn

from ..coordinator.report import Report
from ..diagnosis import summary
from ..errors import Aborted, LaunchError, log
from ..launchers import slurm
from ..protocol import messages as m
from ..protocol.codec import Record
from ..system import linux, processes
from ..system.commands import Commands
from ..system.loop import Alarm, Loop
from ..system.signals import HELD_SIGNALS, SCHEDULER_SIGNALS
from . import state
from .descendants import Descendants
from .health import HealthCheck
from .join import Joined, Rendezvous
from .memory import OomWatch
from .output.filters import let_filters_finish
from .rank import Rank
from .saves import SaveWatch
from .signals import Signals
from .spawn import Process, RankSpec
from .starter import RankStarter
from .uplink import Uplink

_HYDRA_LAG = 0.5  # it answers a death by signal with SIGKILL for the other tasks, and mixes that into its status
_LAST_PROGRESS_LAG = 2.0  # seconds after a failure in which boot may still report progress from before it
_AT_WORK_WITHIN = 5.0  # seconds since its last progress


class NoRoom(Exception):
    """The limit on processes allows none for the rank. Nothing has been started."""


class Supervisor:
    """Runs one task's ranks to the end of the job."""

    def __init__(self, rendezvous: Rendezvous, spec: RankSpec, report: Report) -> None:
        self._rendezvous = rendezvous
        self._identity = rendezvous.identity
        self._spec = spec
        self._options = spec.config.options
        self._report = report
        ignored = frozenset(number for number in SCHEDULER_SIGNALS if signal.getsignal(number) == signal.SIG_IGN)
        self._task = state.Task(self._options, spec.config.watched, spec.boots, ignored)
        self._events: deque[Record] = deque()
        self._ranks: dict[int, Rank] = {}  # of the current attempt
        self._adopted: Process | None = None
        self._cancels_step = False
        self._loop = loop = Loop()
        self._alarm = Alarm(loop, partial(self._step, state.Tick()))
        self._uplink = Uplink(loop, rendezvous, self._options, report, self._from_coordinator)
        self._signals = Signals(loop, self._signalled)
        self._descendants = Descendants()
        self._commands = Commands(loop)
        self._health = HealthCheck(self._commands, self._options)
        self._given_warning: int | None = None  # the signal by which this task has warned its ranks of the time limit
        self._saves = SaveWatch()
        self._oom = OomWatch(loop)
        self._starter = RankStarter(
            loop, rendezvous, spec, self._uplink.send, partial(self._step, state.ReadyToSpawn()), self._aborted
        )

    def run(self) -> NoReturn:
        """Starts the ranks, and exits as the job does. Raises NoRoom if a task's one rank cannot be forked."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to wait for
        mask = self._signals.catch()
        linux.become_subreaper()
        self._descendants.mark_from_here()
        self._oom.start()
        self._starter.open(mask)
        try:
            self._begin()
        except NoRoom:
            self._starter.withdraw()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            raise
        self._signals.start_witness(self._spec.argv)
        self._run_loop()

    def follow_start_up(self, process: Process) -> NoReturn:
        """Follows an unwatched rank, which is not this process's child, until it reaches the program."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        self._adopted = process
        self._begin()
        self._run_loop()

    def _begin(self) -> None:
        if self._rendezvous.joined:
            self._step(self._rendezvous.joined.assignment)
        else:
            self._step(state.StartEarly(self._spec.config.rank))
            self._loop.after(self._options.init_timeout, self._give_up_on_mpi)

    def _run_loop(self) -> NoReturn:
        gc.freeze()  # the collector was off for start-up, but this process lasts as long as the job
        gc.enable()
        self._loop.after(1, linux.release_free_memory)
        if self._rendezvous.joined:
            self._connect(self._rendezvous.joined)
        while True:
            try:
                self._loop.run()
            except Exception:  # this process's exit would kill the ranks
                import traceback

                log(f"internal error in the supervisor; the job goes on.\n{traceback.format_exc()}")

    def _connect(self, joined: Joined) -> None:
        if joined.server:
            from ..coordinator.driver import Coordinator

            coordinator = Coordinator(self._loop, self._options, self._report, joined.server, self._cancel_step_at_exit)
            coordinator.start(self._task.is_watched, self._commands)
        self._uplink.connect(joined)

    def _cancel_step_at_exit(self) -> None:
        self._cancels_step = True

    def _living(self) -> list[Rank]:
        return [self._ranks[rank.rank] for rank in self._task.living]

    # Events.

    def _from_coordinator(self, event: Record) -> None:
        match event:
            case m.PmiBarrier():
                self._starter.leave_pmi_barrier(event)
            case m.GroupWanted() | m.SeveralAlone() | m.Reinitializing():
                for rank in self._living():
                    rank.tell(event)
            case m.SnapshotWanted():
                self._take_snapshots(event)
            case m.Summary(text):
                log(text)
            case m.TimeWarning():
                self._warn_of_time_limit()
            case m.StoreUnused():
                for rank in self._ranks.values():
                    rank.release_store(for_good=False)
            case m.Release() | state.CoordinatorLost():
                for rank in self._ranks.values():
                    rank.release_store(for_good=True)
                self._step(event)
            case _:
                self._step(event)

    def _take_snapshots(self, request: m.SnapshotWanted) -> None:
        reading = None
        if request.gpus and os.path.exists("/dev/nvidiactl"):
            from .gpu_use import GpuReading

            reading = GpuReading(self._commands, request.seconds, self._uplink.send)
        for rank in self._living():
            if not rank.pid:
                self._uplink.send(rank.observer.latest(request.round))
            elif reading:
                rank.observer.look(request, partial(reading.add, rank.python_pid, self._starter.plan_of(rank.number)))
            else:
                rank.observer.look(request, self._uplink.send)

    def _from_rank(self, rank: int, message: m.Message) -> None:
        match message:
            case m.Endpoint():
                self._join_late(message)
            case m.Notice(text) if self._task.release:  # the coordinator no longer listens
                if self._identity.rank == 0:
                    log(text)
            case m.RankEnded(_, end) if end.status:
                stderr, path = self._starter.error_log(rank)
                self._step(state.FromRank(rank, replace(message, stderr=stderr, log=path)))
            case _:
                self._step(state.FromRank(rank, message))

    def _aborted(self, rank: int, status: int) -> None:
        self._ranks[rank].abort(status)

    def _disconnected(self, rank: Rank) -> None:
        """An unwatched rank's death shows only in its connection."""
        if not (self._task.is_watched or rank.end):
            rank.report(m.End("vanished", self._task.stopping.order.status if self._task.stopping else 137))

    def _signalled(self, number: int, sender: int) -> Callable[[bool], None] | None:
        """Takes a signal. Returns the function that passes it on, unless it is not for the ranks."""
        if number == signal.SIGCHLD:
            self._loop.after(0, self._reap)  # after any other signal that is pending
            return None
        running = [rank for rank in self._living() if rank.pid]
        if sender == os.getpid() or self._descendants.contains(sender, self._rank_pids()):
            return None  # what the ranks send to their process group is not the scheduler's
        if number == signal.SIGURG:
            self._uplink.send(m.StacksWanted())
            return None
        self._step(state.SignalReceived(number))
        if number == self._given_warning:  # the job's own --signal is the same warning, and must not break into a save
            return None
        if self._given_warning and number in HELD_SIGNALS:
            running = [rank for rank in running if number in processes.expected_signals(rank.python_pid)]
        return partial(self._forward, running, number)

    def _warn_of_time_limit(self) -> None:
        """Gives the ranks --save-signal. The default one would only kill a rank that has no handler for it.

        Such a rank may be waiting for the job's own --signal, which can come later.
        """
        if self._given_warning:
            return
        number = self._options.save_signal or signal.SIGTERM
        pids = [rank.python_pid for rank in self._living() if rank.pid and rank.phase.name == "program"]
        # A shell script does not pass it on, so there it goes to the program below.
        expecting = processes.first_to_expect(pids if self._spec.boots else self._processes_to_stop(), number)
        if not self._options.save_signal or (expecting and not self._spec.boots):
            pids = expecting
        if pids:
            self._given_warning = number
            self._step(state.SignalReceived(number))
            self._descendants.send(pids, number)

    def _forward(self, ranks: list[Rank], number: int, is_witnessed: bool) -> None:
        for rank in ranks:
            # Slurm signals every descendant. Any other sender misses a rank that has left the process group.
            has_it = is_witnessed and (self._identity.step is not None or rank.is_in_own_process_group())
            if not has_it:
                rank.signal(number)

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            exit_code = os.waitstatus_to_exitcode(status)
            rank = next((rank for rank in self._living() if rank.pid == pid), None)
            if rank is None:
                self._signals.child_exited(pid, exit_code)
                self._commands.child_exited(pid, exit_code)
                self._step(state.ChildExited())
            elif (code := rank.exited(exit_code, usage.ru_maxrss * 1024)) is not None:
                self._step(state.RankExited(rank.number, code))

    def _join_late(self, endpoint: m.Endpoint) -> None:
        """Joins the rendezvous at the endpoint that MPI has carried."""
        try:
            joined = self._rendezvous.join(endpoint)
        except LaunchError as error:
            log(str(error))
            self._step(m.Stop(error.status, 0))
        except Aborted as aborted:
            self._step(m.Stop(aborted.status, 0))
        else:
            self._connect(joined)
            self._step(joined.assignment)

    def _give_up_on_mpi(self) -> None:
        if not (self._task.assignment or self._task.stopping):
            where = f"rank {self._identity.rank} on {self._identity.node}"
            log(f"{where} waited {self._options.init_timeout:g} s for MPI to bring the coordinator's address.")
            self._step(m.Stop(1, 0))

    # The state machine, and its actions.

    def _step(self, event: Record) -> None:
        """An event that an action causes waits until the actions before it are done."""
        self._events.append(event)
        if len(self._events) > 1:
            return
        try:
            while self._events:
                self._task, actions = state.step(self._task, self._events[0], self._loop.now)
                for action in actions:
                    self._act(action)
                self._events.popleft()
        finally:
            self._events.clear()
            self._alarm.set(state.next_deadline(self._task))

    def _act(self, action: Record) -> None:
        match action:
            case state.PrepareRanks(ranks, assignment):
                self._prepare(ranks, assignment)
            case state.StandBy(assignment):
                self._starter.prepare(assignment)
            case state.CheckNode(runs_health_check):
                self._health.start(runs_health_check, self._send_ready)
            case state.Rejoin(last_attempt):
                self._health.cancel()
                self._uplink.rejoin(last_attempt)
            case state.SpawnRanks(ranks):
                self._spawn(ranks)
            case state.SendPlan(assignment):
                (rank,) = self._ranks.values()
                rank.tell(self._starter.late_plan(assignment))
            case state.Send(message):
                self._send(message)
            case state.SignalRanks(ranks, number):
                for one in ranks:
                    self._ranks[one].signal(number)
                if number == signal.SIGTERM:
                    self._descendants.note_terminated(self._ranks[one].pid for one in ranks)
                    self._tell_if_at_work(ranks)
            case state.AbandonRanks(ranks):
                for one in ranks:
                    self._ranks[one].abandon()
            case state.TellStop(order):
                for rank in self._ranks.values():
                    rank.tell(order)
                    rank.release_store(for_good=True)
            case state.Inspect():
                self._inspect()
            case state.TerminateDescendants():
                self._descendants.terminate(self._processes_to_stop())
            case state.KillAll():
                for rank in self._living():
                    rank.signal(signal.SIGKILL)
                self._descendants.send(self._processes_to_stop(), signal.SIGKILL)
            case state.LetRankGo():
                for rank in self._ranks.values():
                    rank.disconnect()
            case state.ReportAlone(m.RankEnded(number, end)):
                hint = self._ranks[number].phase.hint
                if end.kind in ("problem", "signal") or hint:  # else Python has said why
                    log(summary.describe(number, self._identity.node, end, hint, self._options))
            case state.ReportLoss(end, meaning):
                self._uplink.report_loss(end, meaning)
            case state.Exit():
                self._exit(action)

    def _prepare(self, ranks: tuple[int, ...], assignment: m.TaskAssignment | None) -> None:
        new_rank = partial(Rank, self._loop, self._commands, self._oom, self._options)
        self._ranks = {number: new_rank(number, partial(self._from_rank, number)) for number in ranks}
        self._saves = SaveWatch()
        self._given_warning = None
        if self._adopted:
            self._step(state.ReadyToSpawn())
        else:
            self._starter.prepare(assignment)

    def _spawn(self, numbers: tuple[int, ...]) -> None:
        for number in numbers:
            rank = self._ranks[number]
            try:
                process = self._adopted or self._starter.spawn(number)
            except OSError as error:
                if isinstance(error, BlockingIOError) and not self._options.needs_supervisor:
                    raise NoRoom from None
                rank.fail_to_start(error)
                self._step(state.RankExited(number, 1))
            else:
                self._step(state.Spawned(number))
                rank.attach(process, self._spec.boots, partial(self._disconnected, rank))
        self._starter.end_batch()

    def _send(self, message: m.Message) -> None:
        if isinstance(message, m.Saving) and self._task.orphaned and self._task.assignment:
            self._saves.tell_other_tasks(self._task.assignment.job.run)
        if isinstance(message, m.Signalled):  # the signal may kill the ranks before the coordinator could ask them
            for rank in self._living():
                self._uplink.send(rank.observer.latest())
        if isinstance(message, m.TaskExited):
            self._starter.report_backlog()
        self._uplink.send(message)

    def _tell_if_at_work(self, ranks: tuple[int, ...]) -> None:
        if stopping := self._task.stopping:
            since = max(stopping.since + _LAST_PROGRESS_LAG, self._loop.now - _AT_WORK_WITHIN)
            if any(self._ranks[one].observer.has_moved_since(since) for one in ranks):
                self._uplink.send(m.StoppedAtWork())

    def _send_ready(self, problem: str) -> None:
        ports = self._rendezvous.ports
        self._uplink.send(m.Ready(problem, ports.reserve() if ports else None))

    def _rank_pids(self) -> list[int]:
        return [rank.pid for rank in self._living() if rank.pid]

    def _processes_to_stop(self) -> list[int]:
        """The ranks and their descendants. One that has left the process group is spared, unless the job goes on."""
        helpers = (self._signals.witness_pid, self._starter.template_pid, *self._commands.pids)
        with_daemons = self._task.prepare is not None or self._task.is_fenced
        return self._descendants.find(self._rank_pids(), helpers, with_daemons)

    def _inspect(self) -> None:
        pids = self._processes_to_stop()
        owners = {rank.python_pid: rank.number for rank in self._living() if rank.pid}
        seen = self._saves.look(pids, owners, self._identity.node)
        if self._task.orphaned and self._task.assignment:
            seen = replace(seen, is_saving_elsewhere=self._saves.have_others_saved(self._task.assignment.job.run))
        self._step(seen)

    def _exit(self, how: state.Exit) -> NoReturn:
        if self._adopted:
            os._exit(0)
        self._commands.kill_all()
        if how.tells_slurm and self._uplink.is_coordinator_back():
            how = state.Exit(0 if self._options.replaces_nodes else how.status)
        if how.tells_slurm:  # first, since the output may be waiting for an srun that is lost too
            self._uplink.tell_slurm()
        self._signals.stop(how.status)
        self._saves.close()
        self._starter.close(has_started_mpi=any(rank.has_started_mpi for rank in self._task.ranks[:1]))
        if self._descendants.may_have_others:
            let_filters_finish()
        if self._cancels_step and self._identity.step:
            slurm.cancel_step(self._identity.step)
        if how.signal:
            if self._identity.kills_on_signal_exit:
                time.sleep(_HYDRA_LAG)
            _die_of(how.signal)
        os._exit(how.status)


def _die_of(number: int) -> None:
    """Ends this process by a signal, so that the launcher sees what it would have seen of the rank."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the rank's core is the one to keep
    with suppress(OSError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
