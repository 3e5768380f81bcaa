"""Which ending is a failure, which failure came first, and how to say so."""

import signal
from collections.abc import Callable, Iterable, Sequence

from ..options import Options
from ..ranges import fold_hosts, name_ranks
from .record import End, Failure, Member, Record

SCHEDULER_SIGNALS = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU")

_PHASES = {
    "python": "starting Python",
    "mpi": "in MPI_Init",
    "torch": "importing torch",
    "store": "waiting for the others",
    "group": "connecting the process group",
}


def signal_name(status: int) -> str:
    try:
        return signal.Signals(status - 128).name
    except ValueError:
        return f"signal {status - 128}"


def patience(end: End) -> float:
    """Seconds to wait for news that explains this ending: a scheduler's signal, or the failure that it echoes."""
    if end.kind == "signal" and signal_name(end.status) not in SCHEDULER_SIGNALS:
        return 0  # mpirun is about to kill the hub
    return 1.5 if end.echo else 0.25


def is_excused(end: End, record: Record, just_signalled: bool) -> bool:
    """Whether the rank left in answer to the scheduler."""
    if not record.signals or end.kind in ("lost", "unwatched"):
        return False
    if end.kind == "vanished" and just_signalled:
        return True
    return record.winding_down or end.kind == "exit" or signal_name(end.status) in record.signals


def first_to_fail(suspects: Sequence[Member]) -> Member:
    """Of endings that came close together, a death causes the others, and an echo causes none."""
    return min(
        suspects,
        key=lambda member: (1,) if not member.end else (member.end.echo, member.end.kind in ("exit", "exception")),
    )


def describe(rank: int, host: str, end: End, hint: str, options: Options) -> str:
    who = f"rank {rank} on {host}"
    if end.kind == "problem":
        return f"{who}: {end.detail}"
    killed = "from outside, often for lack of memory"
    how = {
        "exit": f"it exited with status {end.status}",
        "exception": "it raised an exception",
        "signal": f"it was killed by {signal_name(end.status)}" + f" ({killed})" * (end.status == 137),
        "vanished": f"it died without a word, as by SIGKILL ({killed})",
        "lost": f"its node has been silent on the network for {options.node_timeout:g} s (--node-timeout)",
    }[end.kind]
    detail = [f"  {line}" for line in end.detail.splitlines()]
    return "\n".join([f"{who} failed first: {how}.", *detail, *filter(None, [hint])])


def blame(culprit: Member, record: Record, options: Options) -> Failure:
    end = culprit.end
    assert end
    if record.size == 1 and culprit.phase == "python" and not options.stays_watched(1):
        return Failure(end.kind, end.status, "", culprit.rank)  # Python says why it cannot load a program
    lines = [describe(culprit.rank, culprit.host, end, culprit.hint, options)]
    left = [other.rank for other in record.members if other.end and other.end.kind == "exit" and not other.end.status]
    if end.echo and left:
        lines.append(f"{name_ranks(left)} had already ended with status 0, which may have broken the connection.")
    if any(not other.end and other.phase == "program" for other in record.members) and end.kind != "problem":
        lines.append(f"stopping the other ranks in {options.grace:g} s (--grace).")
    return Failure(end.kind, end.status, "\n".join(lines), culprit.rank)


def late_start(members: Iterable[Member], seconds: float) -> Failure:
    """Those furthest behind come first, since the others wait for them."""
    groups = _group((member for member in members if member.phase in _PHASES), lambda member: member.phase)
    lines = [f"start-up did not finish within {seconds:g} s:"]
    for phase, doing in _PHASES.items():
        if phase in groups:
            lines.append(f"  {_who(groups[phase])}: still {doing}")
    fix = "look at the ranks named first; on a slow cluster, raise --init-timeout"
    if "mpi" in groups:
        fix += "; if the program needs no MPI, pass --no-mpi-init"
    return Failure("start-up", 1, "\n".join([*lines, f"fix: {fix}"]))


def version_warnings(members: Sequence[Member]) -> list[str]:
    warnings = []
    for library, title in (("torch", "torch"), ("mpi", "MPI")):
        known = (member for member in members if library in member.versions)
        groups = _group(known, lambda member, library=library: member.versions[library])
        if len(groups) > 1:
            builds = "; ".join(f"{version} for {_who(group)}" for version, group in groups.items())
            warnings.append(f"warning: ranks run different {title} versions: {builds}.")
    return warnings


def _group(members: Iterable[Member], key: Callable[..., str]) -> dict[str, list[Member]]:
    groups: dict[str, list[Member]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups


def _who(members: Sequence[Member]) -> str:
    return f"{name_ranks(member.rank for member in members)} on {fold_hosts(member.host for member in members)}"
