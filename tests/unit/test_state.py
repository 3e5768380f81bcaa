"""An attempt's state machine, under any order of exits, signals, lost nodes and timers."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trampoline.coordinator import state
from trampoline.options import Options
from trampoline.protocol import messages as m

TASKS = 4
OPTIONS = Options(grace=10, signal_window=100)
CRASHES = [m.End("exception", 1), m.End("signal", 139), m.End("signal", 137), m.End("lost", 1), m.End("problem", 2)]
ANSWERS = [m.End("exit", 99), m.End("exit", 1), m.End("signal", 143)]
SECONDARY = m.End("exception", 1, secondary=True)
CLEAN = m.End("exit")

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
tasks = st.integers(0, TASKS - 1)
pauses = st.sampled_from([0, 0, 0.01, 0.2, 1, 7, 60, 150])


def histories(*events):
    """Lists of (pause, task, event). An End stands for the rank's exit, and "scheduler" for a signal to all."""
    return st.lists(st.tuples(pauses, tasks, st.sampled_from(events)), max_size=14)


class Simulation:
    """Stands for the coordinator: it delivers the Ticks that the state machine asks for, and no others."""

    def __init__(self, size=TASKS, options=OPTIONS):
        self.job, self.now, self.actions = state.start(options, range(size), 0, 600), 0.0, []
        self.living = set(range(size))
        for task in range(size):
            self.step(task, m.TaskStarted())

    def step(self, task, event):
        self.job, actions = state.step(self.job, task, event, self.now)
        self.actions += [(self.now, action) for action in actions]

    def wait(self, seconds):
        until = self.now + seconds
        for _ in range(100):
            if (deadline := state.next_deadline(self.job)) is None or deadline > until:
                self.now = until
                return
            self.now = max(self.now, deadline)
            self.step(0, state.Tick())
        raise AssertionError("a deadline never passes")

    def play(self, history):
        for pause, task, event in history:
            self.wait(pause)
            if event == "scheduler":
                for one in sorted(self.living):
                    self.step(one, m.Signalled("SIGUSR1"))
            elif task in self.living and isinstance(event, m.End):
                self.living.remove(task)
                self.step(task, m.RankEnded(task, event))
                self.step(task, m.TaskExited(stays=True))
            elif task in self.living:
                self.step(task, event)
        return self

    def finish(self):
        return self.play([(0, task, CLEAN) for task in range(TASKS)] + [(1000, 0, state.Tick())])

    def all(self, kind):
        return [(when, action) for when, action in self.actions if isinstance(action, kind)]


NOISE = ("scheduler", m.Signalled("SIGTERM"), m.Finalizing(), state.Tick())


@seeded
@given(histories(CLEAN, *NOISE))
def test_no_healthy_job_is_ended(history):
    run = Simulation().play(history).finish()
    assert not run.all(state.Announce) and run.job.status == 0 and run.job.phase is state.Phase.DONE


@seeded
@given(histories(*NOISE), st.lists(st.tuples(st.floats(0, 24), tasks, st.sampled_from([CLEAN, *ANSWERS])), max_size=4))
def test_a_rank_that_leaves_within_the_window_stops_nobody(before, exits):
    run = Simulation().play([*before, (0, 0, "scheduler"), *exits]).finish()
    assert not run.all(state.Announce)


@seeded
@given(histories(CLEAN, *NOISE), tasks, st.sampled_from([*CRASHES, *ANSWERS, SECONDARY]), histories(*NOISE))
def test_every_failure_ends_a_job_that_goes_on(before, task, end, after):
    run = Simulation().play(before)
    if task in run.living and len(run.living) > 1:
        run.play([(0, task, end), *after]).wait(1000)
        ((_, announce),) = run.all(state.Announce)
        assert (announce.cause.suspect.rank, run.job.status) == (task, end.status)
        assert any(isinstance(send.message, m.Stop) for _, send in run.all(state.Send))


@seeded
@given(histories(CLEAN, *NOISE), tasks, st.sampled_from(CRASHES))
def test_a_crash_is_announced_within_a_second_whatever_the_signals(before, task, end):
    run = Simulation().play(before)
    if task in run.living:
        run.play([(0, task, end)]).wait(1)
        assert len(run.all(state.Announce)) == 1


@seeded
@given(histories(CLEAN, SECONDARY, *CRASHES, *ANSWERS, *NOISE))
def test_there_is_at_most_one_root_cause_and_no_status_is_lost(history):
    run = Simulation()
    ends = {}
    for item in history:
        if isinstance(item[2], m.End):
            ends.setdefault(item[1], item[2])
        run.play([item])
    run.finish()
    announced = run.all(state.Announce)
    assert len(announced) == 1 if set(ends.values()) & set(CRASHES) else len(announced) <= 1
    assert run.job.status in ({end.status for end in ends.values()} - {0} or {0})
    assert run.job.phase is state.Phase.DONE


@seeded
@given(st.permutations([SECONDARY, SECONDARY, SECONDARY, m.End("signal", 139)]))
def test_a_death_is_preferred_to_the_connections_that_it_breaks(ends):
    run = Simulation().play([(0.01, task, end) for task, end in enumerate(ends)]).finish()
    assert run.job.status == 139


def test_the_state_stays_small_under_mixed_endings():
    """Each event then takes the same few steps, however many ranks have ended before it."""
    run = Simulation(4096).play([(0, 0, "scheduler")])
    for task in range(4096):
        run.play([(0, task, [CLEAN, SECONDARY, *ANSWERS][task % 5])])
        assert len(run.job.suspects) <= 4
    assert run.job.phase is state.Phase.DONE and not run.all(state.Announce)


def test_what_a_task_says_before_its_assignment_is_about_the_last_attempt():
    job = state.start(OPTIONS, [7, 2], 1, 600)
    job, _ = state.step(job, 7, m.AttemptBegun(0), 0)
    job, _ = state.step(job, 2, m.AttemptBegun(1), 0)
    ended = m.RankEnded(0, CRASHES[0])
    assert [job.is_about_this_attempt(member, ended) for member in (7, 2)] == [False, True]
    assert job.is_about_this_attempt(7, m.Signalled("SIGTERM"))


def test_a_broken_connection_waits_for_the_signal_to_spread():
    """In a large job, the coordinator takes seconds to hear of the signal from all tasks."""
    run = Simulation().play([(0, task, m.Signalled("SIGTERM")) for task in range(3)])
    run.play([(0, 0, CLEAN), (0, 1, m.End("signal", 143)), (0, 2, SECONDARY), (4, 3, m.Signalled("SIGTERM"))])
    assert not run.finish().all(state.Announce) and run.job.status == 143
