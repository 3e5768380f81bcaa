"""One attempt's state machine: a pure function from a state, an event and the time to a state and actions.

One failure, from top to bottom:

1. A task reports that a rank has ended with a non-zero status. That rank becomes a suspect (`_apply`).
2. For a moment, more reports may come: the crash that broke its connection, or the signal that it answered. Then the
   likeliest suspect is the root cause (`_judge_suspects`).
3. The cause is announced, and every task is told to stop its ranks (`_fail`). supervisor/state.py does that.
4. While any process is still saving, all tasks hear of it, and wait (`_relay_saving`).
5. Once all ranks are gone, the attempt is done (`_check_done`). recovery.py decides whether the job goes on.

    STARTING -> RUNNING -> DONE
                   |-> DRAINING (a rank left in answer to a signal) -> DONE, or FAILING when the window closes
                   |-> FAILING -> DONE
                   |-> INTERRUPTED (by the time limit, or to change the nodes) -> DONE
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..options import Options
from ..protocol import messages as m
from ..system.signals import SCHEDULER_SIGNALS
from .membership import MemberSet

STALL_STATUS = 124  # as timeout(1)
INTERRUPTED_STATUS = 143  # as after SIGTERM
SIGNAL_SPREAD = 5.0  # seconds in which a scheduler's signal reaches all nodes

_DEBOUNCE = 0.25  # seconds in which the signal or the crash that explains an exit may still be reported
_SECONDARY_DEBOUNCE = 1.5
_SAVING_INTERVAL = 0.9  # seconds between two broadcasts about saves; the tasks look once a second


class Phase(Enum):
    STARTING = auto()
    RUNNING = auto()
    DRAINING = auto()
    FAILING = auto()
    INTERRUPTED = auto()
    DONE = auto()


@dataclass(frozen=True)
class Suspect:
    """A rank that has ended with a non-zero status."""

    member: int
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
    """One attempt of the job. Each MemberSet has the tasks for which its name holds."""

    options: Options
    attempt: int
    start_by: float
    everyone: MemberSet
    alive: MemberSet  # some rank of theirs has not exited
    starting: MemberSet
    begun: MemberSet = MemberSet()  # they have this attempt's assignment
    finalizing: MemberSet = MemberSet()
    phase: Phase = Phase.STARTING

    # The scheduler's signal.
    signalled: MemberSet = MemberSet()
    window_end: float = 0  # of the latest signal; fixed while DRAINING
    first_signal_exit: Suspect | None = None  # the first rank to leave with a non-zero status in answer to it
    has_answered_signal: bool = False  # some rank has ended, with any status, while the job was signalled

    # The search for the root cause.
    suspects: tuple[Suspect, ...] = ()  # those not judged yet; only the first of each kind is kept
    suspected: MemberSet = MemberSet()
    has_clean_exit: bool = False
    has_skipped_finalize: bool = False
    is_collecting_stacks: bool = False
    has_stacks: bool = False  # the ranks have been asked where they are, after a collective timed out
    cause: RootCause | None = None

    # Under --independent.
    first_failed_trial: Suspect | None = None
    signalled_status: int = 0  # of the first trial that a signal from outside has ended

    # The stop.
    saving_relayed_at: float = -math.inf
    has_explained_wait: bool = False
    is_interrupted: bool = False

    @property
    def status(self) -> int:
        """The job's exit status so far."""
        if self.first_failed_trial:
            return self.first_failed_trial.end.status
        if self.cause:
            return self.cause.status
        if self.first_signal_exit:
            return self.first_signal_exit.end.status
        return INTERRUPTED_STATUS if self.is_interrupted else self.signalled_status

    @property
    def is_stopping(self) -> bool:
        """Whether the tasks have been told to stop their ranks."""
        return self.cause is not None or self.is_interrupted

    @property
    def is_signalled(self) -> bool:
        """Whether a signal has come from the scheduler, which sends it to every task."""
        return bool(self.signalled) and self.alive <= self.signalled and self.suspected <= self.signalled

    @property
    def has_other_failure(self) -> bool:
        """Whether the ranks have ended in more than one way."""
        return self.has_clean_exit or len(self.suspects) > 1

    def is_alive(self, member: int) -> bool:
        return member in self.alive

    def is_about_this_attempt(self, member: int, message: m.Message) -> bool:
        """False for what a task has sent before it got this attempt's assignment. A signal holds for any attempt."""
        return member in self.begun or isinstance(message, m.AttemptBegun | m.Signalled)


