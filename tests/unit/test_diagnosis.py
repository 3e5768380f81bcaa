"""From ranks' snapshots to a screen, a culprit or a straggler."""

import random
import time

import pytest

from trampoline.boot.monitor.waits import WaitMeter
from trampoline.diagnosis import blame, stalls, status_view, straggler
from trampoline.diagnosis.records import RankRecord
from trampoline.protocol import messages as m


def records(count):
    return [RankRecord(rank, f"n{rank // 8:04}", rank % 8, rank // 8, "", "program") for rank in range(count)]


def test_ten_thousand_ranks_fit_on_a_screen():
    def stack(rank):
        return f'File "/home/train.py", line {1 if rank == 7777 else 10 + rank % 50} in step'

    snapshots = {rank: m.Snapshot(0, rank, "running", stack(rank), 5, 4) for rank in range(10_000)}
    job = status_view.JobView("7", "run", "train.py", time.time(), 0, None)
    lines = status_view.render(job, records(10_000), snapshots, m.StatusWanted(False, False)).splitlines()
    assert len(lines) <= 20 and max(map(len, lines)) <= 130 and lines[2].startswith("7777 ")


def test_a_rank_that_waits_in_another_group_is_not_blamed():
    def snapshot(rank, *groups):
        return m.Snapshot(0, rank, "running", "", 0, 0, groups)

    ranks = records(3)
    ranks[0].groups = [m.GroupState("a", "0-1", 5, False, ["all_reduce"])]
    snapshots = {
        1: snapshot(1, m.GroupState("a", "0-1", 4, False), m.GroupState("b", "1-2", 9, True, ["barrier"])),
        2: snapshot(2, m.GroupState("b", "1-2", 8, False)),
    }
    assert blame.timeout(0, ranks, snapshots).rank == 2
    snapshots[1] = snapshot(1, m.GroupState("a", "0-1", 5, True, ["all_reduce"]))
    assert blame.timeout(0, ranks, snapshots) is None


def sampled(work, seed):
    """`work` gives each rank's seconds in a step. All then wait for the slowest."""
    dice, waits = random.Random(seed), {}
    steps = [work(step) for step in range(100)]
    for rank in range(3):
        meter, start, now = WaitMeter(), 0, 0
        for number, seconds in enumerate(steps):
            while now < start + max(seconds):
                is_waiting, pause = now > start + seconds[rank], dice.uniform(0.015, 0.045)
                meter.sample(number + is_waiting, pause, pause * is_waiting)
                now += pause
            start += max(seconds)
        waits[rank] = m.Waits(*meter.shares())
    return straggler.find(waits, "abc")


@pytest.mark.parametrize("seed", range(10))
def test_stragglers(seed):
    dice = random.Random(seed)
    assert sampled(lambda _: (0.05, 0.1, 0.05), seed).rank == 1
    assert sampled(lambda step: (0.05 + 2 * (step % 5 == 0), 0.05, 0.05), seed) is None
    assert sampled(lambda _: [0.05 + dice.expovariate(30) for _ in range(3)], seed) is None


def still(seconds, blocked=0, asleep=0, steps=0, state="running"):
    return m.Snapshot(0, 0, state, "", 0, 0, work=m.Work(steps), stillness=m.Stillness(seconds, blocked, asleep))


@pytest.mark.parametrize(
    "snapshots, stalled, for_the_warning",
    [
        ([still(90, blocked=80), still(70)], 70, 70),
        ([still(90, blocked=1), still(90)], 1, 1),  # one has just come to a barrier, after work that nobody saw
        ([still(90, asleep=90), still(90)], 0, 0),
        ([still(90, asleep=90), still(90, asleep=60)], 60, 60),
        ([still(90, steps=5), still(80, steps=5)], 0, 80),
        ([still(90), still(0, blocked=85, state="stopped")], 85, 85),
        ([still(90, blocked=90, state="stopped")] * 2, 0, 0),
        ([], 0, 0),
    ],
)
def test_a_stall_needs_evidence(snapshots, stalled, for_the_warning):
    assert (stalls.stalled_for(snapshots), stalls.still_for(snapshots)) == (stalled, for_the_warning)
