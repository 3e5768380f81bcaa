"""The coordinator's record of which ranks need a process group, or its store, from the others.

The wrapper's group starts only once all ranks have joined. A rank that has no use for it asks at its end whether
another does. Rank 0's store has to outlive the other ranks' NCCL groups.
"""

from ..errors import LaunchError
from ..protocol import messages as m


class GroupRoll:
    """Follows the ranks of one attempt. There is no I/O here."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._joined: dict[int, None] = {}  # in order
        self._not_waiting: set[int] = set()  # those that are idle, or will never join
        self._absent: tuple[int, str] | None = None  # the first rank that will never join, and what it did instead
        self._has_reported_deadlock = False
        self._is_store_kept = False
        self._done_with_store = {0}

    def take(self, message: m.Message) -> list[m.Message]:
        """Notes a rank's message, and returns those that all tasks must now get."""
        match message:
            case m.GroupUse(rank, "joins"):
                self._joined[rank] = None
                return [m.GroupWanted(True)] if len(self._joined) == 1 else []
            case m.GroupUse(rank, "idle"):
                return self._does_not_wait(rank)
            case m.GroupUse(rank, "declines"):
                return self._will_not_join(rank, "called init_process_group or destroy_process_group")
            case m.RankEnded(rank, m.End("exit", 0)):
                return self._will_not_join(rank, "ended")
            case m.HostsStore():
                self._is_store_kept = True
            case m.Initialized(rank) if rank:
                self._done_with_store.discard(rank)
            case m.GroupDestroyed(rank) | m.Usage(rank) | m.RankEnded(rank, m.End("unwatched")):
                self._done_with_store.add(rank)
        if self._is_store_kept and len(self._done_with_store) == self._size:
            self._is_store_kept = False
            return [m.StoreUnused()]
        return []

    def take_deadlock(self) -> tuple[int, LaunchError] | None:
        """The rank that others wait for in vain, and the error for it. Only one call returns it."""
        if self._has_reported_deadlock or not (self._joined and self._absent):
            return None
        self._has_reported_deadlock = True
        (rank, what), waiter = self._absent, next(iter(self._joined))
        cause = f"it has {what} without joining the wrapper's process group, and rank {waiter} waits for it there."
        return rank, LaunchError(cause, "pass --dist-init, which makes the group before the program's first line")

    def _will_not_join(self, rank: int, what: str) -> list[m.Message]:
        if rank not in self._joined and not self._absent:
            self._absent = (rank, what)
        return self._does_not_wait(rank)

    def _does_not_wait(self, rank: int) -> list[m.Message]:
        is_new = rank not in self._not_waiting
        self._not_waiting.add(rank)
        nobody_wants_it = len(self._not_waiting) == self._size and not self._joined
        return [m.GroupWanted(False)] if is_new and nobody_wants_it else []
