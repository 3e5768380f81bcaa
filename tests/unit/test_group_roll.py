"""Who must join the wrapper's group, and when rank 0's store may go."""

from itertools import permutations

from trampoline.coordinator.group_roll import GroupRoll
from trampoline.protocol import messages as m

ENDED = m.End("exit")


def answers(messages, size=3):
    roll = GroupRoll(size)
    return [answer for message in messages for answer in roll.take(message)], roll.take_fault()


def test_idle_ranks_are_told_to_join_in_any_order():
    for order in permutations([m.GroupUse(0, "idle"), m.GroupUse(1, "joins"), m.GroupUse(2, "joins")]):
        assert answers(order) == ([m.GroupWanted(True)], None)


def test_idle_ranks_may_go_once_nobody_can_want_the_group():
    messages = [m.GroupUse(0, "idle"), m.GroupUse(1, "declines"), m.RankEnded(2, ENDED)]
    for order in permutations(messages):
        assert answers(order[:2]) == ([], None)
        assert answers([*order, m.RankEnded(0, ENDED)]) == ([m.GroupWanted(False)], None)


def test_a_rank_that_has_gone_is_named_in_any_order():
    for order in permutations([m.GroupUse(0, "joins"), m.RankEnded(2, ENDED), m.GroupUse(1, "idle")]):
        rank, error = answers(order)[1]
        assert rank == 2 and "rank 0 waits" in str(error)
    assert answers([m.GroupUse(0, "joins"), m.GroupUse(2, "joins"), m.RankEnded(2, ENDED)])[1] is None


def test_the_store_stays_until_no_other_rank_needs_it():
    messages = [m.HostsStore(), m.GroupDestroyed(1), m.Usage(2, 0, None), m.RankEnded(3, m.End("unwatched"))]
    for order in permutations(messages):
        assert answers(order[:3], 4)[0] == [] and answers(order, 4)[0] == [m.StoreUnused()]
    assert answers([m.GroupDestroyed(1), m.Initialized(1), m.HostsStore()], 2)[0] == []


def test_the_second_rank_that_steps_alone_stops_all():
    alone = [m.GroupUse(rank, "steps alone") for rank in range(3)]
    assert answers(alone[:1]) == ([], None) and answers(alone) == ([m.SeveralAlone()], None)


def test_two_ranks_may_claim_one_place_only_in_turn_or_at_two_addresses():
    first, second, elsewhere = (m.RankClaimed(rank, 0, "n01", port) for rank, port in ((0, 1), (1, 1), (1, 2)))
    for order in permutations([first, second]):
        rank, error = answers(order)[1]
        assert rank == 1 and "ranks 0 and 1 both claim rank 0" in str(error)
    assert answers([first, elsewhere])[1] is answers([first, m.GroupDestroyed(0), second])[1] is None
    assert answers([first, first])[1] is None
