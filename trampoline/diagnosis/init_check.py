"""Finding a program's own `init_process_group` that can never complete, because its ranks look in different places."""

from collections.abc import Sequence

from ..errors import LaunchError
from ..protocol.messages import Initializing
from .records import RankRecord

WAIT = 5.0  # seconds after the last rank has called it; a tunnel or a shared network can make odd addresses right


def mismatch(calls: Sequence[Initializing], ranks: Sequence[RankRecord]) -> tuple[int, LaunchError] | None:
    """The first rank that cannot find rank 0, and why. `calls` are those of all ranks, in order."""
    first, home = calls[0], ranks[0].host
    for call, record in zip(calls, ranks, strict=True):
        if call.port != first.port:
            cause = f"init_process_group waits at port {call.port} (MASTER_PORT), but rank 0 listens on {first.port}."
            return call.rank, LaunchError(cause, "leave MASTER_PORT as the wrapper sets it, the same for all ranks")
        if call.is_local and record.host != home:
            cause = f"init_process_group waits at {call.host} (MASTER_ADDR), its own node, but rank 0 is on {home}."
            return call.rank, LaunchError(cause, "leave MASTER_ADDR as the wrapper sets it")
    return None
