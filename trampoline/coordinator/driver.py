"""The coordinator after the rendezvous. It feeds the tasks' messages to recovery.py, and carries out its actions."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ..diagnosis import blame, init_check, stacks, summary
from ..diagnosis.records import Failure, RankRecord
from ..errors import LaunchError, log
from ..options import Options
from ..protocol import messages as m
from ..protocol import silence
from ..protocol.connection import Connection
from ..system import network
from ..system.commands import Commands
from ..system.loop import Alarm, Loop
from ..system.ranges import fold_hosts
from . import console, recovery, state
from .attempt import Attempt
from .exit_gate import ExitGate
from .hang import HangCheck
from .membership import Assignments
from .progress_watch import ProgressWatch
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
        self._membership = server.membership
        self._own = server.membership.own.id
        self._recovery = recovery.Recovery(options, server.membership, self._culprit)
        self._attempt = Attempt({})
        self._hang = HangCheck(loop, report, self._attempt)
        self._alarm = Alarm(loop, lambda: self._step(self._own, state.Tick()))
        self._survey = Survey(loop, self._send_to_running)
        self._status = StatusServer(loop, self._survey, report)
        self._connections: dict[int, Connection] = {}
        self._exit_gate = ExitGate()
        self._snapshots: Snapshots = {}  # those that the state machine last asked for
        self._notices: set[str] = set()
        self._shows_stacks_until = 0.0
        self._is_silent = False  # somebody else prints the summary
        self._is_cut_off = False
        self._silent_nodes: dict[str, str] = {}  # those that have been given up, with their addresses
        self._quiet_until: dict[str, float] = {}  # by node: no second warning before this

    @property
    def _job(self) -> state.Job:
        return self._recovery.job

    def start(self, is_watched: bool, commands: Commands) -> None:
        """Takes over from the rendezvous, which has sent each task its first assignment."""
        options, assignments = self._options, self._server.assignments
        self._is_silent = not is_watched and len(assignments) == 1  # Python says why a lone rank fails
        for member, channel in self._server.channels.items():
            self._follow_task(member, Connection(self._loop, channel, lambda _: None, lambda _: None))
        self._server.keep_listening(self._loop, self._joined)
        self._report.begin_run(assignments[self._own].job, self._recovery.bad_nodes)
        start_by = self._loop.now + options.init_timeout - (time.time() - self._report.started)
        for action in self._recovery.start(assignments, start_by):
            self._act(action)
        if self._recovery.phase is recovery.Phase.RUNNING:
            self._follow_attempt(assignments)
        self._alarm.set(self._recovery.next_deadline(self._loop.now))
        if options.follows_time_limit or (options.replaces_nodes and self._report.step):
            from .allocation import AllocationWatch

            AllocationWatch(self._loop, commands, options, partial(self._step, self._own)).ask()
        if is_watched:
            self._status.open(assignments[self._own])
            console.find_files(commands, self._report.console_files.extend)
            self._report.keep_record()
            self._save_record()
            ProgressWatch(
                self._loop, options, self._survey, self._running_ranks, self._stalled, self._save_record
            ).start()

    def _follow_task(self, member: int, connection: Connection) -> None:
        self._connections[member] = connection
        connection.hand_over(partial(self._received, member), partial(self._broken, member))
        timeout = self._options.node_timeout
        quiet, lost = partial(self._quiet, member), partial(self._went_silent, member)
        watch = silence.SilenceWatch(self._loop, connection.channel, silence.coordinators_limit(timeout), quiet, lost)
        watch.start(silence.probe_interval(timeout))

    def _follow_attempt(self, assignments: Assignments) -> None:
        self._attempt = Attempt(assignments)
        self._hang = HangCheck(self._loop, self._report, self._attempt)
        self._report.begin_attempt(assignments.values(), self._attempt.ranks)
        self._report.save("running")

    # Events.

    def _joined(self, member: int, connection: Connection) -> None:
        self._silent_nodes.pop(self._membership[member].node, None)
        self._follow_task(member, connection)
        self._step(member, recovery.Joined())

    def _received(self, member: int, message: m.Message) -> None:
        if not self._recovery.is_current(member, message):
            return
        match message:
            case m.Notice(text):
                self._log_once(text)
            case m.StacksWanted():
                self._show_stacks()
            case m.OutputBacklog(is_pending):
                self._exit_gate.note(member, is_pending)
            case m.StoppedAtWork():
                self._explain_stop_at_work()
            case m.Snapshot():
                self._attempt.note(message)
                self._survey.received(message)
            case m.PhaseChanged() | m.Overdue() | m.Loaded():
                self._log_once(self._attempt.note(message))
            case m.Initializing():
                if calls := self._attempt.enter_init(message):
                    self._loop.after(init_check.WAIT, partial(self._check_inits, self._attempt, calls))
            case m.Reinitializing():
                self._send_to_running(message)
            case m.PmiBarrier():
                if merged := self._attempt.enter_barrier(member, message):
                    self._send_to_running(merged)
            case m.GroupUse() | m.RankClaimed() | m.GroupDestroyed() | m.HostsStore() | m.Initialized() | m.Usage():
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
                self._exit_gate.give_up()
            case m.TaskExited() if member == self._own and self._recovery.can_do_without_coordinator:
                self._send_to_running(m.CoordinatorDone())
        self._step(member, message)
        if isinstance(message, m.RankEnded):
            self._follow_groups(message)
        elif isinstance(message, m.Signalled):
            self._hang.signalled(member, message.name, is_last=self._job.is_signalled)

    def _follow_groups(self, message: m.Message) -> None:
        for answer in self._attempt.groups.take(message):
            self._send_to_running(answer)
        if not self._job.is_stopping and (found := self._attempt.groups.take_fault()):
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

    # Stillness.

    def _running_ranks(self) -> Sequence[RankRecord]:
        """Empty unless an attempt is under way, and is not being stopped."""
        is_running = self._recovery.phase is recovery.Phase.RUNNING and not self._job.is_stopping
        return self._attempt.ranks if is_running else ()

    def _stalled(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots
        self._step(self._own, state.Stalled())

    def _explain_stop_at_work(self) -> None:
        cause, text = self._job.cause, summary.stopped_at_work(self._options)
        if cause and cause.suspect and not self._options.has_attempts and text not in self._notices:
            self._notices.add(text)
            self._report.add_to_summary(text)

    # Lost tasks.

    def _broken(self, member: int, error: OSError) -> None:
        """A task's connection was closed if the task has died, and timed out if its node is silent."""
        if isinstance(error, ConnectionError):
            self._write_off(member, m.End("vanished", 137), "has lost its task, which exited with no status report")
        else:
            self._went_silent(member)

    def _quiet(self, member: int) -> None:
        """Names a node that has been silent for some time. That may be this one."""
        if member not in self._membership or self._job.phase is state.Phase.DONE:
            return
        if member in self._attempt.assignments and not self._job.is_alive(member):
            return
        node, now = self._membership[member].node, self._loop.now
        own_node = self._membership.own.request.node
        if now < max(self._quiet_until.get(node, 0), self._quiet_until.get(own_node, 0)):
            return
        if self._finds_itself_cut_off(node):
            node = own_node
        self._quiet_until[node] = now + silence.WARN_AFTER
        log(summary.node_is_quiet(node, self._options))

    def _went_silent(self, member: int) -> None:
        connection = self._connections[member]
        if self._options.can_recover:  # in case the link has failed in one direction only
            connection.send(m.Fence())
        connection.close()
        self._exit_gate.note(member, has_backlog=False)
        if member not in self._membership or self._recovery.phase is recovery.Phase.OVER:
            return
        request, job = self._membership[member], self._job
        is_running = member in self._attempt.assignments
        has_ended_well = is_running and not (job.is_alive(member) or job.is_stopping or self._options.can_recover)
        if not has_ended_well and request.node not in self._silent_nodes:
            if self._finds_itself_cut_off(request.node):
                self._step_down()
                return
            self._silent_nodes[request.node] = request.address
            if is_running and job.is_stopping:  # the summary has been about something else
                log(summary.node_lost_too(request.node, self._options))
        self._write_off(
            member, m.End("lost", 1), f"has been silent on the network for {self._options.node_timeout:g} s"
        )

    def _write_off(self, member: int, end: m.End, reason: str) -> None:
        """Gives up on a task. Those of its ranks that were still running get this end."""
        del self._connections[member]
        self._exit_gate.note(member, has_backlog=False)
        if member not in self._membership:
            return
        ranks = self._attempt.running_ranks(member) if self._job.is_alive(member) else []
        ends = [m.RankEnded(rank, end) for rank in ranks]
        for ended in ends:
            self._attempt.note(ended)
        self._step(member, recovery.Lost(reason, ends))
        for ended in ends:
            self._follow_groups(ended)

    def _finds_itself_cut_off(self, silent_node: str) -> bool:
        """Whether it is this node that has left the network, and not the one that seems silent."""
        own = self._membership.own.request
        members = (member.request for member in self._membership.present)
        others = dict.fromkeys(one.address for one in members if one.node not in (own.node, silent_node))
        address = own.chosen_address or self._membership.address
        return network.is_cut_off(address, list(others), self._server.assignments[self._own].job.ports.store)

    def _step_down(self) -> None:
        """Ends the job on this node, which is the lost one. The backup reporter prints that, on the other side."""
        own_node = self._membership.own.request.node
        self._is_silent, self._is_cut_off = not self._options.rejoins, True
        self._server.hang_up()
        self._step(self._own, recovery.CutOff())
        if self._job.is_alive(self._own):
            for rank in self._attempt.running_ranks(self._own):
                self._task_changed(self._own, m.RankEnded(rank, m.End("lost", 1)))
        for member in self._membership.present:
            if member.request.node != own_node:
                self._connections[member.id].close()
                self._write_off(member.id, m.End("unwatched"), "cannot be reached from the coordinator's node")
            elif self._options.can_recover:
                self._connections[member.id].send(m.Fence())

    # The state machine, and its actions.

    def _step(self, member: int, event: recovery.Event) -> None:
        before = self._job
        for action in self._recovery.step(member, event, self._loop.now):
            self._act(action)
        job = self._job
        if job.attempt == before.attempt and self._recovery.phase is not recovery.Phase.OVER:
            self._record_change(before, job)
        self._alarm.set(self._recovery.next_deadline(self._loop.now))

    def _record_change(self, before: state.Job, job: state.Job) -> None:
        """The scheduler may kill this process before the job ends, so the report is saved once an outcome shows."""
        if before.phase is state.Phase.STARTING and job.phase is state.Phase.RUNNING:
            self._report.note_work_begun()
            if job.attempt > 0 or self._membership.own.request.requeues:
                self._report.save("running")
        if job.is_interrupted and not before.is_interrupted:
            self._report.note_work_stopped()
        if (job.cause and not before.cause) or (job.has_answered_signal and not before.has_answered_signal):
            self._report.save(self._outcome())
            if job.cause and not self._options.has_attempts:  # mpirun may not leave the job its grace
                self._save_record()

    def _save_record(self) -> None:
        if self._recovery.phase is not recovery.Phase.OVER:
            has_failed = self._report.failure and not self._options.has_attempts
            outcome = "signalled" if self._report.hang and self._job.signalled else "running"
            self._report.save_record("failed" if has_failed else outcome, self._recovery.status)

    def _act(self, action: recovery.Action) -> None:
        match action:
            case state.Send(message, None):
                self._send_to_running(message)
            case state.Send(m.Release(), self._own):  # this task must stay to the end
                pass
            case state.Send(message, int(member)):
                self._send(message, [member])
            case recovery.Summarize():
                self._announce(action)
            case state.Log(text):
                log(text)
            case state.CollectStacks():
                self._survey.take(self._attempt.ranks, _STACKS_WAIT, self._collected, groups=bool(self._job.suspects))
            case recovery.BeginAttempt(assignments):
                for member, assignment in assignments.items():
                    self._connections[member].send(assignment)
                self._follow_attempt(assignments)
            case recovery.EndAttempt(reason):
                self._end_attempt(reason)
            case recovery.FailStart(text, host):
                if self._report.failure:
                    log(text)
                else:
                    self._report.fail(Failure("start-up", None, host, self._recovery.status, text))
                self._copy_to_other_logs(text)
            case recovery.Resign(status):
                self._resign(status)
            case recovery.Finish():
                self._finish(action)

    def _end_attempt(self, reason: str) -> None:
        report, ranks = self._report, self._attempt.ranks
        self._hang.attempt_ended(reason, self._recovery.status)
        if (trial := self._job.first_failed_trial) and not report.failure:
            report.fail(summary.rank_failed(trial.rank, ranks, {}, self._options, 0, False), is_printed=False)
        elif report.failure and "failed first" in report.failure.summary and summary.have_all_raised(ranks):
            report.add_to_summary(f"by now, all {len(ranks)} ranks raised that exception.")
        report.end_attempt(reason)

    def _announce(self, what: recovery.Summarize) -> None:
        cause = what.cause
        failure = summary.with_lines(self._explain(cause, what.delay), *what.outlook)
        hint = self._attempt.ranks[failure.rank].hint if failure.rank is not None else ""
        is_said_elsewhere = self._is_silent and cause.suspect and cause.kind != "problem" and not hint
        self._report.note_work_stopped(seconds_ago=self._seconds_since(cause))
        self._report.fail(failure, is_printed=not is_said_elsewhere)
        self._copy_to_other_logs(failure.summary)

    def _copy_to_other_logs(self, text: str) -> None:
        """Each pod has a log of its own, and a Job that fails may delete the first pod with its log."""
        members = (one.id for one in self._membership.present if self._membership.has_another_log(one.request))
        self._send(m.Summary(text), members)

    def _seconds_since(self, cause: state.RootCause) -> float:
        """How long ago the work stopped. A silence, a stall and a timeout each show only after their limit."""
        options, suspect = self._options, cause.suspect
        if not suspect:
            return (options.stall_timeout or 0) if cause.kind == "stall" else options.init_timeout
        return self._loop.now - suspect.time + (options.node_timeout if cause.kind == "lost" else 0)

    def _explain(self, cause: state.RootCause, delay: float) -> Failure:
        """The failure as the summary and the report give it."""
        ranks, options = self._attempt.ranks, self._options
        if suspect := cause.suspect:
            self._attempt.fix_end(suspect.rank, suspect.end)
            outlasted = suspect is self._job.first_signal_exit
            return summary.rank_failed(suspect.rank, ranks, self._snapshots, options, delay, outlasted)
        if cause.kind == "stall":
            return summary.stalled(ranks, self._snapshots, options, cause.status)
        return summary.late_start(ranks, options, cause.status)

    def _culprit(self, suspect: state.Suspect) -> int | None:
        """The task that a failure is blamed on. After a timeout, it is that of the rank which never came."""
        if summary.have_all_raised(self._attempt.ranks):
            return None
        blamed = blame.timeout(suspect.rank, self._attempt.ranks, self._snapshots) if suspect.end.timed_out else None
        return self._attempt.member_of(blamed.rank) if blamed else suspect.member

    # The end.

    def _resign(self, status: int) -> None:
        self._report.save_record(self._outcome(), status, final=True)
        self._status.close()
        self._server.hang_up()
        self._report.save(self._outcome())
        for member, connection in self._connections.items():
            if member != self._own:
                connection.close()
        self._send(m.Release(status), [self._own])

    def _finish(self, finish: recovery.Finish) -> None:
        report = self._report
        self._server.close()
        self._loop.after(_DRAIN if report.failure else 0, partial(self._release, finish))
        lines = report.closing_remarks()
        if self._options.independent and report.ranks:
            from ..diagnosis import sweep

            lines.insert(0, sweep.table(report.ranks, report.log_directory or ""))
        if lines:
            console.log_at_the_end("\n".join(lines), report.signals)
        report.note_requeued(bool(finish.requeue_cause))
        report.save(self._outcome(), final=True)
        report.save_record(self._outcome(), finish.status, final=True)
        self._status.close()  # last, or else `status` would take the job for killed in between

    def _release(self, finish: recovery.Finish) -> None:
        """Lets all tasks exit. Slurm must hear from the job before that, while srun still holds up the batch script."""
        if not (finish.requeue_cause and self._requeue(finish)):
            self._deal_with_silent_nodes(finish.status)
        release = partial(self._send, m.Release(finish.status), self._connections)
        if finish.status:
            self._exit_gate.when_written(release)
        else:
            release()

    def _requeue(self, finish: recovery.Finish) -> bool:
        from . import requeue

        requeues = self._membership.own.request.requeues
        order = requeue.Order(requeues, self._options.max_requeues, finish.requeue_cause, finish.excluded)
        if requeue.requeue(order, self._report.amend_requeued):
            return True
        self._report.note_requeued(False)
        self._report.save_record(self._outcome(), finish.status, final=True)
        return False

    def _deal_with_silent_nodes(self, status: int) -> None:
        """srun waits for their tasks. Cancelling the step ends that wait, but also turns a success into status 137."""
        if not (self._silent_nodes and self._report.step) or self._is_cut_off:
            return
        from . import requeue

        if not status:
            nodes = fold_hosts(self._silent_nodes)
            log(f"the job is done. srun returns once {nodes} is back, or Slurm has set it DOWN.")
        elif not requeue.leave_to_slurm(self._silent_nodes, self._options):
            self._cancel_step()

    def _outcome(self) -> str:
        if self._report.failure:
            return "failed"
        if self._job.has_answered_signal or self._recovery.status:
            return "signalled"
        return "unwatched" if any(one.end and one.end.kind == "unwatched" for one in self._attempt.ranks) else "ok"

    # Asking the ranks, and telling the tasks.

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

    def _send_to_running(self, message: m.Message) -> None:
        self._send(message, self._attempt.assignments)

    def _send(self, message: m.Message, members: Iterable[int]) -> None:
        """Those of them that are lost are passed over."""
        line = m.encode(message)
        for member in members:
            if connection := self._connections.get(member):
                connection.send(line)