# Events, besides the tasks' messages.


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class StacksCollected:
    """The answer to CollectStacks."""


@dataclass(frozen=True)
class Stalled:
    """The ranks' snapshots show that the job has been stuck for --stall-timeout."""


@dataclass(frozen=True)
class Interrupt:
    """Stop the ranks, although none has failed."""


# Actions.


@dataclass(frozen=True)
class Send:
    message: m.Message
    member: int | None = None  # None: to all tasks of the attempt


@dataclass(frozen=True)
class Announce:
    """Print the summary."""

    cause: RootCause
    delay: float  # until the other ranks get SIGTERM


@dataclass(frozen=True)
class Log:
    text: str


@dataclass(frozen=True)
class CollectStacks:
    """Ask every rank where it is."""


Event = m.Message | Tick | StacksCollected | Stalled | Interrupt
Action = Send | Announce | Log | CollectStacks
Transition = tuple[Job, list[Action]]


def start(options: Options, members: Iterable[int], attempt: int, start_by: float) -> Job:
    """The state in which an attempt begins. All its ranks must have reached the program at `start_by`."""
    everyone = MemberSet.of(members)
    starting = MemberSet() if options.independent else everyone  # no trial waits for another
    return Job(options, attempt, start_by, everyone, alive=everyone, starting=starting)


def step(job: Job, member: int, event: Event, now: float) -> Transition:
    """`member` is the task that the event came from. The caller owes a Tick at `next_deadline`."""
    if job.phase is Phase.DONE:
        return job, []
    if job.signalled and now >= job.window_end and not job.first_signal_exit:
        job = replace(job, signalled=MemberSet(), has_answered_signal=False)  # the job has survived the signal
    job, actions = _apply(job, member, event, now)
    for rule in (_judge_suspects, _check_deadlines, _check_finalize, _check_done):
        job, more = rule(job, now)
        actions += more
    return job, actions


def next_deadline(job: Job) -> float | None:
    if job.phase in (Phase.FAILING, Phase.INTERRUPTED, Phase.DONE):
        return None
    deadlines = []
    if not job.is_collecting_stacks:
        deadlines += [_judged_at(job, suspect) for suspect in job.suspects]
    if job.signalled:
        deadlines.append(job.window_end)
    if job.phase is Phase.STARTING:
        deadlines.append(job.start_by)
    return min(deadlines, default=None)


def _apply(job: Job, member: int, event: Event, now: float) -> Transition:
    """Notes what the event says. The rules below draw the conclusions."""
    match event:
        case m.AttemptBegun(attempt) if attempt == job.attempt:
            job = replace(job, begun=job.begun.plus(member))
        case m.TaskStarted():
            job = replace(job, starting=job.starting.minus(member))
        case m.Signalled() if not job.first_signal_exit:
            job = replace(job, signalled=job.signalled.plus(member), window_end=now + job.options.signal_window)
        case m.RankEnded(rank, end) if end.status and job.options.independent:
            job = _note_failed_trial(job, Suspect(member, rank, end, now))
        case m.RankEnded(rank, end) if end.status and not job.is_stopping:
            job = _add_suspect(job, Suspect(member, rank, end, now))
        case m.RankEnded(_, end) if end.kind == "exit":
            job = _note_clean_exit(job, member)
        case m.Finalizing():
            job = replace(job, finalizing=job.finalizing.plus(member))
        case m.SkippedFinalize():
            job = replace(job, has_skipped_finalize=True)
        case m.Saving():
            return _relay_saving(job, event, now)
        case m.TaskExited(stays):
            job = replace(job, alive=job.alive.minus(member), starting=job.starting.minus(member))
            if not stays:
                return job, [Send(m.Release(), member)]
        case Interrupt() if not job.is_stopping:
            job = replace(job, phase=Phase.INTERRUPTED, is_interrupted=True, suspects=(), suspected=MemberSet())
            return job, [Send(m.Stop(job.status, 0))]
        case StacksCollected():
            job = replace(job, is_collecting_stacks=False, has_stacks=bool(job.suspects))
        case Stalled() if job.phase is Phase.RUNNING and job.alive and not job.suspects:
            return _fail(job, RootCause("stall", job.status or STALL_STATUS), now)
    return job, []


