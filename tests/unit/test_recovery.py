"""Long jobs in simulated time, under any order of joins, losses and signals.

The simulation itself checks that no two live processes hold one rank, that no save is cut short, and that no job hangs.
"""

import os
import random
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import FOR_EVER, Script, World

from trampoline.coordinator.time_limit import TimeLimit
from trampoline.options import Options

NODES = 4
WORK = 400  # seconds that an attempt needs

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=int(os.environ.get("LONG", 200)))
seeds = st.integers(0, 10**6)
pauses = st.sampled_from([0, 0, 0.05, 0.3, 1, 4, 9, 11, 35, 100])


def histories(*kinds, first_node=0):
    return st.lists(st.tuples(pauses, st.sampled_from(kinds), st.integers(first_node, NODES - 1)), max_size=8)


def long_job(**options):
    return Options(**{"node_timeout": 10, "signal_window": 100, "init_timeout": 200, **options})


def ranks_of_any_kind(seed):
    """They end by themselves, but may be slow to stop, or save, or leave a child."""
    dice = random.Random(seed)
    return lambda *_: Script(
        ends_at=WORK,
        saves_until=dice.choice([0, 0, 0, 20]),
        obeys_term=dice.random() < 0.8,
        leaves_on_warning=dice.choice([None, 0, 3]),
        warned_status=dice.choice([0, 99]),
        child_lives_for=dice.choice([0, 0, WORK]),
    )


def play(world, history):
    def crash(node):
        for process in world.living(world.current[node])[:1]:
            world.end(process, -signal.SIGSEGV)

    happenings = {
        "kill": world.kill,
        "cut": world.cut,
        "start": world.start_task,
        "crash": crash,
        "go bad": lambda node: world.unhealthy.add(world.requests[node].node),
        "term": lambda node: world.signal_task(node, signal.SIGTERM),
        "shut down": lambda node: (world.signal_task(node, signal.SIGTERM), world.at(world.now + 1, world.kill, node)),
        "term all": lambda _: world.signal_all(signal.SIGTERM),
        "warn all": lambda _: world.signal_all(signal.SIGUSR1),
    }
    when = 0.5  # the rendezvous is over
    for pause, kind, node in history:
        when += pause
        world.at(when, happenings[kind], node)
    return world.run()


@seeded
@given(seeds, st.integers(1, 2), histories("kill", "cut", "crash", "go bad", "shut down", first_node=1))
def test_a_spare_takes_the_very_place_of_a_node_that_fails(seed, spares, history):
    options = long_job(spare_nodes=spares, max_restarts=20)
    world = play(World(seed, options, ranks_of_any_kind(seed), NODES), history)
    for before, after in zip(world.attempts, world.attempts[1:], strict=False):
        assert all(
            old == new or (old not in after and new not in before) for old, new in zip(before, after, strict=True)
        )
    assert all(len(nodes) == NODES - spares for nodes in world.attempts)
    if len({node for _, _, node in history}) <= spares:
        assert world.statuses == {0} and {one.exit_code for one in world.processes[-1:]} == {0}


@seeded
@given(seeds, histories("kill", "cut", "term", "go bad"))
def test_losing_a_spare_disturbs_nothing(seed, history):
    world = World(seed, long_job(spare_nodes=2, max_restarts=2), lambda *_: Script(WORK), NODES)
    spares = [node for node in range(1, NODES) if world.requests[node].rank >= 2]
    play(world, [(pause + 3, kind, spares[node % len(spares)]) for pause, kind, node in history])
    assert len(world.attempts) == 1 and world.statuses == {0} and {one.exit_code for one in world.processes} == {0}


@seeded
@given(seeds, st.integers(1, NODES), histories("kill", "cut", "start", "start", "crash", "term", "term all"))
def test_any_order_of_joins_and_losses_without_a_launcher(seed, min_nodes, history):
    options = long_job(min_nodes=min_nodes, nnodes=NODES, rejoins=True, max_restarts=20)
    world = play(World(seed, options, ranks_of_any_kind(seed), NODES), history)
    assert all(len(nodes) >= min_nodes for nodes in world.attempts)


@seeded
@given(seeds, st.lists(st.tuples(st.sampled_from(["kill", "term"]), st.integers(0, NODES - 1), pauses), max_size=3))
def test_a_task_that_is_started_again_gets_its_ranks_back(seed, outages):
    """That includes the coordinator's."""
    world = World(seed, long_job(rejoins=True, max_restarts=len(outages)), lambda *_: Script(WORK), NODES)
    play(world, [step for how, node, pause in outages for step in ((60, how, node), (pause + 20, "start", node))])
    assert world.attempts == [["n0", "n1", "n2", "n3"]] * (len(outages) + 1)
    assert {world.current[node].exit.status for node in range(NODES)} == {0}


