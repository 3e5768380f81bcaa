"""The task's state machine: a pure function from a state, an event and the time to a state and actions.

One attempt, from top to bottom:

1. The assignment comes. The ranks wait until their template has loaded, and are then spawned (`_begin_attempt`).
2. Their ends go to the coordinator, with what holds for the task as a whole (`_report`).
3. If the job fails, the coordinator sends Stop. The processes are then looked at once a second. They get SIGTERM after
   the grace and SIGKILL after --kill-after, but neither while any process of the job is saving (`_inspected`).
4. Once they are gone, the task is released and exits (`_check_exit`). Or it is told to prepare for the next attempt:
   it stops all that the ranks have left, checks its node, and gets a new assignment (`_prepare`).

A spare has an assignment, and no ranks. If the coordinator is lost, the task goes through step 3 by itself, and then
exits or joins a new coordinator (`_lose_coordinator`).
"""

import math
from dataclasses import replace
from signal import SIGTERM

from ..options import Options
from ..protocol import messages as m
from ..protocol.codec import Record
from ..system.signals import ENDING_SIGNALS, SCHEDULER_SIGNALS, signal_name

_LOOK_INTERVAL = 1.0  # seconds between looks at the processes of a task that is being stopped
_MIN_QUIET = 3.0  # seconds without a write before a save counts as over; the news takes two to reach all tasks
_UNWATCHED_GRACE = 2.0  # an unwatched rank exits by itself on Stop, with the right status
_FINALIZE_WAIT = 1.0  # seconds in which an MPI_Finalize may still return
_SUMMARY_WAIT = 0.5  # without a coordinator, no task exits before the backup reporter has had time to print


class RankState(Record):
    rank: int
    has_process: bool = False
    has_reached_program: bool = False
    has_started_mpi: bool = False
    is_finalizing: bool = False
    has_ended: bool = False  # its program is over, and Python may be shutting down
    exit_code: int | None = None  # as in subprocess: negative for a signal
    is_abandoned: bool = False  # killed inside MPI_Finalize, after the program had ended well

    @property
    def is_alive(self) -> bool:
        return self.exit_code is None


class Stopping(Record):
    """How far the stop of a failed attempt has come."""

    order: m.Stop
    since: float
    term_at: float
    look_at: float  # infinite while no look is due
    spared_until: float = -math.inf  # no signal is sent before this, since a save is under way
    terminated_at: float | None = None
    is_clear: bool = False  # no process of the attempt is left


class Orphaned(Record):
    """The coordinator is lost."""

    end: m.End
    is_reporter: bool  # this task says so for the job
    fail_at: float = math.inf  # when that becomes the job's failure
    leave_at: float = -math.inf
    tells_slurm: bool = False  # once all ranks must be gone, this task has the job requeued, or its step cancelled
    is_replaced: bool = False  # it is this node that is lost, and the job goes on without it
    is_rejoining: bool = False


class Task(Record):
    options: Options
    is_watched: bool = True  # if not, the rank is followed through start-up only, and is not this process's child
    boots: bool = True  # the ranks are Python programs
    ignored_signals: frozenset[int] = frozenset()  # as the launch left them, such as SIGHUP under nohup

    # The attempt.
    assignment: m.TaskAssignment | None = None
    ranks: tuple[RankState, ...] = ()
    reported: frozenset[m.Message] = frozenset()  # what `_report` has sent
    stopping: Stopping | None = None
    abandon_at: float = math.inf
    is_fenced: bool = False  # no process of the attempt may live on, even to finish a save

    # Between two attempts.
    prepare: m.Prepare | None = None
    has_begun_check: bool = False

    # Signals from outside.
    pending_signals: tuple[int, ...] = ()  # for ranks that have no process yet
    window_end: float = -math.inf  # of the scheduler's latest signal
    term_window_end: float = -math.inf  # of its latest SIGTERM; until then, the ranks get no second one

    # The coordinator.
    is_coordinator_done: bool = False
    orphaned: Orphaned | None = None
    release: m.Release | None = None
    has_exited: bool = False

    @property
    def living(self) -> list[RankState]:
        return [rank for rank in self.ranks if rank.is_alive]

    @property
    def is_over(self) -> bool:
        """Whether nothing of the attempt is left to wait for. After a good end, a rank's children are not ours."""
        has_begun = bool(self.ranks or self.assignment)
        return has_begun and not self.living and (self.stopping is None or self.stopping.is_clear)

    @property
    def is_standby(self) -> bool:
        return self.assignment is not None and self.assignment.is_standby

    @property
    def is_backup_reporter(self) -> bool:
        return self.assignment is not None and self.assignment.job.backup_reporter == self.assignment.task


