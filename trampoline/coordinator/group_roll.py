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
        self._alone: set[int] = set()  # those that take optimizer steps with no group
        self._claimed: dict[int, m.RankClaimed] = {}  # by rank, for as long as it has that group
        self._claimants: dict[tuple[int, str, int], m.RankClaimed] = {}  # the latest for each rank and address
        self._clash: tuple[int, LaunchError] | None = None
        self._has_reported_fault = False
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
            case m.GroupUse(rank, "steps alone"):
                self._alone.add(rank)
                return [m.SeveralAlone()] if len(self._alone) == 2 else []
            case m.RankClaimed():
                self._note_claim(message)
            case m.RankEnded(rank, m.End("exit", 0)):
                return self._will_not_join(rank, "ended")
            case m.HostsStore():
                self._is_store_kept = True
            case m.Initialized(rank) if rank:
                self._done_with_store.discard(rank)
            case m.GroupDestroyed(rank) | m.Usage(rank) | m.RankEnded(rank, m.End("unwatched")):
                self._done_with_store.add(rank)
                self._claimed.pop(rank, None)
        if self._is_store_kept and len(self._done_with_store) == self._size:
            self._is_store_kept = False
            return [m.StoreUnused()]
        return []

    def take_fault(self) -> tuple[int, LaunchError] | None:
        """The rank that keeps a group from starting, and the error for it. Only one call returns it."""
        fault = None if self._has_reported_fault else self._clash or self._deadlock()
        self._has_reported_fault |= bool(fault)
        return fault

    def _note_claim(self, claim: m.RankClaimed) -> None:
        key = (claim.claimed, claim.host, claim.port)
        other = self._claimants.get(key)
        self._claimed[claim.rank] = self._claimants[key] = claim
        if other and other.rank != claim.rank and self._claimed.get(other.rank) is other and not self._clash:
            first, second = sorted((other.rank, claim.rank))
            cause = f"ranks {first} and {second} both claim rank {claim.claimed} in init_process_group (SLURM_PROCID)."
            fix = "this program needs one task for each rank: drop --nproc-per-node, and give srun --ntasks-per-node"
            self._clash = second, LaunchError(cause, fix)

    def _deadlock(self) -> tuple[int, LaunchError] | None:
        if not (self._joined and self._absent):
            return None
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
