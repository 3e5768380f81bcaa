"""The job's state machine and those of its tasks, run together on seeded random histories.

The simulation stands for both drivers, the network and the ranks. Messages take a random time but keep their order,
and the machines get the Ticks that they ask for and no others.
"""

import heapq
import itertools
import math
import random
import signal
from dataclasses import dataclass

import pytest

from trampoline.coordinator import state as jobs
from trampoline.coordinator.layout import assign_ranks
from trampoline.coordinator.membership import Membership, pick
from trampoline.options import Options
from trampoline.protocol import messages as m
from trampoline.supervisor import state as tasks

SEEDS = range(150)
FOR_EVER = math.inf


@dataclass
class Script:
    """What one rank does in one attempt. Times count from its start."""

    ends_at: float = FOR_EVER
    status: int = 0  # negative for a crash
    saves_until: float = 0
    obeys_term: bool = True
    leaves_on_usr1: float | None = None  # after this long, with status 99
    child_lives_for: float = 0  # it ignores SIGTERM


@dataclass
class Process:
    rank: int
    attempt: int
    member: int
    script: Script
    started: float
    is_child: bool = False
    terms: int = 0
    exit_code: int | None = None


class World:
    def __init__(self, seed, options, scripts):
        """`scripts` gives the Script for a rank and an attempt."""
        self.dice, self.options, self.scripts = random.Random(seed), options, scripts
        self.now, self.queue, self.order, self.last_arrival, self.ticks = 0.0, [], itertools.count(), {}, set()
        size, nproc = self.dice.randint(2, 4), self.dice.randint(1, 3)
        requests = [m.JoinRequest(rank, size, f"n{rank}", nproc=nproc, ports=m.Ports(1, 2)) for rank in range(size)]
        self.dice.shuffle(requests)  # the coordinator need not be rank 0, and ids need not follow the ranks
        self.membership = Membership(requests[0])
        for request in requests[1:]:
            self.membership.add(request)
        self.world_size = size * nproc
        self.tasks = {member: tasks.Task(options) for member in range(size)}
        self.processes, self.exits, self.summaries, self.stopped_at = [], {}, [], {}
        self.dead = set()  # members whose node is lost
        self.begin_attempt(0)

    def at(self, when, action, *args):
        if when < FOR_EVER:
            heapq.heappush(self.queue, (when, next(self.order), action, args))

    def deliver(self, link, action, *args):
        self.last_arrival[link] = max(self.last_arrival.get(link, 0), self.now + self.dice.choice([0, 0.001, 0.1]))
        self.at(self.last_arrival[link], action, *args)

    def tick_at(self, when, action, member, event):
        if when is not None and (when, action, member) not in self.ticks:
            self.ticks.add((when, action, member))
            self.at(when, lambda: (self.ticks.remove((when, action, member)), action(member, event)))

    def run(self):
        for _ in range(200_000):
            if not self.queue:
                assert set(self.exits) | self.dead == set(self.tasks), "the job hangs"
                return self
            when, _, action, args = heapq.heappop(self.queue)
            self.now = max(self.now, when)
            action(*args)
        raise AssertionError("the job never ends")

    # The coordinator.

    def begin_attempt(self, attempt):
        members = pick(self.membership.present)
        ids = [member.id for member in members]
        self.job = jobs.start(self.options, ids, attempt, self.now + 600)
        assignments = assign_ranks([member.request for member in members], ids.index(0), "", "run", attempt)
        for member, assignment in zip(ids, assignments, strict=True):
            self.deliver(("down", member), self.to_task, member, assignment)

    def from_task(self, member, message):
        if self.job.is_about_this_attempt(member, message):
            if member == 0 and isinstance(message, m.TaskExited):
                self.broadcast(m.CoordinatorDone())
            self.to_job(member, message)

    def to_job(self, member, event):
        if 0 in self.dead:
            return
        self.job, actions = jobs.step(self.job, member, event, self.now)
        for action in actions:
            match action:
                case jobs.Send(message, None):
                    self.broadcast(message)
                case jobs.Send(message, one) if one != 0:
                    self.deliver(("down", one), self.to_task, one, message)
                case jobs.Announce(cause):
                    self.summaries.append((self.job.attempt, cause.suspect.rank, cause.status))
                case jobs.BeginAttempt(attempt):
                    self.begin_attempt(attempt)
                case jobs.Finish():
                    self.broadcast(m.Release(self.job.status))
        self.tick_at(jobs.next_deadline(self.job), self.to_job, 0, jobs.Tick())

    def broadcast(self, message):
        for member in self.tasks:
            self.deliver(("down", member), self.to_task, member, message)

    def lose_coordinator(self):
        self.dead.add(0)
        for member in self.tasks:
            self.at(self.now + 5, self.to_task, member, tasks.CoordinatorLost(m.End("lost", 1)))

    # The supervisors.

    def to_task(self, member, event):
        if member in self.dead or member in self.exits:
            return
        self.tasks[member], actions = tasks.step(self.tasks[member], event, self.now)
        answers = [answer for action in actions for answer in self.act(member, action) or ()]
        for answer in answers:
            self.to_task(member, answer)
        self.tick_at(tasks.next_deadline(self.tasks[member]), self.to_task, member, tasks.Tick())

    def act(self, member, action):
        """Returns the events that the driver would give back at once."""
        match action:
            case tasks.PrepareRanks(_, assignment):
                load_time = self.dice.choice([0, 2]) if assignment.job.attempt == 0 else 0
                self.at(self.now + load_time, self.to_task, member, tasks.ReadyToSpawn())
            case tasks.SpawnRanks(ranks):
                return [event for rank in ranks for event in self.spawn(member, rank)]
            case tasks.Send(message):
                self.deliver(("up", member), self.from_task, member, message)
                if isinstance(message, m.Saving) and self.tasks[member].orphaned:
                    self.last_arrival["file"] = self.now
            case tasks.TellStop():
                self.stopped_at[member] = self.now
            case tasks.SignalRanks(ranks, number):
                for process in self.living(member):
                    if process.rank in ranks and not process.is_child:
                        self.stop(process, number)
            case tasks.KillAll():
                for process in self.living(member):
                    self.stop(process, signal.SIGKILL)
            case tasks.Inspect():
                saving = "somebody" if any(map(self.is_saving, self.living(member))) else ""
                elsewhere = self.now - self.last_arrival.get("file", -FOR_EVER) <= 1
                return [tasks.Inspected(bool(self.living(member)), saving, is_saving_elsewhere=elsewhere)]
            case tasks.ReportLoss(end, "failure"):
                self.summaries.append((self.job.attempt, "coordinator", end.status))
            case tasks.Exit():
                assert not [one for one in self.living(member) if self.tasks[member].stopping or not one.is_child]
                self.exits[member] = action
                if action.cancels_step:
                    assert not [one for one in self.living() if one.member not in self.dead and not one.is_child]

    # The ranks.

    def living(self, member=None):
        return [one for one in self.processes if one.exit_code is None and member in (None, one.member)]

    def is_saving(self, process):
        return not process.is_child and self.now < process.started + process.script.saves_until

    def spawn(self, member, rank):
        attempt = self.tasks[member].assignment.job.attempt
        assert all(one.attempt == attempt for one in self.living()), "two attempts overlap"
        script = self.scripts(rank, attempt)
        self.processes.append(process := Process(rank, attempt, member, script, self.now))
        self.at(self.now + script.ends_at, self.end, process, script.status)
        if script.child_lives_for:
            self.processes.append(child := Process(rank, attempt, member, script, self.now, is_child=True))
            self.at(self.now + script.child_lives_for, self.end, child, 0)
        return [tasks.Spawned(rank), tasks.FromRank(rank, m.PhaseChanged(rank, "program"))]

    def stop(self, process, number):
        if self.is_saving(process):
            assert self.now >= self.stopped_at[process.member] + self.options.signal_window, "a save is cut short"
        process.terms += number == signal.SIGTERM
        assert process.terms <= 1
        if number == signal.SIGKILL or process.script.obeys_term:
            self.at(self.now, self.end, process, -number)

    def end(self, process, code):
        if process.exit_code is not None:
            return
        process.exit_code = code
        if process.is_child:
            self.to_task(process.member, tasks.ChildExited())
            return
        end = m.End("exit", code) if code >= 0 else m.End("signal", 128 - code)
        self.to_task(process.member, tasks.FromRank(process.rank, m.RankEnded(process.rank, end)))
        self.to_task(process.member, tasks.RankExited(process.rank, code))

    def schedulers_signal(self):
        for member in self.tasks:
            self.at(self.now + self.dice.random(), self.signal_task, member)

    def signal_task(self, member):
        self.to_task(member, tasks.SignalReceived(signal.SIGUSR1))
        for process in self.living(member):
            if process.script.leaves_on_usr1 is not None:
                self.at(self.now + process.script.leaves_on_usr1, self.end, process, 99)

    @property
    def statuses(self):
        return {one.status for one in self.exits.values()}


