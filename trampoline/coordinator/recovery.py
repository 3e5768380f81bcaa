"""The job from one attempt to the next: restarts, spares, joins and requeues. There is no I/O here.

One lost node, from top to bottom:

1. Its tasks leave the membership, and state.py stops the attempt (`_lose`).
2. Once all ranks are gone, the job restarts, is requeued, or ends (`_check_attempt`).
3. For either of the first two, each task stops what its ranks have left, and checks its node (`_prepare`).
4. When all are ready, a spare gets the lost node's ranks. With too few nodes, the job waits, or is requeued after all
   (`_check_ready`).

    PREPARING <-> RUNNING -> CLEARING (before a requeue) -> OVER
"""

import math
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..options import Options
from ..protocol import messages as m
from ..system.ranges import count_of, fold_hosts
from ..system.signals import ENDING_SIGNALS
from . import state
from .layout import node_of
from .membership import Assignments, Lineup, Membership
from .outside_signals import OutsideSignals, is_warning
from .state import Log, Send
from .time_limit import TimeLimit

_WARNING_INTERVAL = 5.0  # seconds between tries, until some rank has a handler for the default --save-signal
_MAX_PROBLEMS = 8  # nodes whose failed checks are printed at one time
_GROWTH_WAIT = 3.0  # seconds for more nodes to join, so that one restart takes them all in
_WOULD_COME_AGAIN = ("problem", "start-up")


class Phase(Enum):
    PREPARING = auto()
    RUNNING = auto()
    CLEARING = auto()
    OVER = auto()


# Events, besides those of state.py.


@dataclass(frozen=True)
class Joined:
    """The member has come while the job runs."""


@dataclass(frozen=True)
class Lost:
    """The member's connection has broken."""

    reason: str  # "has been silent on the network for 10 s"
    ends: Sequence[m.RankEnded] = ()  # of those of its ranks that were still running


@dataclass(frozen=True)
class CutOff:
    """It is the coordinator's node that has left the network. The other side may go on without it."""


@dataclass(frozen=True)
class Allocation:
    """What Slurm has just said of the job."""

    limit: TimeLimit | None
    batch_host: str


# Actions, besides those of state.py.


@dataclass(frozen=True)
class Summarize:
    """Stands for state.Announce."""

    cause: state.RootCause
    delay: float
    outlook: Sequence[str]  # the summary's last lines, on what follows


@dataclass(frozen=True)
class BeginAttempt:
    assignments: Assignments


@dataclass(frozen=True)
class EndAttempt:
    reason: str  # as in the report


@dataclass(frozen=True)
class FailStart:
    """An attempt cannot begin. Print this, and record it."""

    text: str
    host: str | None


@dataclass(frozen=True)
class Resign:
    """The coordinator's task has been told to leave. Hang up, so that the others wait for a new coordinator."""

    status: int


@dataclass(frozen=True)
class Finish:
    """Save the report, have Slurm requeue the job if there is a cause, and release all tasks."""

    status: int
    requeue_cause: str = ""
    excluded: tuple[str, ...] = ()


Event = state.Event | Joined | Lost | CutOff | Allocation
Action = state.Action | Summarize | BeginAttempt | EndAttempt | FailStart | Resign | Finish


