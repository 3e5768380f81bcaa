"""The coordinator's state machines and those of its tasks, run together in simulated time.

This stands for both drivers, the network, Slurm and the ranks. Messages take a random time but keep their order, and
the machines get the Ticks that they ask for and no others.
"""

import heapq
import itertools
import math
import random
import signal
from dataclasses import dataclass, field, replace

from trampoline.coordinator import recovery
from trampoline.coordinator import state as jobs
from trampoline.coordinator.membership import Membership
from trampoline.coordinator.time_limit import TimeLimit
from trampoline.protocol import messages as m
from trampoline.protocol import silence
from trampoline.supervisor import state as tasks

FOR_EVER = math.inf
LOST, VANISHED = m.End("lost", 1), m.End("vanished", 137)


@dataclass
class Script:
    """What one rank does in one attempt. Times count from its start."""

    ends_at: float = FOR_EVER
    status: int = 0  # negative for a crash
    saves_until: float = 0
    obeys_term: bool = True
    leaves_on_warning: float | None = None  # after this long
    warned_status: int = 99
    child_lives_for: float = 0  # it ignores SIGTERM


@dataclass(eq=False)
class Supervisor:
    """One life of one node's task."""

    request: m.JoinRequest
    task: tasks.Task
    link: "Link | None" = None
    is_dead: bool = False
    is_cut: bool = False
    exit: tasks.Exit | None = None
    stopped_at: float = 0

    @property
    def is_gone(self):
        return self.is_dead or self.exit is not None


@dataclass(eq=False)
class Coordinator:
    own: Supervisor
    membership: Membership
    recovery: "recovery.Recovery | None" = None  # None during the rendezvous
    links: dict = field(default_factory=dict)  # by member
    running: dict = field(default_factory=dict)
    is_listening: bool = True


@dataclass(eq=False)
class Link:
    supervisor: Supervisor
    coordinator: Coordinator
    member: int
    request: m.JoinRequest | None = None

    @property
    def is_cut(self):
        own = self.coordinator.own
        return own is not self.supervisor and (own.is_cut or self.supervisor.is_cut)


@dataclass
class Process:
    rank: int
    attempt: int
    supervisor: Supervisor
    script: Script
    started: float
    is_child: bool = False
    terms: int = 0
    exit_code: int | None = None