def any_options(dice, **fixed):
    chosen = {"grace": dice.choice([0, 1, 10]), "kill_after": dice.choice([0, 1, 30]), "signal_window": 100}
    return Options(**{**chosen, "max_restarts": dice.choice([0, 0, 2]), **fixed})


def bystander(dice):
    """A rank that would run for ever, and may be hard to stop."""
    return Script(
        saves_until=dice.choice([0, 0, 20, 70, FOR_EVER]),
        obeys_term=dice.random() < 0.7,
        child_lives_for=dice.choice([0, 0, 15, FOR_EVER]),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_job_is_never_disturbed(seed):
    dice = random.Random(seed)
    world = World(
        seed, any_options(dice), lambda *_: Script(dice.uniform(0, 300), child_lives_for=dice.choice([0, 400]))
    )
    for _ in range(dice.randrange(3)):
        world.at(dice.uniform(3, 300), world.schedulers_signal)
    world.run()
    assert not world.summaries and world.statuses == {0} and {one.exit_code for one in world.processes} == {0}


@pytest.mark.parametrize("seed", SEEDS)
def test_each_failure_has_one_summary_and_cuts_no_save_short(seed):
    dice = random.Random(seed)
    options, failures, status = any_options(dice), dice.randint(1, 4), dice.choice([3, -signal.SIGSEGV])
    culprits = [dice.randrange(2) for _ in range(failures)]

    def scripts(rank, attempt):
        if attempt >= failures:
            return Script(ends_at=5)
        return Script(ends_at=dice.uniform(0, 9), status=status) if rank == culprits[attempt] else bystander(dice)

    world = World(seed, options, scripts).run()
    shown = 128 - status if status < 0 else status
    attempts = range(min(failures, options.max_restarts + 1))
    assert world.summaries == [(attempt, culprits[attempt], shown) for attempt in attempts]
    assert world.statuses == {shown if failures > options.max_restarts else 0} and not world.living()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_rank_leaves_by_itself_after_the_schedulers_signal(seed):
    dice = random.Random(seed)
    world = World(seed, any_options(dice), lambda *_: Script(leaves_on_usr1=dice.choice([0, 0.3, 5, 90])))
    world.at(dice.uniform(3, 50), world.schedulers_signal)
    world.run()
    assert not world.summaries and world.statuses == {99} and len(world.processes) == world.world_size


@pytest.mark.parametrize("seed", SEEDS)
def test_a_signal_at_any_time_ends_a_job_that_keeps_failing(seed):
    """Also one that falls between two attempts: the next one's ranks then get it."""
    dice = random.Random(seed)
    options = any_options(dice, max_restarts=10**6, grace=0, kill_after=0)
    world = World(
        seed, options, lambda rank, _: Script(0.1, -signal.SIGSEGV) if rank == 0 else Script(obeys_term=False)
    )
    world.stop = lambda process, number: world.at(world.now, world.end, process, -number)
    world.at(when := dice.uniform(3, 6), world.schedulers_signal)
    world.run()
    assert world.job.attempt > 0 and max(one.started for one in world.processes) < when + 2 and 0 not in world.statuses


@pytest.mark.parametrize("seed", SEEDS)
def test_the_coordinators_node_is_lost_at_any_time(seed):
    dice = random.Random(seed)
    options, fails_at = any_options(dice, max_restarts=0), dice.choice([5, FOR_EVER])

    def scripts(rank, _):
        script = Script(ends_at=fails_at, status=3) if rank == 1 else bystander(dice)
        script.saves_until = min(script.saves_until, 70)
        return script

    world = World(seed, options, scripts)
    world.at(dice.uniform(3, 30), world.lose_coordinator)
    world.run()
    assert len(world.summaries) == 1 and world.statuses <= {1, 3}
    was_released = world.job.phase is jobs.Phase.DONE
    assert sum(one.cancels_step for one in world.exits.values()) == (0 if was_released else 1)
