"""The job's state machine: a pure function from a state, an event and the time to a state and actions.

    STARTING -> RUNNING -> DONE
                   |-> DRAINING (a rank left in answer to a signal) -> DONE, or FAILING when the window closes
                   |-> FAILING (grace, SIGTERM, SIGKILL) -> DONE, or STARTING again under --max-restarts

A set of tasks is an integer with one bit for each, so that an event is cheap in a job of any size.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..ipc import messages as m
from ..options import Options
from .signals import SCHEDULER_SIGNALS

STALL_STATUS = 124  # as timeout(1)

_DEBOUNCE = 0.25  # seconds in which the signal or the crash that explains an exit may still be reported
_SECONDARY_DEBOUNCE = 1.5
_SIGNAL_SPREAD = 5.0  # seconds in which a scheduler's signal reaches all nodes


class Phase(Enum):
    STARTING = auto()
    RUNNING = auto()
    DRAINING = auto()
    FAILING = auto()
    DONE = auto()


@dataclass(frozen=True)
class Suspect:
    """A rank that has ended with a non-zero status."""

    task: int
    rank: int
    end: m.End
    time: float


@dataclass(frozen=True)
class RootCause:
    kind: str  # an End's, or "start-up" or "stall"
    status: int
    suspect: Suspect | None = None


@dataclass(frozen=True)
class Job:
    options: Options
    everyone: int
    alive: int
    starting: int
    start_by: float
    phase: Phase = Phase.STARTING
    idle: int = 0
    finalizing: int = 0
    signalled: int = 0
    window_end: float = 0  # of the latest signal; fixed while DRAINING
    suspects: tuple[Suspect, ...] = ()  # those not judged yet; only the first of each class is kept
    suspected: int = 0
    leaver: Suspect | None = None  # the first that left with a non-zero status in answer to a signal
    left_at: float = -math.inf  # when a rank last exited with status 0
    answered: bool = False  # some rank ended, with any status, while the whole job was signalled
    skipped_finalize: bool = False
    collecting_stacks: bool = False
    examined: bool = False  # the ranks have been asked where they are, after a collective timed out
    cause: RootCause | None = None
    attempt: int = 0
    can_restart: bool = True  # no supervisor has left
    restarting: bool = False
    uncleared: int = 0

    @property
    def status(self) -> int:
        return self.cause.status if self.cause else self.leaver.end.status if self.leaver else 0

    @property
    def is_signalled(self) -> bool:
        """Whether the signal came from the scheduler, which sends it to every task."""
        return bool(self.signalled) and not (self.alive | self.suspected) & ~self.signalled


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class StacksCollected:
    pass


@dataclass(frozen=True)
class Send:
    message: m.Message
    task: int | None = None  # None: to all


@dataclass(frozen=True)
class Announce:
    cause: RootCause
    delay: float  # until the other ranks get SIGTERM


@dataclass(frozen=True)
class NewAttempt:
    pass


@dataclass(frozen=True)
class CollectStacks:
    pass


@dataclass(frozen=True)
class Finish:
    pass


Event = m.Message | Tick | StacksCollected
Action = Send | Announce | NewAttempt | CollectStacks | Finish
Transition = tuple[Job, list[Action]]


def start(options: Options, tasks: int, start_by: float) -> Job:
    everyone = (1 << tasks) - 1
    return Job(options, everyone, alive=everyone, starting=everyone, start_by=start_by)


def step(job: Job, task: int, event: Event, now: float) -> Transition:
    """`task` is the one that the event came from. The caller owes a Tick at `next_deadline`."""
    if job.phase is Phase.DONE:
        return job, []
    if job.signalled and now >= job.window_end and not job.leaver:
        job = replace(job, signalled=0, answered=False)  # the job has survived the signal
    job, actions = _apply(job, task, event, now)
    for rule in (_judge_suspects, _check_deadlines, _check_stall, _check_finalize, _check_done):
        job, more = rule(job, now)
        actions += more
    return job, actions


def next_deadline(job: Job) -> float | None:
    if job.phase in (Phase.FAILING, Phase.DONE):
        return None
    deadlines = [_judged_at(job, suspect) for suspect in job.suspects if not job.collecting_stacks]
    deadlines += [job.window_end] * bool(job.signalled) + [job.start_by] * (job.phase is Phase.STARTING)
    return min(deadlines, default=None)


def _apply(job: Job, task: int, event: Event, now: float) -> Transition:
    bit = 1 << task
    match event:
        case m.TaskStarted():
            job = replace(job, starting=job.starting & ~bit)
        case m.Signalled() if job.restarting:
            job = replace(job, restarting=False)
        case m.Signalled() if not job.leaver:
            job = replace(job, signalled=job.signalled | bit, window_end=now + job.options.signal_window)
        case m.RankEnded(rank, end) if end.status and not job.cause:
            suspect = Suspect(task, rank, end, now)
            is_new = all(_class(suspect) != _class(other) for other in job.suspects)
            job = replace(job, suspects=job.suspects + (suspect,) * is_new, suspected=job.suspected | bit)
        case m.RankEnded(_, end) if end.kind == "exit":
            job = replace(job, left_at=now, answered=job.answered or bool(job.signalled & bit))
        case m.Idle(idle):
            job = replace(job, idle=job.idle | bit if idle else job.idle & ~bit)
        case m.Finalizing():
            job = replace(job, finalizing=job.finalizing | bit)
        case m.SkippedFinalize():
            job = replace(job, skipped_finalize=True)
        case m.TaskExited(stays):
            job = replace(job, alive=job.alive & ~bit, starting=job.starting & ~bit)
            if not stays:
                return replace(job, can_restart=False, restarting=False), [Send(m.Release(), task)]
        case m.Cleared():
            job = replace(job, uncleared=job.uncleared & ~bit)
        case StacksCollected():
            job = replace(job, collecting_stacks=False, examined=bool(job.suspects))
            if _is_stalled(job):
                return _fail(job, RootCause("stall", STALL_STATUS), now)
    return job, []


def _may_be_answer(end: m.End) -> bool:
    """Whether a rank might end this way on a signal. KeyboardInterrupt has SIGINT's status."""
    return not end.secondary and (end.kind in ("exit", "vanished") or end.status - 128 in SCHEDULER_SIGNALS)