class Recovery:
    """Takes every event of the job, and passes on to state.py those that concern the attempt.

    `culprit` gives the task that a root cause is blamed on, or None if it is the program's own fault.
    """

    def __init__(
        self, options: Options, membership: Membership, culprit: Callable[[state.Suspect], int | None]
    ) -> None:
        self.job = state.start(options, (), attempt=-1, start_by=math.inf)  # the latest attempt; at first an empty one
        self.phase = Phase.PREPARING
        self.bad_nodes: dict[str, str] = {}  # each node that has been lost or put aside, with the reason
        self._options = options
        self._membership = membership
        self._culprit = culprit
        self._running: dict[int, m.TaskAssignment] = {}
        self._released: set[int] = set()  # tasks that have finished, and have been let go
        self._status = 0  # where it is not the attempt's

        # Since the latest attempt has begun.
        self._failed_nodes: dict[str, None] = {}  # those that it needed, in order
        self._planned_end = ""  # the reason, if it is ended without a failure
        self._is_final = False  # its summary has said that no restart follows
        self._problems: dict[str, str] = {}  # by node: what its check has found, until that is printed
        self._unready: set[int] = set()
        self._gives_up_at = math.inf  # the end of the wait for more nodes
        self._grows_at = math.inf

        # Nodes.
        self._last_blamed: tuple[int, object] = (-1, None)  # an attempt, and the node of its root cause
        self._unhealthy: set[str] = set()
        self._batch_host = ""
        self._is_cut_off = False

        # Signals and the time limit.
        self._signals = OutsideSignals(options)
        self._dismissed: set[int] = set()  # the leavers that have been told to exit
        self._limit: TimeLimit | None = None
        self._tried_warning_at = -math.inf
        self._is_out_of_time = False

    @property
    def status(self) -> int:
        return self.job.status or self._status

    @property
    def can_do_without_coordinator(self) -> bool:
        """Whether the other tasks may just carry on if the coordinator is lost once its own ranks have ended."""
        job = self.job
        return not (self._options.can_recover and (job.suspects or job.is_stopping or job.signalled))

    def is_current(self, member: int, message: m.Message) -> bool:
        """False for what a task says of the ranks of an earlier attempt."""
        is_about_the_task = isinstance(message, m.Ready | m.Notice | m.StacksWanted | m.OutputBacklog)
        return member in self._membership and (is_about_the_task or self.job.is_about_this_attempt(member, message))

    def start(self, assignments: Assignments, start_by: float) -> list[Action]:
        """Takes over from the rendezvous, which has either begun the first attempt or put all tasks on standby."""
        if all(one.is_standby for one in assignments.values()):
            return self._prepare(Phase.PREPARING)
        self._begin(assignments, start_by)
        return []

    def step(self, member: int, event: Event, now: float) -> list[Action]:
        """`member` is the task that the event came from. The caller owes a Tick at `next_deadline`."""
        if self.phase is Phase.OVER:
            return []
        actions = self._apply(member, event, now)
        for rule in (self._check_leavers, self._check_growth, self._check_time, self._check_attempt, self._check_ready):
            if self.phase is not Phase.OVER:
                actions += rule(now)
        return actions

    def next_deadline(self, now: float) -> float | None:
        if self.phase is Phase.OVER:
            return None
        deadlines = [self._gives_up_at, self._grows_at, self._signals.leave_at]
        if self._limit:
            warning = max(self._limit.warn_at, self._tried_warning_at + _WARNING_INTERVAL)
            deadlines += [warning, self._limit.stop_at, self._limit.requeue_at]
        deadlines = [when for when in deadlines if now < when < math.inf]
        if self.phase is Phase.RUNNING and (attempts := state.next_deadline(self.job)) is not None:
            deadlines.append(attempts)
        return min(deadlines, default=None)

    # Events.

    def _apply(self, member: int, event: Event, now: float) -> list[Action]:
        match event:
            case Joined():
                return self._join(member, now)
            case Lost():
                return self._lose(member, event, now)
            case CutOff():
                self._is_cut_off = True
            case Allocation(limit, batch_host):
                self._limit, self._batch_host = limit, batch_host
            case m.Ready():
                self._note_ready(member, event)
            case _:
                if isinstance(event, m.Signalled):
                    self._note_signal(member, event.name, now)
                elif isinstance(event, m.TaskExited) and not event.stays:
                    self._released.add(member)
                if member in self._running or not isinstance(event, m.Message):
                    return self._step_attempt(member, event, now)
        return []

    def _step_attempt(self, member: int, event: state.Event, now: float) -> list[Action]:
        if self.phase is not Phase.RUNNING:
            return []
        self.job, actions = state.step(self.job, member, event, now)
        return [self._summarize(one, now) if isinstance(one, state.Announce) else one for one in actions]

    def _summarize(self, announce: state.Announce, now: float) -> Summarize:
        """Adds that the job restarts, or why it does not, if the user has asked for restarts."""
        cause, outlook = announce.cause, []
        self._is_final = True
        if self._options.has_attempts and not self._is_warned(now):
            suspect = cause.suspect
            culprit = self._culprit(suspect) if suspect and not (suspect.end.secondary or self._failed_nodes) else None
            if suspect and culprit is not None:
                outlook += self._blame(culprit, suspect.end)
            obstacle = self._obstacle(now)
            self._is_final = bool(obstacle)
            count = f"restart {self._membership.restarts + 1} of {self._options.max_restarts}"
            outlook.append(f"no restart: {obstacle}." if obstacle else f"restarting all ranks ({count}).")
        return Summarize(cause, announce.delay, outlook)

    def _blame(self, member: int, end: m.End) -> list[str]:
        """Puts a node aside that is the root cause twice in a row. Returns the lines that say so."""
        node, name = node_of(self._membership[member]), self._membership[member].node
        is_repeat = self._last_blamed == (self.job.attempt - 1, node)
        self._last_blamed = (self.job.attempt, node)
        if not is_repeat:
            return []
        has_spare = len(self._membership.pick(without=[node])) >= len(self._running)
        # With no spare, only a crash counts. An error of the program's own would follow it into every allocation.
        is_crash = end.kind == "signal" and not end.out_of_memory
        if not (has_spare or (is_crash and self._has_requeues_left and self._running[member].job.nodes > 1)):
            return []
        self._put_aside(member, "was the root cause twice in a row")
        return [f"{name} was the root cause twice in a row, so it runs no more ranks."]

    def _join(self, member: int, now: float) -> list[Action]:
        standby = self._membership.assign([])[member]
        actions: list[Action] = [Send(replace(standby, job=replace(standby.job, backup_reporter=None)), member)]
        self.bad_nodes.pop(standby.node, None)
        self._unhealthy.discard(standby.node)
        if self.phase is Phase.PREPARING:
            self._unready.add(member)
            actions.append(Send(m.Prepare(runs_health_check=True), member))
        elif self.phase is Phase.RUNNING:
            self._grows_at = min(self._grows_at, now + _GROWTH_WAIT)
        return actions

    def _lose(self, member: int, lost: Lost, now: float) -> list[Action]:
        name = self._membership[member].node
        reason = "has left on SIGTERM" if member in self._signals.leavers else lost.reason
        is_news = name not in self.bad_nodes
        self._membership.remove(member)
        self._unready.discard(member)
        self._signals.leavers.discard(member)
        if member in self._released:
            return []
        self.bad_nodes.setdefault(name, reason)
        if member in self._running or self.phase is Phase.PREPARING:
            self._failed_nodes[name] = None
        if member not in self._running:
            return [Log(f"warning: the spare {name} {reason}.")] if is_news and not self._is_cut_off else []
        if not self.job.is_alive(member):
            return []
        events = (*lost.ends, m.TaskExited(stays=True))
        return [action for event in events for action in self._step_attempt(member, event, now)]

    def _note_ready(self, member: int, ready: m.Ready) -> None:
        self._unready.discard(member)
        if ready.ports:
            self._membership.set_ports(member, ready.ports)
        name = self._membership[member].node
        if ready.problem and self.phase is Phase.PREPARING:
            if name not in self._unhealthy:
                self._problems[name] = ready.problem
            self._put_aside(member, ready.problem.partition("\n")[0].rstrip("."))

    def _put_aside(self, member: int, reason: str) -> None:
        name = self._membership[member].node
        self._membership.bar(member)
        self._unhealthy.add(name)
        self._failed_nodes[name] = None
        self.bad_nodes[name] = reason

    def _note_signal(self, member: int, name: str, now: float) -> None:
        if self.phase is Phase.RUNNING and member not in self._running:  # a spare has no ranks to take it
            if signal.Signals[name] not in ENDING_SIGNALS:
                return
            name = "SIGTERM"
        is_our_warning = self._limit is not None and now >= self._limit.warn_at
        if not (self._signals.is_for_the_job(member, name, len(self._membership), now) or is_our_warning):
            return
        if self._has_failed_for_good(now) and is_warning(name, self._limit, now):
            return
        self._signals.open_window(name, self._limit, now)
        if self.phase is Phase.PREPARING and not self._status:
            self._status = 128 + signal.Signals[name]

    # What stands in the way of going on.

    @property
    def _has_requeues_left(self) -> bool:
        return self._membership.own.request.requeues < self._options.max_requeues

    def _is_warned(self, now: float) -> bool:
        return self._options.follows_time_limit and (
            self._is_out_of_time or self._ends_by(self._signals.warned_until, now)
        )

    def _is_signalled(self, now: float) -> bool:
        return self._ends_by(self._signals.signalled_until, now)

    def _ends_by(self, window_end: float, now: float) -> bool:
        """Whether a signal's window is still open, or was so when the attempt began to end."""
        first = self.job.first_signal_exit or (self.job.cause.suspect if self.job.cause else None)
        return (first.time if first else now) <= window_end

    def _has_failed_for_good(self, now: float) -> bool:
        """Whether the job is ending in a failure. That alone decides on a requeue, whatever warning comes meanwhile."""
        is_failing = self.phase is Phase.RUNNING and self.job.cause is not None
        return is_failing and not self._is_warned(now) and self._is_final

    def _obstacle(self, now: float) -> str:
        """Why there can be no further attempt. Empty if there can."""
        options, cause = self._options, self.job.cause
        if self._is_cut_off:
            return "this node is cut off from the others"
        if self._is_signalled(now):
            return "the job has had a signal from outside"
        has_timed_out = cause and cause.suspect and cause.suspect.end.timed_out
        if cause and cause.kind in _WOULD_COME_AGAIN and not (has_timed_out or self._failed_nodes):
            return "this error would only come again"
        if self._is_restart and self._membership.restarts >= options.max_restarts:
            return options.out_of_restarts()
        if self._batch_host in self._failed_nodes and self._batch_host not in self._unhealthy:
            return f"{self._batch_host} ran the batch script and srun"
        if not (self._membership.pick() or self._can_wait):
            return self._shortage()
        return ""

    @property
    def _is_restart(self) -> bool:
        return self.job.cause is not None or self._planned_end != "nodes-joined"

    @property
    def _can_wait(self) -> bool:
        """Whether more nodes may come. A task on a bad node is still there, so nobody starts another."""
        return self._options.rejoins and not self._failed_nodes.keys() <= self._unhealthy

    def _shortage(self) -> str:
        names = fold_hosts(self._failed_nodes)
        if self._options.min_nodes:
            return f"without {names}, the job has fewer than {count_of(self._membership.min_nodes, 'node')} (--nnodes)"
        return f"there is no spare for {names} (--spare-nodes)"

    # The rules.

    def _check_leavers(self, now: float) -> list[Action]:
        """Lets a task go that alone has had SIGTERM, as a deleted pod has. That waits until its ranks have left."""
        if not self._signals.leavers or now < self._signals.leave_at or self._is_signalled(now):
            return []
        actions: list[Action] = []
        for member in sorted(self._signals.leavers - self._dismissed):
            if self.phase is Phase.RUNNING and self.job.is_alive(member):
                continue
            if member in self._running:
                actions += self._interrupt("node-lost", now)
            if member != self._membership.own.id:
                self._dismissed.add(member)
                actions.append(Send(m.Release(state.INTERRUPTED_STATUS), member))
            elif len(self._signals.leavers) == 1:
                self.phase = Phase.OVER
                actions.append(Resign(state.INTERRUPTED_STATUS))
        return actions

    def _check_growth(self, now: float) -> list[Action]:
        """Ends a healthy attempt if more nodes could run. One that is nearly over is left to finish."""
        if now < self._grows_at:
            return []
        self._grows_at = math.inf
        is_ending = self.job.is_stopping or self.job.has_clean_exit or self.job.suspects or self._is_signalled(now)
        if self.phase is not Phase.RUNNING or is_ending or len(self._membership.pick()) <= len(self._running):
            return []
        return [Log("more nodes have joined, so all ranks start again."), *self._interrupt("nodes-joined", now)]

    def _check_time(self, now: float) -> list[Action]:
        limit = self._limit
        if not (limit and self._options.follows_time_limit) or now < limit.warn_at:
            return []
        actions: list[Action] = []
        if now >= self._tried_warning_at + _WARNING_INTERVAL:
            self._tried_warning_at = now
            if self.phase is Phase.RUNNING and not (self._is_warned(now) or self.job.is_stopping):
                actions.append(Send(m.TimeWarning()))
        is_due = now >= limit.stop_at and self._has_requeues_left and not self._is_out_of_time
        if is_due and not self._has_failed_for_good(now):
            self._is_out_of_time = True
            actions += self._interrupt("time-limit", now)
        if now >= limit.requeue_at and self._has_requeues_left and self._requeue_cause(now):
            if self.phase is Phase.RUNNING:
                actions.append(EndAttempt(self._end_reason(now)))
            actions += self._finish(self._requeue_cause(now))
        return actions

    def _interrupt(self, reason: str, now: float) -> list[Action]:
        self._planned_end = reason
        return self._step_attempt(self._membership.own.id, state.Interrupt(), now)

    def _check_attempt(self, now: float) -> list[Action]:
        """Decides what follows an attempt whose ranks are all gone."""
        if self.phase is not Phase.RUNNING or self.job.phase is not state.Phase.DONE:
            return []
        if self._signals.leavers and not self._is_signalled(now):  # it is not yet known whether that SIGTERM is for all
            return []
        if self.job.has_answered_signal and not (self.job.cause or self._planned_end or self._is_signalled(now)):
            self._blame_shutdown()
        actions: list[Action] = [EndAttempt(self._end_reason(now))]
        if not (self.job.cause or self._planned_end or self._is_warned(now)):
            return actions + self._finish()
        if self._is_warned(now):
            return actions + self._give_up(now)
        if obstacle := self._obstacle(now):
            if self._options.has_attempts and not (self._is_final or self._is_cut_off):
                actions.append(Log(f"no restart: {obstacle}."))
            return actions + self._give_up(now)
        return actions + self._prepare(Phase.PREPARING)

    def _blame_shutdown(self) -> None:
        """The program has saved and left, because a node that is going down has signalled its ranks."""
        for member in self._signals.shutting_down & self._running.keys():
            self._planned_end = "node-lost"
            self._failed_nodes[self._running[member].node] = None

    def _end_reason(self, now: float) -> str:
        cause = self.job.cause
        if self._is_warned(now):
            return "time-limit" if self._limit and now >= self._limit.warn_at else "signalled"
        if cause:
            return "node-lost" if self._failed_nodes.keys() - self._unhealthy else "failed"
        if self.job.first_failed_trial:
            return "failed"
        return self._planned_end or ("signalled" if self.job.has_answered_signal else "finished")

    def _prepare(self, phase: Phase) -> list[Action]:
        self.phase = phase
        self._unready = {member.id for member in self._membership.present}
        checkers = set()
        if phase is Phase.PREPARING:
            checkers = {tasks[0] for tasks in self._membership.usable_nodes().values()}
        return [Send(m.Prepare(member in checkers), member) for member in sorted(self._unready)]

    def _check_ready(self, now: float) -> list[Action]:
        """Begins the next attempt, or requeues, once every task has answered Prepare."""
        if self.phase is Phase.CLEARING:
            return [] if self._unready else self._finish(self._requeue_cause(now) or "the scheduler has warned the job")
        if self.phase is not Phase.PREPARING:
            return []
        if self._is_cut_off or self._is_warned(now) or self._is_signalled(now):
            self._status = self._status or (1 if self._is_cut_off else state.INTERRUPTED_STATUS)
            return self._give_up(now)
        if self._unready or self._signals.leavers:
            return []
        problems = self._take_problems()
        if lineup := self._membership.pick():
            return [*map(Log, problems), *self._next_attempt(lineup, now)]
        if self._can_wait and self._gives_up_at == math.inf:
            self._gives_up_at = now + self._options.init_timeout
            limit = f"{self._options.init_timeout:g} s (--init-timeout)"
            problems.append(
                f"waiting up to {limit} for a task to join in the place of {fold_hosts(self._failed_nodes)}."
            )
        if self._can_wait and now < self._gives_up_at:
            return [*map(Log, problems)]
        self._status = 1
        text = "\n".join([*problems, f"the job cannot go on: {self._shortage()}."])
        return [FailStart(text, next(iter(self._failed_nodes), None)), *self._give_up(now)]

    def _take_problems(self) -> list[str]:
        problems, self._problems = sorted(self._problems.items()), {}
        lines = [f"{name} {problem}" for name, problem in problems[:_MAX_PROBLEMS]]
        if others := [name for name, _ in problems[_MAX_PROBLEMS:]]:
            lines.append(f"{fold_hosts(others)} failed too.")
        return lines

    def _next_attempt(self, lineup: Lineup, now: float) -> list[Action]:
        membership, before = self._membership, {one.node for one in self._running.values()}
        if self._running:
            membership.attempt += 1
            if self._is_restart:
                membership.restarts += 1
        needs_word = bool(self._failed_nodes) or self._planned_end == "nodes-joined"
        assignments = membership.assign(lineup)
        self._begin(assignments, now + self._options.init_timeout)
        actions: list[Action] = [BeginAttempt(assignments)]
        if needs_word:
            actions.append(Log(_new_nodes(before, {one.node for one in self._running.values()}, len(lineup))))
        return actions

    def _begin(self, assignments: Assignments, start_by: float) -> None:
        self.phase = Phase.RUNNING
        self._running = {member: one for member, one in assignments.items() if not one.is_standby}
        self.job = state.start(self._options, self._running, self._membership.attempt, start_by)
        self._failed_nodes, self._planned_end, self._is_final = {}, "", False
        self._gives_up_at = self._grows_at = math.inf

    # The end.

    def _requeue_cause(self, now: float) -> str:
        """Why the job should go on in another allocation. Empty if it should not."""
        if self._is_warned(now):
            is_near = self._limit and self._limit.is_near(now)
            return "its time limit is near" if is_near else "it has had a warning signal"
        has_failed = self.job.cause or self._planned_end == "node-lost" or self.phase is not Phase.RUNNING
        if not (has_failed and self._failed_nodes) or self._is_signalled(now):
            return ""
        has_failed_everywhere = self.bad_nodes.keys() == self._unhealthy and not self._membership.usable_nodes()
        if has_failed_everywhere and len(self._unhealthy) > 1:  # then the check itself is at fault
            return ""
        return f"{fold_hosts(self._failed_nodes)} cannot be replaced here"

    def _give_up(self, now: float) -> list[Action]:
        """Ends the job in this allocation."""
        cause = self._requeue_cause(now) if self._options.max_requeues else ""
        if cause and self._has_requeues_left:
            return self._prepare(Phase.CLEARING)
        if cause:
            used = count_of(self._membership.own.request.requeues, "requeue")
            line = f"the job is not requeued, although {cause}: it has had {used} (--max-requeues)."
            return [Log(line), *self._finish()]
        return self._finish()

    def _finish(self, requeue_cause: str = "") -> list[Action]:
        self.phase = Phase.OVER
        is_for_nodes = requeue_cause and self._failed_nodes and not self._is_cut_off
        excluded = sorted({*self._failed_nodes, *self._unhealthy}) if is_for_nodes else []
        return [Finish(self.status, requeue_cause, tuple(excluded))]


def _new_nodes(before: set[str], after: set[str], tasks: int) -> str:
    """Says which nodes the new attempt has."""
    gone, new = before - after, after - before
    if gone and len(gone) == len(new):
        return f"{fold_hosts(new)} {'takes' if len(new) == 1 else 'take'} the place of {fold_hosts(gone)}."
    return f"the job goes on with {count_of(tasks, 'task')} on {fold_hosts(after)}."