# Events, besides the coordinator's messages.


class Tick(Record):
    """Time has passed."""


class StartEarly(Record):
    """Under --rdzv-backend mpi, the task's one rank must run before the task can join."""

    rank: int


class ReadyToSpawn(Record):
    """The answer to PrepareRanks."""


class Spawned(Record):
    rank: int


class FromRank(Record):
    rank: int
    message: m.Message


class RankExited(Record):
    rank: int
    exit_code: int


class ChildExited(Record):
    """A process that is no rank, such as one that a rank has left behind."""


class SignalReceived(Record):
    """From outside the task. signals.py passes it on to the ranks that have a process."""

    number: int


class Inspected(Record):
    """The answer to Inspect."""

    has_processes: bool
    saving: str = ""  # who has written what since the last look
    has_open_file: bool = False  # at the first look, which cannot tell whether it is being written
    is_saving_elsewhere: bool = False  # without a coordinator, other tasks say so through a file


class CoordinatorLost(Record):
    end: m.End
    is_cut_off: bool = False  # it is this node that has left the network
    report_delay: float = 0  # for where the launcher is about to kill this task too


# Actions.


class PrepareRanks(Record):
    """Plan the ranks, and load the template if there is one. With no assignment, the plan comes later."""

    ranks: tuple[int, ...]
    assignment: m.TaskAssignment | None


class StandBy(Record):
    """Load the template, if there is one, and start no ranks."""

    assignment: m.TaskAssignment


class CheckNode(Record):
    """Count the GPUs, maybe run --health-check, and then send Ready."""

    runs_health_check: bool


class Rejoin(Record):
    """Look for a new coordinator. The answer is its first assignment, or Release if none comes."""

    last_attempt: m.LastAttempt


class SpawnRanks(Record):
    ranks: tuple[int, ...]


class SendPlan(Record):
    """To the rank that has started early."""

    assignment: m.TaskAssignment


class Send(Record):
    """To the coordinator."""

    message: m.Message


class SignalRanks(Record):
    ranks: tuple[int, ...]
    number: int


class AbandonRanks(Record):
    """Kill these in MPI_Finalize, and count them as having ended well."""

    ranks: tuple[int, ...]


class TellStop(Record):
    """The living ranks then skip their teardown."""

    order: m.Stop


class Inspect(Record):
    """Look at the ranks and their descendants."""


class TerminateDescendants(Record):
    """Send SIGTERM to those that have not had it."""


class KillAll(Record):
    """Send SIGKILL to the ranks and their descendants."""


class LetRankGo(Record):
    """Close the connection to an unwatched rank, which waits for that."""


class ReportAlone(Record):
    """Print a rank's failure, for which there is no coordinator yet."""

    ended: m.RankEnded


class ReportLoss(Record):
    """Print that the coordinator is lost: as a failure, a pod's copy of that, beside another, a warning or a wait."""

    end: m.End
    meaning: str  # "failure", "copy", "also", "warning" or "rejoin"


class Exit(Record):
    status: int
    signal: int | None = None  # to die of, as a rank has
    tells_slurm: bool = False  # of the coordinator's loss


Transition = tuple[Task, list[Record]]


