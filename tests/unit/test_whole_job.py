"""Whole jobs on fixed nodes, with seeded random histories of failures, saves and signals."""

import random
import signal

import pytest
from simulation import FOR_EVER, Script, World

from trampoline.coordinator import recovery
from trampoline.options import Options

SEEDS = range(150)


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
        world.at(dice.uniform(3, 300), world.signal_all)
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
    world = World(seed, any_options(dice), lambda *_: Script(leaves_on_warning=dice.choice([0, 0.3, 5, 90])))
    world.at(dice.uniform(3, 50), world.signal_all)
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
    world.at(when := dice.uniform(3, 6), world.signal_all)
    world.run()
    assert world.job.attempt > 0 and max(one.started for one in world.processes) < when + 2 and 0 not in world.statuses


@pytest.mark.parametrize("seed", SEEDS)
def test_the_coordinators_node_is_lost_at_any_time(seed):
    dice = random.Random(seed)
    options, fails_at = any_options(dice, max_restarts=0, node_timeout=5), dice.choice([5, FOR_EVER])

    def scripts(rank, _):
        script = Script(ends_at=fails_at, status=3) if rank == 1 else bystander(dice)
        script.saves_until = min(script.saves_until, 70)
        return script

    world = World(seed, options, scripts)
    was_released, when = [], dice.uniform(3, 30)
    world.at(when, lambda: was_released.append(world.coordinator.recovery.phase is recovery.Phase.OVER))
    world.at(when, world.cut, 0)
    world.run()
    assert len(world.summaries) == 1 and world.statuses <= {1, 3}
    assert sum(one.tells_slurm for one in world.exits) == (0 if was_released[0] else 1)