class World:
    def __init__(self, seed, options, scripts, nodes=None, requeues=0):
        """`scripts` gives the Script for a rank and an attempt."""
        self.dice, self.options, self.scripts = random.Random(seed), options, scripts
        self.now, self.queue, self.order, self.last_arrival, self.ticks = 0.0, [], itertools.count(), {}, set()
        size, self.nproc = nodes or self.dice.randint(2, 4), self.dice.randint(1, 3)
        self.world_size = size * self.nproc
        request = m.JoinRequest(0, size, "", nproc=self.nproc, ports=m.Ports(1, 2), is_node=True, requeues=requeues)
        self.requests = [replace(request, rank=rank, node=f"n{rank}") for rank in range(size)]
        self.dice.shuffle(self.requests)  # the coordinator need not be rank 0, and ids need not follow the ranks
        self.supervisors, self.current, self.coordinator = [], {}, None
        self.processes, self.summaries, self.said, self.attempts, self.requeues = [], [], [], [], []
        self.unhealthy, self.has_finished = set(), False
        for node in range(size):
            self.start_task(node)

    def at(self, when, action, *args):
        if when < FOR_EVER:
            heapq.heappush(self.queue, (when, next(self.order), action, args))

    def deliver(self, link, way, action, *args):
        if link and not link.is_cut:
            when = max(self.last_arrival.get((link, way), 0), self.now + self.dice.choice([0, 0.001, 0.1]))
            self.last_arrival[link, way] = when
            self.at(when, action, link, *args)

    def tick_at(self, when, action, *args):
        if when is not None and (when, action, args[0]) not in self.ticks:
            self.ticks.add((when, action, args[0]))
            self.at(when, lambda: (self.ticks.remove((when, action, args[0])), action(*args)))

    def run(self):
        for _ in range(200_000):
            if not self.queue:
                assert all(one.is_gone for one in self.supervisors), "the job hangs"
                return self
            when, _, action, args = heapq.heappop(self.queue)
            self.now = max(self.now, when)
            action(*args)
        raise AssertionError("the job never ends")

    @property
    def job(self):
        return self.coordinator.recovery.job

    @property
    def exits(self):
        return [one.exit for one in self.supervisors if one.exit]

    @property
    def statuses(self):
        return {one.status for one in self.exits}

    # What may happen to a job. Nodes are numbered by arrival, so node 0 has the coordinator.

    def start_task(self, node):
        if self.has_finished or (node in self.current and not self.current[node].is_gone):
            return
        supervisor = self.current[node] = Supervisor(self.requests[node], tasks.Task(self.options))
        self.supervisors.append(supervisor)
        if node:
            self.dial(supervisor, supervisor.request, self.now + self.options.init_timeout)
            return
        self.coordinator = Coordinator(supervisor, Membership(supervisor.request, self.options, "run"))
        supervisor.link = self.coordinator.links[0] = Link(supervisor, self.coordinator, 0)
        self.at(self.now + 30, self.end_rendezvous, self.coordinator)

    def kill(self, node):
        self.die(self.current[node])

    def cut(self, node):
        supervisor, timeout = self.current[node], self.options.node_timeout
        if supervisor.is_gone or supervisor.is_cut:
            return
        links = [link for link in self.coordinator.links.values() if not link.is_cut]
        supervisor.is_cut = True
        for link in [link for link in links if link.is_cut]:
            ages = [self.dice.uniform(0, silence.probe_interval(timeout)) for _ in range(2)]  # of the last probes
            self.at(self.now + silence.tasks_limit(timeout) - ages[0], self.task_sees_silence, link)
            self.at(self.now + silence.coordinators_limit(timeout) - ages[1], self.coordinator_sees, link, LOST)

    def signal_all(self, number=signal.SIGUSR1):
        for node in self.current:
            self.at(self.now + self.dice.random(), self.signal_task, node, number)

    def signal_task(self, node, number):
        self.give_signal(self.current[node], number)

    def set_time_limit(self, seconds):
        limit = TimeLimit.of(0, seconds, self.options.save_time)
        self.to_job(self.coordinator, 0, recovery.Allocation(limit, self.requests[0].node))
        self.at(seconds, self.end_by_slurm)

    def end_by_slurm(self):
        for supervisor in self.supervisors:
            if not supervisor.is_cut:
                self.die(supervisor, is_noticed=False)

    def ask_for_requeue(self, supervisor, cause, excluded):
        if not supervisor.is_cut:
            self.requeues.append((self.now, cause, excluded, [one for one in self.living() if self.is_saving(one)]))
            self.end_by_slurm()

    # The network.

    def dial(self, supervisor, request, until):
        coordinator = self.coordinator
        if supervisor.is_gone:
            return
        is_reachable = coordinator.is_listening and not (coordinator.own.is_cut or supervisor.is_cut)
        if not is_reachable or coordinator.membership.has_place_of(request) or self.now > until:
            if self.now < until:
                self.at(self.now + 1, self.dial, supervisor, request, until)
            else:
                self.give_up_on_rendezvous(supervisor)
            return
        member = coordinator.membership.add(request).id
        supervisor.link = coordinator.links[member] = Link(supervisor, coordinator, member, request)
        if coordinator.recovery:
            self.to_job(coordinator, member, recovery.Joined())
        elif coordinator.membership.is_full:
            self.end_rendezvous(coordinator)

    def give_up_on_rendezvous(self, supervisor):
        if supervisor.task.assignment:
            self.to_task(supervisor, m.Release())
        else:
            self.die(supervisor)

    def die(self, supervisor, is_noticed=True):
        if supervisor.is_gone:
            return
        supervisor.is_dead = True
        for process in self.living(supervisor):
            process.exit_code = -signal.SIGKILL
        if is_noticed:
            self.close_links(supervisor)

    def close_links(self, supervisor):
        link = supervisor.link
        if link and link.coordinator.own is supervisor:
            self.hang_up(link.coordinator)
        else:
            self.deliver(link, "up", self.coordinator_sees, VANISHED)

    def hang_up(self, coordinator):
        coordinator.is_listening = False
        for link in coordinator.links.values():
            if link.member:
                self.deliver(link, "down", self.task_sees, tasks.CoordinatorLost(VANISHED))

    def task_sees_silence(self, link):
        supervisor = link.supervisor
        is_fenced = self.options.replaces_nodes or (supervisor.is_cut and self.options.can_recover)
        if supervisor.link is link and is_fenced:
            self.to_task(supervisor, m.Fence())
        self.task_sees(link, tasks.CoordinatorLost(LOST, is_cut_off=supervisor.is_cut))

    def task_sees(self, link, event):
        supervisor = link.supervisor
        if supervisor.link is not link:
            return
        if isinstance(event, tasks.CoordinatorLost):
            supervisor.link = None
            if not supervisor.task.assignment or supervisor.task.orphaned:  # it was still in the rendezvous
                self.dial(
                    supervisor, link.request, self.now + (self.options.init_timeout if self.options.rejoins else 0)
                )
                return
        self.to_task(supervisor, event)

    # The coordinator.

    def end_rendezvous(self, coordinator):
        membership = coordinator.membership
        if coordinator.recovery or coordinator.own.is_gone:
            return
        if len(membership) < membership.min_nodes:
            self.die(coordinator.own)
            return
        membership.settle()
        assignments = membership.assign([] if self.options.moves_ranks else membership.pick())
        coordinator.recovery = recovery.Recovery(self.options, membership, lambda suspect: suspect.member)
        self.assign(coordinator, assignments)
        self.act_for_job(coordinator, coordinator.recovery.start(assignments, self.now + 600))

    def assign(self, coordinator, assignments):
        coordinator.running = {member: one for member, one in assignments.items() if not one.is_standby}
        if coordinator.running:
            self.attempts.append([one.node for one in coordinator.running.values()])
        for member, assignment in assignments.items():
            self.send(coordinator, assignment, [member])

    def coordinator_sees(self, link, end):
        coordinator, member = link.coordinator, link.member
        if coordinator.own.is_gone or member not in coordinator.membership:
            return
        if not coordinator.recovery:
            coordinator.membership.remove(member)
            return
        if coordinator.own.is_cut and coordinator.is_listening:
            coordinator.is_listening = False
            self.to_job(coordinator, 0, recovery.CutOff())
            self.end_ranks(coordinator, 0, LOST)
            if self.options.can_recover:
                self.to_task(coordinator.own, m.Fence())
        ranks = [place.rank for place in coordinator.running[member].ranks] if member in coordinator.running else []
        living = {rank.rank for rank in link.supervisor.task.living} or set(ranks)
        end = m.End("unwatched") if coordinator.own.is_cut else end
        self.to_job(coordinator, member, recovery.Lost("is lost", [m.RankEnded(rank, end) for rank in living]))

    def end_ranks(self, coordinator, member, end):
        if coordinator.recovery.job.is_alive(member):
            self.to_job(coordinator, member, m.RankEnded(coordinator.running[member].ranks[0].rank, end))

    def from_task(self, link, message):
        coordinator = link.coordinator
        if coordinator.recovery and coordinator.recovery.is_current(link.member, message):
            is_done = link.member == 0 and isinstance(message, m.TaskExited)
            if is_done and coordinator.recovery.can_do_without_coordinator:
                self.send(coordinator, m.CoordinatorDone(), coordinator.running)
            self.to_job(coordinator, link.member, message)

    def to_job(self, coordinator, member, event):
        if not coordinator.own.is_gone:
            self.act_for_job(coordinator, coordinator.recovery.step(member, event, self.now))

    def act_for_job(self, coordinator, actions):
        for action in actions:
            match action:
                case jobs.Send(message, None):
                    self.send(coordinator, message, coordinator.running)
                case jobs.Send(m.Release(), 0):
                    pass
                case jobs.Send(message, one):
                    self.send(coordinator, message, [one])
                case jobs.Log(text) | recovery.FailStart(text):
                    self.said.append(text)
                case recovery.Summarize(cause, _, outlook) if not coordinator.own.is_cut:
                    rank = cause.suspect and cause.suspect.rank
                    self.summaries.append((coordinator.recovery.job.attempt, rank, cause.status))
                    self.said += outlook
                case recovery.BeginAttempt(assignments):
                    self.assign(coordinator, assignments)
                case recovery.Resign(status):
                    self.hang_up(coordinator)
                    self.send(coordinator, m.Release(status), [0])
                case recovery.Finish(status, cause, excluded):
                    coordinator.is_listening, self.has_finished = False, not coordinator.own.is_cut
                    if cause:
                        self.ask_for_requeue(coordinator.own, cause, excluded)
                    self.send(coordinator, m.Release(status), coordinator.links)
        self.tick_at(coordinator.recovery.next_deadline(self.now), self.to_job, coordinator, 0, jobs.Tick())

    def send(self, coordinator, message, members):
        for member in members:
            self.deliver(coordinator.links[member], "down", self.task_sees, message)

    # The supervisors.

    def to_task(self, supervisor, event):
        if supervisor.is_gone:
            return
        if isinstance(event, m.TimeWarning):
            self.give_signal(supervisor, signal.SIGUSR1, only_with_handler=True)
            return
        supervisor.task, actions = tasks.step(supervisor.task, event, self.now)
        answers = [answer for action in actions for answer in self.act(supervisor, action) or ()]
        for answer in answers:
            self.to_task(supervisor, answer)
        self.tick_at(tasks.next_deadline(supervisor.task), self.to_task, supervisor, tasks.Tick())

    def act(self, supervisor, action):
        """Returns the events that the driver would give back at once."""
        task, living = supervisor.task, self.living(supervisor)
        match action:
            case tasks.PrepareRanks(_, assignment):
                load_time = self.dice.choice([0, 2]) if assignment.job.attempt == 0 else 0
                self.at(self.now + load_time, self.to_task, supervisor, tasks.ReadyToSpawn())
            case tasks.SpawnRanks(ranks):
                return [event for rank in ranks for event in self.spawn(supervisor, rank)]
            case tasks.CheckNode(runs_health_check):
                assert not living
                is_bad = runs_health_check and supervisor.request.node in self.unhealthy
                self.deliver(supervisor.link, "up", self.from_task, m.Ready("is bad." if is_bad else ""))
            case tasks.Rejoin(last):
                request = replace(supervisor.request, last_attempt=last)
                self.at(self.now + 0.1, self.dial, supervisor, request, self.now + self.options.init_timeout)
            case tasks.Send(message):
                self.deliver(supervisor.link, "up", self.from_task, message)
                if isinstance(message, m.Saving) and task.orphaned and not supervisor.is_cut:
                    self.last_arrival["file"] = self.now
            case tasks.TellStop():
                supervisor.stopped_at = self.now
            case tasks.SignalRanks(ranks, number):
                for process in living:
                    if process.rank in ranks and not process.is_child:
                        self.stop(process, number)
            case tasks.KillAll():
                for process in living:
                    self.stop(process, signal.SIGKILL)
            case tasks.Inspect():
                saving = "somebody" if any(map(self.is_saving, living)) else ""
                elsewhere = self.now - self.last_arrival.get("file", -FOR_EVER) <= 1
                return [tasks.Inspected(bool(living), saving, is_saving_elsewhere=elsewhere)]
            case tasks.ReportLoss(end, "failure"):
                self.summaries.append((task.assignment.job.attempt, "coordinator", end.status))
            case tasks.Exit():
                self.leave(supervisor, action)

    def leave(self, supervisor, how):
        assert not [one for one in self.living(supervisor) if supervisor.task.stopping or not one.is_child]
        job = supervisor.task.assignment.job
        if how.tells_slurm and job.requeues < self.options.max_requeues:
            self.ask_for_requeue(supervisor, "the coordinator is lost", (job.coordinator_node,))
        elif how.tells_slurm and not self.options.can_recover:
            assert not [one for one in self.living() if not (one.supervisor.is_cut or one.is_child)]
        supervisor.exit = how
        self.close_links(supervisor)

    # The ranks.

    def living(self, supervisor=None):
        return [one for one in self.processes if one.exit_code is None and supervisor in (None, one.supervisor)]

    def is_saving(self, process):
        return not process.is_child and self.now < process.started + process.script.saves_until

    def spawn(self, supervisor, rank):
        attempt = supervisor.task.assignment.job.attempt
        assert all(one.attempt == attempt for one in self.living()), "two attempts overlap"
        assert all(one.rank != rank for one in self.living()), "two processes hold one rank"
        script = self.scripts(rank, attempt)
        self.processes.append(process := Process(rank, attempt, supervisor, script, self.now))
        self.at(self.now + script.ends_at, self.end, process, script.status)
        if script.child_lives_for:
            self.processes.append(child := Process(rank, attempt, supervisor, script, self.now, is_child=True))
            self.at(self.now + script.child_lives_for, self.end, child, 0)
        return [tasks.Spawned(rank), tasks.FromRank(rank, m.PhaseChanged(rank, "program"))]

    def stop(self, process, number):
        supervisor = process.supervisor
        if number == signal.SIGUSR1:  # one that has waited for the rank's start
            return
        if self.is_saving(process) and not supervisor.task.is_fenced:
            assert self.now >= supervisor.stopped_at + self.options.signal_window, "a save is cut short"
        process.terms += number == signal.SIGTERM
        assert process.terms <= 1
        if number == signal.SIGKILL or process.script.obeys_term:
            self.at(self.now, self.end, process, -number)

    def end(self, process, code):
        if process.exit_code is not None:
            return
        process.exit_code = code
        if process.is_child:
            self.to_task(process.supervisor, tasks.ChildExited())
            return
        end = m.End("exit", code) if code >= 0 else m.End("signal", 128 - code)
        self.to_task(process.supervisor, tasks.FromRank(process.rank, m.RankEnded(process.rank, end)))
        self.to_task(process.supervisor, tasks.RankExited(process.rank, code))

    def give_signal(self, supervisor, number, only_with_handler=False):
        ranks = [one for one in self.living(supervisor) if not one.is_child]
        handling = [one for one in ranks if one.script.leaves_on_warning is not None]
        if only_with_handler and not handling:
            return
        self.to_task(supervisor, tasks.SignalReceived(number))
        for process in handling:
            self.at(self.now + process.script.leaves_on_warning, self.end, process, process.script.warned_status)
        for process in ranks:
            if number == signal.SIGTERM and process not in handling and process.script.obeys_term:
                self.at(self.now, self.end, process, -number)