def step(task: Task, event: Record, now: float) -> Transition:
    """The caller owes a Tick at `next_deadline`."""
    if task.has_exited:
        return task, []
    task, actions = _apply(task, event, now)
    for rule in (_check_orphaned, _check_look, _check_abandon, _report, _check_prepared, _check_exit):
        task, more = rule(task, now)
        actions += more
    return task, actions


def next_deadline(task: Task) -> float | None:
    deadline = task.abandon_at
    if task.stopping:
        deadline = min(deadline, task.stopping.look_at)
    if task.orphaned:
        deadline = min(deadline, task.orphaned.fail_at)
        if task.is_over and task.release:
            deadline = min(deadline, _leaves_at(task))
    return None if task.has_exited or deadline == math.inf else deadline


def _apply(task: Task, event: Record, now: float) -> Transition:
    match event:
        case m.TaskAssignment(is_standby=True):
            return _stand_by(task, event)
        case m.TaskAssignment() if task.ranks and not task.assignment:
            return replace(task, assignment=event), [SendPlan(event)]
        case m.TaskAssignment():
            return _begin_attempt(task, tuple(place.rank for place in event.ranks), event)
        case StartEarly(rank):
            return _begin_attempt(task, (rank,), None)
        case ReadyToSpawn():
            return task, [SpawnRanks(tuple(rank.rank for rank in task.living if not rank.has_process))]
        case Spawned(rank):
            return _spawned(task, rank)
        case FromRank(rank, message):
            return _from_rank(task, rank, message, now)
        case RankExited(rank, exit_code):
            return _look_if_ranks_are_gone(_with_rank(task, rank, exit_code=exit_code), now), []
        case ChildExited():
            return _look_if_ranks_are_gone(task, now), []
        case SignalReceived():
            return _signal_received(task, event, now)
        case m.Stop() if not task.stopping:
            return _begin_stop(task, event, now)
        case m.Prepare():
            return _prepare(task, event, now)
        case m.Fence():
            return replace(task, is_fenced=True), [KillAll()]
        case Inspected():
            return _inspected(task, event, now)
        case m.Saving():
            return _spare(task, _quiet_time(task), now), []
        case m.AbandonFinalize():
            return _abandon_soon(task, now), []
        case m.CoordinatorDone():
            return replace(task, is_coordinator_done=True), []
        case m.Release() if not task.release:
            return replace(task, release=event), []
        case CoordinatorLost() if not task.release:
            return _lose_coordinator(task, event, now)
    return task, []


def _with_rank(task: Task, rank: int, **changes: bool | int) -> Task:
    ranks = tuple(replace(one, **changes) if one.rank == rank else one for one in task.ranks)  # type: ignore[arg-type]
    return replace(task, ranks=ranks)


# Starting.


def _begin_attempt(task: Task, ranks: tuple[int, ...], assignment: m.TaskAssignment | None) -> Transition:
    """Forgets the last attempt. A signal that has come since its end is for the new ranks."""
    signals = task.pending_signals
    task = replace(_without_attempt(task), assignment=assignment, ranks=tuple(map(RankState, ranks)))
    attempt = assignment.job.attempt if assignment else 0
    actions: list[Record] = [Send(m.AttemptBegun(attempt)), PrepareRanks(ranks, assignment)]
    for number in signals:
        task, more = _signal_waiting_ranks(task, number)
        actions += more
    return task, actions


def _without_attempt(task: Task) -> Task:
    task = replace(task, ranks=(), reported=frozenset(), stopping=None, abandon_at=math.inf, is_fenced=False)
    return replace(task, prepare=None, pending_signals=(), is_coordinator_done=False)


def _stand_by(task: Task, assignment: m.TaskAssignment) -> Transition:
    """A task that has come from a lost coordinator may still be stopping its ranks, and goes on with that."""
    if task.release:
        return task, []
    if task.orphaned:
        task = replace(task, orphaned=None, prepare=None, is_coordinator_done=False)
    else:
        task = _without_attempt(task)
    return replace(task, assignment=assignment), [StandBy(assignment)]


