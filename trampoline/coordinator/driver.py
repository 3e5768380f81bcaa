"""The coordinator after the rendezvous. It feeds the tasks' messages to state.py, and carries out its actions."""

import time
from collections.abc import Callable
from functools import partial

from ..diagnosis import init_check, stacks, summary
from ..diagnosis.records import Failure
from ..errors import LaunchError, log
from ..options import Options
from ..protocol import messages as m
from ..protocol.connection import Connection
from ..system import network
from ..system.loop import Alarm, Loop
from . import state
from .attempt import Attempt
from .report import Report
from .server import Server
from .status_server import StatusServer
from .survey import Snapshots, Survey

_STACKS_WAIT = 3.0
_STACKS_PAUSE = 1.5  # one SIGURG to the job makes every task and rank ask, within this many seconds
_DRAIN = 0.25  # once a task has died of SIGKILL, srun drops what is written just before the last one ends


class Coordinator:
    """Follows the job to its end, on the loop of one task's supervisor.

    `cancel_step` has that supervisor cancel Slurm's step when it exits. srun would wait for a lost node's tasks.
    """

    def __init__(
        self, loop: Loop, options: Options, report: Report, server: Server, cancel_step: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._options = options
        self._report = report
        self._server = server
        self._cancel_step = cancel_step
        self._own = server.membership.own.id
        self._alarm = Alarm(loop, lambda: self._step(self._own, state.Tick()))
        self._survey = Survey(loop, self._broadcast)
        self._status = StatusServer(loop, self._survey, report)
        self._connections: dict[int, Connection] = {}
        self._snapshots: Snapshots = {}  # those that the state machine last asked for
        self._notices: set[str] = set()
        self._shows_stacks_until = 0.0
        self._is_silent = False  # somebody else prints the summary
        self._lost_nodes: set[str] = set()

    def start(self, is_watched: bool) -> None:
        """Takes over from the rendezvous, whose assignments have begun the first attempt."""
        self._is_silent = not is_watched and len(self._server.channels) == 1  # Python says why a lone rank fails
        for member, channel in self._server.channels.items():
            # The tasks time out first, and so find out who is cut off while that still holds.
            channel.keep_alive(self._options.node_timeout * 1.1)
            received, lost = partial(self._received, member), partial(self._lost, member)
            self._connections[member] = Connection(self._loop, channel, received, lost)
        self._server.keep_listening(self._loop)
        self._follow_attempt(0, self._options.init_timeout - (time.time() - self._report.started))
        if is_watched:
            self._status.open(self._server.assignments[self._own])

    def _follow_attempt(self, number: int, seconds_to_start: float) -> None:
        assignments = self._server.assignments
        self._job = state.start(self._options, assignments, number, self._loop.now + seconds_to_start)
        self._attempt = Attempt(assignments)
        self._report.begin_attempt(assignments[self._own].job, self._attempt.ranks)
        self._report.save("running")
        self._alarm.set(state.next_deadline(self._job))

    # Events.

    def _received(self, member: int, message: m.Message) -> None:
        if not self._job.is_about_this_attempt(member, message):
            return
        match message:
            case m.Notice(text):
                self._log_once(text)
            case m.StacksWanted():
                self._show_stacks()
            case m.Snapshot():
                self._survey.received(message)
            case m.PhaseChanged() | m.Overdue() | m.Loaded():
                self._log_once(self._attempt.note(message))
            case m.Initializing():
                if calls := self._attempt.enter_init(message):
                    self._loop.after(init_check.WAIT, partial(self._check_inits, self._attempt, calls))
            case m.PmiBarrier():
                if merged := self._attempt.enter_barrier(member, message):
                    self._broadcast(merged)
            case m.GroupUse() | m.GroupDestroyed() | m.HostsStore() | m.Initialized() | m.Usage():
                self._attempt.note(message)
                self._follow_groups(message)
            case _:
                self._task_changed(member, message)

    def _task_changed(self, member: int, message: m.Message) -> None:
        """Takes a message that the state machine decides on."""
        match message:
            case m.RankEnded():
                self._attempt.note(message)
            case m.Signalled(name):
                self._report.note_signal(name)
            case m.Cleared(ports) if ports:
                self._server.membership.set_ports(member, ports)
            case m.TaskExited() if member == self._own:
                self._broadcast(m.CoordinatorDone())
        self._step(member, message)
        if isinstance(message, m.RankEnded):
            self._follow_groups(message)

    def _follow_groups(self, message: m.Message) -> None:
        for answer in self._attempt.groups.take(message):
            self._broadcast(answer)
        if not self._job.cause and (found := self._attempt.groups.take_deadlock()):
            self._fail_rank(*found)

    def _check_inits(self, attempt: Attempt, calls: list[m.Initializing]) -> None:
        if attempt is not self._attempt or not attempt.is_still_in(calls):
            return
        if found := init_check.mismatch(calls, attempt.ranks):
            self._fail_rank(*found)

    def _fail_rank(self, rank: int, error: LaunchError) -> None:
        """Fails the job for what a rank is doing, although that rank has not ended."""
        end = m.End("problem", error.status, str(error))
        self._task_changed(self._attempt.member_of(rank), m.RankEnded(rank, end))

    def _lost(self, member: int, error: OSError) -> None:
        """A task's connection has broken. It was closed if the task has died, and timed out if its node is silent."""
        if isinstance(error, ConnectionError):
            self._write_off(member, m.End("vanished", 137))
            return
        if not (self._job.is_alive(member) or self._job.cause):  # its ranks have ended well, and so may the others
            self._write_off(member, m.End("lost", 1))
            return
        node = self._attempt.assignments[member].node
        if not self._lost_nodes and self._is_cut_off(node):
            self._step_down()
            return
        if self._job.cause and node not in self._lost_nodes:  # the summary has been about something else
            log(summary.node_lost_too(node, self._options))
        self._lost_nodes.add(node)
        self._cancel_step()
        self._write_off(member, m.End("lost", 1))

    def _write_off(self, member: int, end: m.End) -> None:
        """Gives up on a task. Those of its ranks that were still running get this end."""
        if self._job.is_alive(member):
            self._end_ranks(member, end)
        self._step(member, m.TaskExited(stays=False))

    def _end_ranks(self, member: int, end: m.End) -> None:
        for rank in self._attempt.running_ranks(member):
            self._task_changed(member, m.RankEnded(rank, end))

    def _is_cut_off(self, silent_node: str) -> bool:
        """Whether it is this node that has left the network, and not the one that seems silent."""
        own = self._attempt.assignments[self._own]
        others = {one.address for one in self._attempt.assignments.values() if one.node not in (own.node, silent_node)}
        return network.is_cut_off(own.address, list(others)[:3], own.job.ports.store)

    def _step_down(self) -> None:
        """Ends the job on this node, which is the lost one. The backup reporter prints that, on the other side."""
        own_node = self._attempt.assignments[self._own].node
        self._is_silent = True
        self._lost_nodes.add(own_node)
        self._end_ranks(self._own, m.End("lost", 1))
        for member, assignment in self._attempt.assignments.items():
            if assignment.node != own_node:
                self._connections[member].close()
                self._write_off(member, m.End("unwatched"))

    # The state machine, and its actions.

    def _step(self, member: int, event: state.Event) -> None:
        before = self._job
        self._job, actions = state.step(before, member, event, self._loop.now)
        for action in actions:
            self._act(action)
        # The scheduler may kill this process before the job ends, so the report is saved as soon as an outcome shows.
        has_failed = self._job.cause and not before.cause
        has_answered = self._job.has_answered_signal and not before.has_answered_signal
        if (has_failed or has_answered) and self._job.phase is not state.Phase.DONE:
            self._report.save(self._outcome())
        self._alarm.set(state.next_deadline(self._job))

    def _act(self, action: state.Action) -> None:
        match action:
            case state.Send(message, None):
                self._broadcast(message)
            case state.Send(message, int(member)) if member != self._own:  # this task must stay to the end
                self._connections[member].send(message)
            case state.Announce(cause, delay):
                self._announce(cause, delay)
            case state.Log(text):
                log(text)
            case state.CollectStacks():
                self._survey.take(self._attempt.ranks, _STACKS_WAIT, self._collected, groups=bool(self._job.suspects))
            case state.BeginAttempt(number):
                for member, assignment in self._server.assign(number).items():
                    self._connections[member].send(assignment)
                self._follow_attempt(number, self._options.init_timeout)
            case state.Finish():
                self._finish()

    def _announce(self, cause: state.RootCause, delay: float) -> None:
        failure = self._explain(cause, delay)
        hint = self._attempt.ranks[failure.rank].hint if failure.rank is not None else ""
        is_said_elsewhere = self._is_silent and cause.suspect and cause.kind != "problem" and not hint
        self._report.fail(failure, is_printed=not is_said_elsewhere)

    def _explain(self, cause: state.RootCause, delay: float) -> Failure:
        """The failure as the summary and the report give it."""
        job, ranks, options = self._job, self._attempt.ranks, self._options
        if suspect := cause.suspect:
            self._attempt.fix_end(suspect.rank, suspect.end)
            outlasted = suspect is job.first_signal_exit
            failure = summary.rank_failed(suspect.rank, ranks, self._snapshots, options, delay, outlasted)
        elif cause.kind == "stall":
            failure = summary.stalled(ranks, self._snapshots, options, cause.status)
        else:
            failure = summary.late_start(ranks, options, cause.status)
        if job.will_restart:
            return summary.restarting(failure, job.attempt + 1, options)
        return failure

    def _finish(self) -> None:
        self._status.close()
        self._server.close()
        self._report.name_straggler()
        self._report.save(self._outcome(), final=True)
        release = m.Release(self._job.status)
        self._loop.after(_DRAIN if self._job.cause else 0, partial(self._broadcast, release))

    def _outcome(self) -> str:
        if self._job.cause:
            return "failed"
        if self._job.has_answered_signal:
            return "signalled"
        return "unwatched" if any(one.end and one.end.kind == "unwatched" for one in self._attempt.ranks) else "ok"

    def _collected(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self._step(self._own, state.StacksCollected())

    def _show_stacks(self) -> None:
        def show(snapshots: Snapshots) -> None:
            self._shows_stacks_until = self._loop.now + _STACKS_PAUSE
            log(f"stacks on request: {stacks.of_living(self._attempt.ranks, snapshots)}")

        if self._loop.now >= self._shows_stacks_until:
            self._shows_stacks_until = float("inf")
            self._survey.take(self._attempt.ranks, _STACKS_WAIT, show)

    def _log_once(self, text: str) -> None:
        if text and text not in self._notices:
            self._notices.add(text)
            log(text)

    def _broadcast(self, message: m.Message) -> None:
        line = m.encode(message)
        for connection in self._connections.values():
            connection.send(line)