@seeded
@given(
    seeds, st.integers(0, 2), histories("kill", "cut", "crash", "go bad", "warn all"), st.sampled_from([60, 300, 5000])
)
def test_no_job_is_requeued_twice(seed, spares, history, limit):
    """A job is requeued if it has not finished, unless a crash or a second loss has left nobody who could know."""
    options = long_job(spare_nodes=spares, max_restarts=spares, max_requeues=3)
    world = World(seed, options, ranks_of_any_kind(seed), NODES)
    world.set_time_limit(limit)
    play(world, history)
    assert len(world.requeues) <= 1
    kinds, losses = {kind for _, kind, _ in history}, {node for _, kind, node in history if kind in ("kill", "cut")}
    is_check_at_fault = len({node for _, kind, node in history if kind == "go bad"}) == NODES
    if (
        "crash" not in kinds
        and not is_check_at_fault
        and (limit < WORK if 0 not in losses else losses == {0} and limit > WORK)
    ):
        has_finished = limit > WORK and world.job.status == 0
        assert len(world.requeues) == 1 or has_finished
    is_fenced = spares and world.current[0].is_cut  # no task can then tell whether a spare is taking its place
    for when, _, _, saving in world.requeues:
        assert not [one for one in saving if not one.supervisor.is_cut] or when > limit - 5 or is_fenced


@pytest.mark.parametrize("status", [0, 3])
@pytest.mark.parametrize("ends_at", [10, 800])  # the second is after the warning, which these ranks have no handler for
def test_a_finished_program_and_an_ordinary_error_never_requeue(status, ends_at):
    options = long_job(spare_nodes=1, max_restarts=9 if ends_at < 100 else 0, max_requeues=3)
    world = World(0, options, lambda rank, _: Script(ends_at, status if rank == 0 else 0), NODES)
    world.set_time_limit(1000)
    assert world.run().statuses == {status} and not world.requeues


@pytest.mark.parametrize("requeues", [0, 3])
def test_the_time_limit_requeues_until_the_requeues_are_used_up(requeues):
    script = Script(leaves_on_warning=40, warned_status=0)
    world = World(0, long_job(max_requeues=3), lambda *_: script, NODES, requeues)
    world.set_time_limit(1000)
    world.run()
    assert [round(when) for when, *_ in world.requeues] == ([] if requeues else [740])
    assert any("it has had 3 requeues" in line for line in world.said) == bool(requeues)


@pytest.mark.parametrize("number, requeues", [(signal.SIGUSR1, 1), (signal.SIGTERM, 0)])
def test_a_lost_node_is_requeued_despite_a_warning_but_not_despite_a_cancel(number, requeues):
    world = World(0, long_job(max_requeues=1), lambda *_: Script(), NODES)
    world.set_time_limit(10_000)
    world.at(100, world.kill, 1)
    world.at(102, world.signal_all, number)
    assert [excluded for _, _, excluded, _ in world.run().requeues] == [(world.requests[1].node,)] * requeues


def test_two_of_four_nodes_that_shut_down_in_turn_are_not_taken_for_a_cancel():
    world = World(1, long_job(spare_nodes=2, max_restarts=2), ranks_of_any_kind(1), NODES)
    assert play(world, [(0, "shut down", 1), (1, "shut down", 2)]).statuses == {0}


def test_an_ordinary_error_is_not_requeued_by_a_warning_that_comes_while_it_ends():
    scripts = [Script(600, 3), Script(saves_until=690, leaves_on_warning=90)]
    world = World(0, long_job(max_requeues=1), lambda rank, _: scripts[min(rank, 1)], NODES)
    world.set_time_limit(1000)
    world.at(650, world.signal_all)
    assert world.run().statuses == {3} and not world.requeues


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_program_that_saves_and_exits_because_one_node_is_shutting_down_goes_on(restarts):
    options = long_job(spare_nodes=1, max_restarts=restarts, max_requeues=1)
    world = World(0, options, lambda _, attempt: Script(11, leaves_on_warning=1, warned_status=0), NODES)
    node = next(node for node in range(1, NODES) if world.requests[node].rank < NODES - 1)
    world.at(10, world.signal_task, node, signal.SIGTERM)
    assert (len(world.run().attempts), len(world.requeues)) == (1 + restarts, 1 - restarts)


def test_a_save_that_never_ends_does_not_cost_the_requeue():
    world = World(0, long_job(max_requeues=1), lambda *_: Script(saves_until=FOR_EVER), NODES)
    world.set_time_limit(1000)
    assert [when for when, *_ in world.run().requeues] == [997]


@pytest.mark.parametrize("fault, excluded", [(-signal.SIGSEGV, ("n0", "n3")), (3, None)])
def test_a_node_that_is_the_root_cause_twice_in_a_row(fault, excluded):
    """The first such node makes way for the spare. For the second there is none, and only a crash then requeues."""
    options = long_job(spare_nodes=1, max_restarts=6, max_requeues=1)
    world = World(0, options, lambda rank, _: Script(5, fault) if rank == 0 else Script(), NODES).run()
    assert [nodes[0] for nodes in world.attempts] == ["n0"] * 2 + ["n3"] * (2 if excluded else 5)
    assert [one[2] for one in world.requeues] == ([excluded] if excluded else [])


def test_a_check_that_fails_everywhere_requeues_nothing():
    world = World(0, long_job(spare_nodes=1, max_restarts=1, max_requeues=3), lambda *_: Script(5), NODES)
    world.unhealthy = {request.node for request in world.requests}
    assert world.run().statuses == {1} and not world.requeues and not world.processes


@pytest.mark.parametrize(
    "length, save_time, lead", [(86400, 300, 300), (600, 300, 300), (599, 300, 149.75), (60, 300, 15)]
)
def test_a_short_job_gets_most_of_its_time(length, save_time, lead):
    limit = TimeLimit.of(100, 100 + length, save_time)
    assert limit.end - limit.warn_at == lead and limit.warn_at < limit.stop_at < limit.requeue_at < limit.end