def _prepare(task: Task, prepare: m.Prepare, now: float) -> Transition:
    """Stops the last attempt's processes once more, now with those that have left the process group."""
    task = replace(task, prepare=prepare, has_begun_check=False, pending_signals=())
    if task.ranks and task.is_over:
        return _begin_stop(task, m.Stop(0, 0), now)
    return task, []


def _check_prepared(task: Task, now: float) -> Transition:
    if task.prepare and task.is_over and not (task.has_begun_check or task.release):
        return replace(task, has_begun_check=True), [CheckNode(task.prepare.runs_health_check)]
    return task, []


def _spawned(task: Task, rank: int) -> Transition:
    task = _with_rank(task, rank, has_process=True)
    actions: list[Record] = [SignalRanks((rank,), number) for number in task.pending_signals]
    if all(one.has_process for one in task.living):
        task = replace(task, pending_signals=())
    return task, actions


def _signal_waiting_ranks(task: Task, number: int) -> Transition:
    """Gives a signal to the ranks that have no process yet. It ends them if it would end one, and else it is kept."""
    waiting = [rank.rank for rank in task.living if not rank.has_process]
    if not waiting:
        return task, []
    if number not in ENDING_SIGNALS or number in task.ignored_signals:
        return replace(task, pending_signals=(*task.pending_signals, number)), []
    return _end_waiting_ranks(task, number)


def _end_waiting_ranks(task: Task, number: int) -> Transition:
    actions: list[Record] = []
    for rank in task.living:
        if not rank.has_process:
            task = _with_rank(task, rank.rank, has_ended=True, exit_code=-number)
            actions.append(Send(m.RankEnded(rank.rank, m.End("signal", 128 + number))))
    return replace(task, pending_signals=()), actions


# Running.


def _from_rank(task: Task, rank: int, message: m.Message, now: float) -> Transition:
    """Notes what a rank says of itself. Most of it goes on to the coordinator."""
    match message:
        case m.MpiStarted():
            return _with_rank(task, rank, has_started_mpi=True), []
        case m.Finalizing():
            return _with_rank(task, rank, is_finalizing=True), []
        case m.PhaseChanged(_, "program"):
            task = _with_rank(task, rank, has_reached_program=True)
        case m.RankEnded(_, end):
            task = _with_rank(task, rank, has_ended=True)
            if not task.is_watched:  # there is no exit to wait for
                task = _look_if_ranks_are_gone(_with_rank(task, rank, exit_code=end.status), now)
            if not task.assignment:
                needs_report = end.status != 0 and not task.stopping
                return replace(task, release=m.Release()), [ReportAlone(message)] if needs_report else []
    return task, [Send(message)]


def _signal_received(task: Task, event: SignalReceived, now: float) -> Transition:
    actions: list[Record] = []
    if event.number in SCHEDULER_SIGNALS - task.ignored_signals:
        task = replace(task, window_end=now + task.options.signal_window)
        if event.number == SIGTERM:
            task = replace(task, term_window_end=task.window_end)
        actions.append(Send(m.Signalled(signal_name(event.number))))
        if task.orphaned and task.orphaned.is_rejoining:
            task = replace(task, release=m.Release())
        if task.prepare:  # the next attempt's assignment may be on its way already
            task = replace(task, pending_signals=(*task.pending_signals, event.number))
    task, more = _signal_waiting_ranks(task, event.number)
    return task, actions + more


def _report(task: Task, now: float) -> Transition:
    """Tells the coordinator what holds for the task as a whole. Each fact is sent once in an attempt."""
    facts = [fact for fact in _facts(task) if fact not in task.reported]
    if not facts:
        return task, []
    actions: list[Record] = [Send(fact) for fact in facts]
    if m.TaskExited(stays=False) in facts and not task.is_watched:
        actions.append(LetRankGo())
    return replace(task, reported=task.reported.union(facts)), actions