def _note_clean_exit(job: Job, member: int) -> Job:
    if member in job.signalled and not job.has_answered_signal:
        job = replace(job, has_answered_signal=True)
    return job if job.has_clean_exit else replace(job, has_clean_exit=True)


def _note_failed_trial(job: Job, trial: Suspect) -> Job:
    """Under --independent, it stops no other rank."""
    if job.is_stopping:
        return job
    if trial.member in job.signalled and _may_answer_signal(trial.end):
        return replace(job, has_answered_signal=True, signalled_status=job.signalled_status or trial.end.status)
    return replace(job, first_failed_trial=job.first_failed_trial or trial)


# The root cause.


def _add_suspect(job: Job, suspect: Suspect) -> Job:
    """A later suspect of the same kind could never be chosen, so the list stays short in a job of any size."""
    job = replace(job, suspected=job.suspected.plus(suspect.member))
    if any(_kind(other) == _kind(suspect) for other in job.suspects):
        return job
    return replace(job, suspects=(*job.suspects, suspect))


def _may_answer_signal(end: m.End) -> bool:
    """Whether a rank might end this way because of a signal. KeyboardInterrupt has SIGINT's status.

    MPI_Abort is no answer: Slurm 26.05 sends the signal because of it.
    """
    if end.secondary or end.aborted:
        return False
    return end.kind in ("exit", "vanished") or end.status - 128 in SCHEDULER_SIGNALS


def _priority(suspect: Suspect) -> tuple[bool, bool, bool]:
    """The lowest is the likeliest cause: a death comes before an error, a timeout, and a broken connection."""
    return suspect.end.secondary, suspect.end.timed_out, suspect.end.kind in ("exit", "exception", "problem")


def _kind(suspect: Suspect) -> tuple[bool, ...]:
    return *_priority(suspect), _may_answer_signal(suspect.end)


def _judged_at(job: Job, suspect: Suspect) -> float:
    """The time up to which a better explanation than this suspect may come."""
    end = suspect.end
    if end.secondary and job.alive:
        wait = SIGNAL_SPREAD if suspect.member in job.signalled else _SECONDARY_DEBOUNCE
        if job.has_clean_exit:  # that may be what broke the connection
            return suspect.time + wait
        # A rank may close its group in a `finally`, and fail only long after its peers have noticed.
        return suspect.time + max(wait, job.options.grace)
    if _may_answer_signal(end) and suspect.member in job.signalled:
        return suspect.time + SIGNAL_SPREAD
    if end.kind == "exception" and end.is_early and job.alive and not job.has_other_failure:
        return suspect.time + _SECONDARY_DEBOUNCE  # all ranks may be on their way to the same mistake
    has_crashed = end.kind == "signal" and not _may_answer_signal(end)
    return suspect.time if has_crashed else suspect.time + _DEBOUNCE


def _judge_suspects(job: Job, now: float) -> Transition:
    """Blames the likeliest suspect, once any has waited its time."""
    if job.suspects and (job.first_signal_exit or job.is_signalled):
        job = _excuse_signal_exits(job)
    if not any(now >= _judged_at(job, suspect) for suspect in job.suspects):
        return job, []
    suspect = min(job.suspects, key=_priority)
    # The rank that never came is to blame for a timeout. And behind a script's exit, there may be one.
    if (suspect.end.timed_out or suspect.end.is_scripts) and job.alive and not job.has_stacks:
        return _collect_stacks(job)
    return _blame(job, suspect, now)