def _priority(suspect: Suspect) -> tuple[bool, bool, bool]:
    """Prefer a death as the root cause; connection resets are secondary."""
    return suspect.end.secondary, suspect.end.timed_out, suspect.end.kind in ("exit", "exception", "problem")


def _class(suspect: Suspect) -> tuple[bool, ...]:
    return *_priority(suspect), _may_be_answer(suspect.end)


def _judged_at(job: Job, suspect: Suspect) -> float:
    end = suspect.end
    if end.secondary and job.alive:
        # A rank may close its group in a `finally`, and fail only long after its peers have noticed.
        unexplained = job.left_at == -math.inf
        return suspect.time + max(_SECONDARY_DEBOUNCE, job.options.grace * unexplained)
    if _may_be_answer(end) and job.signalled >> suspect.task & 1:
        return suspect.time + _SIGNAL_SPREAD
    crashed = end.kind == "signal" and not _may_be_answer(end)
    return suspect.time + (0 if crashed else _DEBOUNCE)


def _judge_suspects(job: Job, now: float) -> Transition:
    if job.suspects and (job.leaver or job.is_signalled):
        failures = tuple(one for one in job.suspects if not (one.end.secondary or _may_be_answer(one.end)))
        answers = [one for one in job.suspects if _may_be_answer(one.end)]
        if not failures and (answers or job.answered):  # their leaving explains the broken connections
            leaver = job.leaver or (answers or job.suspects)[0]
            job = replace(job, phase=Phase.DRAINING, leaver=leaver, answered=True, suspects=(), suspected=0)
        elif failures:
            job = replace(job, suspects=failures, leaver=job.leaver or next(iter(answers), None))
    if any(now >= _judged_at(job, suspect) for suspect in job.suspects):
        suspect = min(job.suspects, key=_priority)
        if suspect.end.timed_out and job.alive and not job.examined:  # before any rank is stopped
            return replace(job, collecting_stacks=True), [] if job.collecting_stacks else [CollectStacks()]
        return _blame(job, suspect, now)
    return job, []


def _check_deadlines(job: Job, now: float) -> Transition:
    if job.phase is Phase.STARTING and not job.starting:
        job = replace(job, phase=Phase.RUNNING)
    if job.phase is Phase.STARTING and now >= job.start_by:
        return _fail(job, RootCause("start-up", 1), now)
    if job.leaver and not job.cause and job.alive and now >= job.window_end:
        return _blame(job, job.leaver, now)
    return job, []


def _is_stalled(job: Job) -> bool:
    return job.phase is Phase.RUNNING and bool(job.alive) and not (job.alive & ~job.idle or job.suspects)


def _check_stall(job: Job, now: float) -> Transition:
    if _is_stalled(job) and not job.collecting_stacks:
        return replace(job, collecting_stacks=True), [CollectStacks()]
    return job, []


def _check_finalize(job: Job, now: float) -> Transition:
    """MPI_Finalize is collective, so it cannot return once a rank has skipped it."""
    if job.skipped_finalize and job.alive and not job.alive & ~job.finalizing:
        return replace(job, finalizing=0), [Send(m.AbandonFinalize())]
    return job, []


def _check_done(job: Job, now: float) -> Transition:
    if job.alive or job.suspects or (job.restarting and job.uncleared):
        return job, []
    if job.restarting:
        fresh = start(job.options, job.everyone.bit_length(), now + job.options.init_timeout)
        return replace(fresh, attempt=job.attempt + 1), [NewAttempt(), Send(m.Restart(job.attempt + 1))]
    return replace(job, phase=Phase.DONE), [Finish()]


def _blame(job: Job, suspect: Suspect, now: float) -> Transition:
    return _fail(job, RootCause(suspect.end.kind, suspect.end.status, suspect), now)


def _fail(job: Job, cause: RootCause, now: float) -> Transition:
    delay = job.options.grace
    if cause.suspect and cause.suspect.end.secondary:  # the wait for a better cause was part of the grace
        delay = max(0, delay - (now - cause.suspect.time))
    if job.leaver:  # the others may still be saving
        delay = max(delay, job.window_end - now)
    # The wrapper's own errors would only come again.
    worth_it = cause.kind not in ("problem", "start-up", "lost", "vanished") or bool(
        cause.suspect and cause.suspect.end.timed_out
    )
    restarting = worth_it and not job.signalled and job.can_restart and job.attempt < job.options.max_restarts
    job = replace(job, phase=Phase.FAILING, cause=cause, suspects=(), suspected=0)
    job = replace(job, restarting=restarting, uncleared=job.everyone)
    return job, [Announce(cause, delay), Send(m.Stop(cause.status, delay, restarting))]