def _facts(task: Task) -> list[m.Message]:
    facts: list[m.Message] = []
    living = task.living
    if task.ranks and all(rank.has_reached_program for rank in task.ranks):
        facts.append(m.TaskStarted())
    has_skipped_finalize = task.is_watched and any(
        rank.has_started_mpi and not rank.is_alive and not rank.is_finalizing for rank in task.ranks
    )
    if has_skipped_finalize:
        facts.append(m.SkippedFinalize())
    if living and all(rank.is_finalizing for rank in living):
        facts.append(m.Finalizing())
    if task.ranks and task.is_over:
        # Launchers kill the job, or its output, when a task exits badly or without MPI_Finalize.
        has_failed = any(rank.exit_code or rank.is_abandoned for rank in task.ranks)
        may_go_on = task.options.has_attempts or task.options.max_requeues > 0
        is_needed = may_go_on or (task.is_watched and task.is_backup_reporter)
        facts.append(m.TaskExited(stays=has_failed or has_skipped_finalize or is_needed))
    return facts


def _abandon_soon(task: Task, now: float) -> Task:
    return replace(task, abandon_at=min(task.abandon_at, now + _FINALIZE_WAIT))


def _check_abandon(task: Task, now: float) -> Transition:
    """Kills the ranks that wait in MPI_Finalize in vain. Their Python has shut down, so they have nothing to save."""
    if now < task.abandon_at:
        return task, []
    stuck = tuple(rank.rank for rank in task.living if rank.is_finalizing)
    for rank in stuck:
        task = _with_rank(task, rank, is_abandoned=True)
    return replace(task, abandon_at=math.inf), [AbandonRanks(stuck)]


# Stopping.


def _begin_stop(task: Task, order: m.Stop, now: float) -> Transition:
    delay = order.delay
    if not any(rank.has_reached_program for rank in task.ranks):  # there is nothing to save
        delay = 0 if task.is_watched else _UNWATCHED_GRACE
    task = replace(task, stopping=Stopping(order, since=now, term_at=now + delay, look_at=now))
    task, actions = _end_waiting_ranks(task, SIGTERM)
    return task, [*actions, TellStop(order)]


def _look_if_ranks_are_gone(task: Task, now: float) -> Task:
    """Brings the next look forward, so that a restart does not wait for it."""
    if task.stopping and not task.stopping.is_clear and not task.living:
        return _with_stopping(task, look_at=now)
    return task


def _check_look(task: Task, now: float) -> Transition:
    if task.stopping and now >= task.stopping.look_at:
        return _with_stopping(task, look_at=now + _LOOK_INTERVAL), [Inspect()]
    return task, []


def _inspected(task: Task, seen: Inspected, now: float) -> Transition:
    """Sends the signal that is due, unless a save is under way. Signals are sent nowhere else in a stop."""
    assert task.stopping
    actions: list[Record] = []
    if seen.saving or seen.is_saving_elsewhere:
        task = _spare(task, _quiet_time(task), now)
    elif seen.has_open_file:
        task = _spare(task, _MIN_QUIET, now)
    if seen.saving:
        actions.append(Send(m.Saving(seen.saving, is_holding_up=_signal_due_at(task) <= now < _spared_until(task))))
    if not (task.living or seen.has_processes):
        task = _with_stopping(task, is_clear=True)
    elif task.is_fenced:
        actions.append(KillAll())
    elif now >= max(_signal_due_at(task), _spared_until(task)):
        task, more = _escalate(task, now)
        actions += more
    elif not task.living and now >= _spared_until(task):  # only the ranks' children are left
        actions.append(TerminateDescendants())
    return _with_stopping(task, look_at=_next_look(task, now)), actions


def _signal_due_at(task: Task) -> float:
    """When the next signal would be sent, if nothing were saving."""
    assert task.stopping
    if task.stopping.terminated_at is None:
        return task.stopping.term_at
    return task.stopping.terminated_at + task.options.kill_after