def _excuse_signal_exits(job: Job) -> Job:
    """In a signalled job, a rank that leaves is no suspect, nor is one whose connection that breaks."""
    answers = [one for one in job.suspects if _may_answer_signal(one.end)]
    failures = tuple(one for one in job.suspects if not (one.end.secondary or one in answers))
    if failures:
        return replace(job, suspects=failures, first_signal_exit=job.first_signal_exit or next(iter(answers), None))
    if not (answers or job.has_answered_signal):
        return job
    first = job.first_signal_exit or (answers or job.suspects)[0]
    job = replace(job, phase=Phase.DRAINING, first_signal_exit=first, has_answered_signal=True)
    return replace(job, suspects=(), suspected=MemberSet())


def _check_deadlines(job: Job, now: float) -> Transition:
    """Fails a job that is still starting at --init-timeout, or still draining at --signal-window."""
    if job.phase is Phase.STARTING and not job.starting:
        job = replace(job, phase=Phase.RUNNING)
    if job.phase is Phase.STARTING and now >= job.start_by:
        return _fail(job, RootCause("start-up", 1), now)
    if job.first_signal_exit and not job.is_stopping and job.alive and now >= job.window_end:
        return _blame(job, job.first_signal_exit, now)
    return job, []


def _collect_stacks(job: Job) -> Transition:
    """Asks where the ranks are before any is stopped, unless that is under way."""
    if job.is_collecting_stacks:
        return job, []
    return replace(job, is_collecting_stacks=True), [CollectStacks()]


def _blame(job: Job, suspect: Suspect, now: float) -> Transition:
    return _fail(job, RootCause(suspect.end.kind, suspect.end.status, suspect), now)


# The stop.


def _fail(job: Job, cause: RootCause, now: float) -> Transition:
    """Announces the root cause, and has all tasks stop their ranks."""
    delay = job.options.grace
    if cause.suspect and cause.suspect.end.secondary:  # the wait for a better cause was part of the grace
        delay = max(0, delay - (now - cause.suspect.time))
    if cause.kind == "lost":  # so was the node's silence, and no error will come that a rank could answer with a save
        delay = max(0, delay - job.options.node_timeout)
    if job.first_signal_exit:  # the others may still be saving
        delay = max(delay, job.window_end - now)
    job = replace(job, phase=Phase.FAILING, cause=cause, suspects=(), suspected=MemberSet())
    return job, [Announce(cause, delay), Send(m.Stop(cause.status, delay))]


def _relay_saving(job: Job, saving: m.Saving, now: float) -> Transition:
    """Tells all tasks that one is saving, and says once why the job is taking longer to stop."""
    actions: list[Action] = []
    if now >= job.saving_relayed_at + _SAVING_INTERVAL:
        job = replace(job, saving_relayed_at=now)
        actions.append(Send(saving))
    if saving.is_holding_up and not job.has_explained_wait:
        job = replace(job, has_explained_wait=True)
        limit = f"{job.options.signal_window:g} s (--signal-window)"
        actions.append(Log(f"{saving.what}, so no rank is stopped yet. This lasts for up to {limit}."))
    return job, actions


def _check_finalize(job: Job, now: float) -> Transition:
    """Frees the ranks in MPI_Finalize. It is collective, so it cannot return once a rank has skipped it."""
    if job.has_skipped_finalize and job.alive and job.alive <= job.finalizing:
        return replace(job, finalizing=MemberSet()), [Send(m.AbandonFinalize())]
    return job, []


def _check_done(job: Job, now: float) -> Transition:
    if job.alive or job.suspects:
        return job, []
    return replace(job, phase=Phase.DONE), []