def _escalate(task: Task, now: float) -> Transition:
    """SIGTERM the first time, and SIGKILL after that."""
    assert task.stopping
    if task.stopping.terminated_at is not None:
        return task, [KillAll()]
    task = _abandon_soon(_with_stopping(task, terminated_at=now), now)
    if not task.living:
        return task, [TerminateDescendants()]
    if now < task.term_window_end:
        return task, []
    running = tuple(rank.rank for rank in task.living if not rank.has_ended)  # the others may finish their shutdown
    actions: list[Record] = [SignalRanks(running, SIGTERM)]
    if not task.boots:  # a shell script does not pass it on
        actions.append(TerminateDescendants())
    return task, actions


def _next_look(task: Task, now: float) -> float:
    assert task.stopping
    if task.stopping.is_clear:  # a task that is to tell Slurm must still see the saves of others
        return now + _LOOK_INTERVAL if task.orphaned and task.orphaned.tells_slurm else math.inf
    due = max(_signal_due_at(task), _spared_until(task))
    if due > now:
        return min(due, now + _LOOK_INTERVAL)
    return now + _LOOK_INTERVAL / 10  # SIGKILL is next, or has been sent and takes a moment


def _quiet_time(task: Task) -> float:
    """How long after a write the next signal waits: as long as it would have waited after the step before it."""
    has_terminated = task.stopping is not None and task.stopping.terminated_at is not None
    return max(_MIN_QUIET, task.options.kill_after if has_terminated else task.options.grace)


def _spare(task: Task, seconds: float, now: float) -> Task:
    if not task.stopping:
        return task
    until = min(now + seconds, task.stopping.since + task.options.signal_window)
    return _with_stopping(task, spared_until=max(until, task.stopping.spared_until))


def _spared_until(task: Task) -> float:
    return task.stopping.spared_until if task.stopping else -math.inf


def _with_stopping(task: Task, **changes: bool | float) -> Task:
    assert task.stopping
    return replace(task, stopping=replace(task.stopping, **changes))  # type: ignore[arg-type]


# The loss of the coordinator.


def _lose_coordinator(task: Task, lost: CoordinatorLost, now: float) -> Transition:
    """The connection has broken before the release. Whether that is a failure depends on what came before."""
    has_finished = (task.is_coordinator_done or task.options.independent) and not task.stopping
    if _can_rejoin(task) and not has_finished:
        return _rejoin(task, lost.end, now)
    is_replaced = lost.is_cut_off and task.options.replaces_nodes and not task.options.rejoins
    orphaned = Orphaned(lost.end, is_reporter=task.is_backup_reporter and not lost.is_cut_off, is_replaced=is_replaced)
    if task.stopping and not task.prepare:  # the job has its summary, but srun would wait for a silent node's tasks
        orphaned = replace(orphaned, tells_slurm=_must_tell_slurm(task, orphaned))
        task = _with_stopping(replace(task, orphaned=orphaned, release=m.Release()), look_at=now)
        return task, [ReportLoss(lost.end, "also")] if orphaned.tells_slurm and lost.end.kind == "lost" else []
    if has_finished and not task.is_fenced:
        task = replace(task, orphaned=orphaned, release=m.Release())
        return task, [ReportLoss(lost.end, "warning")] if orphaned.is_reporter and task.is_watched else []
    if now < task.window_end and not (task.is_fenced or task.options.max_requeues or task.prepare):
        # The scheduler may have ended that task, while others still save.
        return replace(task, orphaned=replace(orphaned, fail_at=task.window_end), release=m.Release()), []
    return replace(task, orphaned=replace(orphaned, fail_at=now + lost.report_delay)), []


def _can_rejoin(task: Task) -> bool:
    if not (task.options.rejoins and task.assignment):
        return False
    return task.assignment.job.restarts < task.options.max_restarts


def _rejoin(task: Task, end: m.End, now: float) -> Transition:
    """Stops the ranks, and meanwhile looks for a new coordinator, which then waits until they are gone.

    A task that has had a signal does so too, but exits with its ranks.
    """
    assert task.assignment
    job = task.assignment.job
    last = m.LastAttempt(job.run, job.attempt, job.restarts, None if task.is_standby else task.assignment.task)
    actions: list[Record] = []
    order = _stop_after(task, end)
    if now < task.window_end:
        task, order = replace(task, release=m.Release()), replace(order, delay=max(order.delay, task.window_end - now))
    if task.is_over or not task.stopping:
        task, actions = _begin_stop(task, order, now)
    task = replace(task, orphaned=Orphaned(end, is_reporter=False, is_rejoining=True), prepare=None)
    if not task.release:
        actions.append(ReportLoss(end, "rejoin"))
    return task, [*actions, Rejoin(last)]


def _stop_after(task: Task, end: m.End) -> m.Stop:
    """The order that the coordinator would have given. A node's silence has been part of the grace."""
    options = task.options
    return m.Stop(end.status, max(0, options.grace - options.node_timeout) if end.kind == "lost" else options.grace)


def _must_tell_slurm(task: Task, orphaned: Orphaned) -> bool:
    return orphaned.is_reporter and (orphaned.end.kind == "lost" or task.options.max_requeues > 0)


def _check_orphaned(task: Task, now: float) -> Transition:
    """Makes the coordinator's loss the job's failure, and stops the ranks."""
    orphaned = task.orphaned
    if not orphaned or now < orphaned.fail_at:
        return task, []
    tells_slurm = _must_tell_slurm(task, orphaned)
    orphaned = replace(orphaned, fail_at=math.inf, leave_at=now + _SUMMARY_WAIT, tells_slurm=tells_slurm)
    task = replace(task, orphaned=orphaned, release=m.Release(), prepare=None)
    task, actions = _begin_stop(task, _stop_after(task, orphaned.end), now)
    if orphaned.is_reporter or task.options.in_pod:
        actions.insert(0, ReportLoss(orphaned.end, "failure" if orphaned.is_reporter else "copy"))
    return task, actions


def _leaves_at(task: Task) -> float:
    """The earliest time for the exit. Only the coordinator knew when the other tasks' ranks have exited.

    So a task that is to tell Slurm waits until they must have.
    """
    if not task.orphaned:
        return -math.inf
    if task.is_fenced or not (task.orphaned.tells_slurm and task.stopping):  # a fence stands on all nodes at once
        return task.orphaned.leave_at
    last_term = max(task.stopping.since + task.stopping.order.delay, task.stopping.spared_until)
    return last_term + task.options.kill_after + _MIN_QUIET


# The exit.


def _check_exit(task: Task, now: float) -> Transition:
    if not (task.release and task.is_over and now >= _leaves_at(task)):
        return task, []
    codes = [rank.exit_code or 0 for rank in task.ranks]
    status = _exit_status(task, task.release, codes)
    has_died_of_it = status > 128 and 128 - status in codes
    tells_slurm = task.orphaned is not None and task.orphaned.tells_slurm
    return replace(task, has_exited=True), [Exit(status, status - 128 if has_died_of_it else None, tells_slurm)]


def _exit_status(task: Task, release: m.Release, codes: list[int]) -> int:
    """srun returns the highest status of all tasks. So all give the root cause's, and one that is replaced gives 0."""
    if task.orphaned and task.orphaned.is_replaced:
        return 0
    if task.options.rejoins and release.status:  # whatever its ranks have said, a deleted pod has not finished
        return release.status
    if (task.prepare or task.is_standby) and not task.orphaned:
        return release.status
    if task.stopping:
        return task.stopping.order.status
    if any(rank.is_abandoned for rank in task.ranks) or (task.options.independent and release.status):
        return release.status
    return max((128 - code if code < 0 else code for code in codes), default=0)
