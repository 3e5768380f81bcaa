"""The text that says why a job failed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from ..options import Options
from ..protocol.messages import End, JobInfo, Snapshot
from ..protocol.silence import WARN_AFTER
from ..system.ranges import clock, fold_hosts, name_ranks
from ..system.signals import signal_name
from ..system.tables import align
from . import blame, places, stacks, stalls
from .records import Failure, RankRecord

_MORE_MEMORY = "fix: ask the scheduler for more (--mem), or use fewer ranks or loader workers on a node"
_MORE_POD_MEMORY = "fix: raise the container's resources.limits.memory, or use fewer ranks or loader workers in a pod"
_WHOLE_POD = "if the pod was not deleted or evicted, see whether `kubectl describe pod` says OOMKilled."
_WHOLE_TASK = "a likely cause is a lack of memory, for which the kernel can kill a whole task (memory.oom.group)."


def describe(rank: int, host: str, end: End, hint: str, options: Options) -> str:
    """Says how one rank has failed. `hint` is advice that depends on what the rank was doing."""
    who = f"rank {rank} on {host}"
    if end.kind == "problem":
        return f"{who}: {end.detail}"
    lines = [f"{who} failed first: {_how(end, options)}.", *_indented(end.detail.splitlines())]
    if end.out_of_memory:
        lines.append(_MORE_POD_MEMORY if options.in_pod else _MORE_MEMORY)
    elif hint:
        lines.append(hint)
    if end.kind == "vanished":
        lines.append(_WHOLE_POD if options.in_pod else _WHOLE_TASK)
    return "\n".join(lines)


def rank_failed(
    rank: int,
    ranks: Sequence[RankRecord],
    snapshots: Mapping[int, Snapshot],
    options: Options,
    delay: float,
    outlasted: bool,
) -> Failure:
    """The failure for a rank whose record has its end. After a timeout, it names the rank that never came instead.

    `delay` is the time until the others get SIGTERM. `outlasted` says that the rank left in answer to a signal, and
    that others ran on past the window.
    """
    record = ranks[rank]
    end = record.end
    assert end
    if end.timed_out and (blamed := blame.timeout(rank, ranks, snapshots)):
        text = "\n".join([blamed.text, *_stopping(ranks, options, delay)])
        return Failure("timeout", blamed.rank, ranks[blamed.rank].host, end.status, text)
    if have_all_raised(ranks):
        lines = [f"all {len(ranks)} ranks raised the same exception.", *_indented(end.detail.splitlines())]
    else:
        lines = [describe(rank, record.host, end, record.hint, options)]
    if hidden := [line for line in record.stderr.splitlines() if line.strip() not in end.detail]:
        lines += [f"the last lines of rank {rank}'s standard error:", *_indented(hidden)]
    if record.log:
        lines.append(f"rank {rank}'s log is {record.log}.")
    if end.is_scripts and any(snapshot.stack for number, snapshot in snapshots.items() if not ranks[number].end):
        lines += ["the other ranks are here:", *_indented(_whereabouts(ranks, snapshots, skip_ended=True))]
    if end.secondary and (left := [other.rank for other in ranks if other.end == End("exit")]):
        lines.append(f"{name_ranks(left)} had already ended with status 0, which may have broken the connection.")
    if outlasted:
        lines.append(f"it left after a signal, but others still ran {options.signal_window:g} s on (--signal-window).")
    if end.kind != "problem":
        lines += _stopping(ranks, options, delay)
    return Failure(end.kind, rank, record.host, end.status, "\n".join(lines))


def stalled(ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot], options: Options, status: int) -> Failure:
    where = stacks.of_living(ranks, snapshots)
    text = f"no rank has completed a collective or a step for {options.stall_timeout:g} s (--stall-timeout): {where}"
    return Failure("stall", None, None, status, text)


def stall_warning(ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot]) -> str:
    still = clock(stalls.still_for(snapshots.values()))
    headline = f"warning: the job has made no progress for {still} (--stall-warning). It is left running."
    return "\n".join([headline, *_indented(_whereabouts(ranks, snapshots))])


def hung(ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot], ending: str, status: int) -> Failure:
    """For a job that was still when it was ended from outside. `ending` is such as "SIGTERM came"."""
    still = clock(stalls.still_for(snapshots.values()))
    headline = f"the job had made no progress for {still} when {ending}."
    text = "\n".join([headline, *_indented(_whereabouts(ranks, snapshots))])
    free = [rank for rank, snapshot in snapshots.items() if snapshot.entered <= snapshot.completed]
    if len(free) == 1:  # all others wait for it
        return Failure("stall", free[0], ranks[free[0]].host, status, text)
    return Failure("stall", None, None, status, text)


def have_all_raised(ranks: Sequence[RankRecord]) -> bool:
    """Whether every rank has raised one kind of exception at one place. Then the fault is the program's."""

    def what(end: End | None) -> tuple[str, str] | None:
        if not end or end.kind != "exception" or end.secondary or end.timed_out or end.out_of_memory:
            return None
        return end.stack, exception_line(end).partition(":")[0]

    first = what(ranks[0].end)
    return len(ranks) > 1 and first is not None and all(what(record.end) == first for record in ranks)


def exception_line(end: End) -> str:
    """The line of a traceback that names the exception: "ValueError: bad batch"."""
    last = end.detail.rpartition('\n  File "')[2].splitlines()[1:] or end.detail.splitlines()
    return next((line for line in last if line and not line.startswith(" ")), "")


def stopped_at_work(options: Options) -> str:
    """For ranks that have gone on with their work after a failure."""
    how = "start one task for each rank, and pass --no-watch" if options.is_agent else "pass --no-watch"
    return (
        "the ranks that are now being stopped were still making progress.\n"
        f"fix: if the program goes on without a failed rank, {how}; for a sweep, pass --independent"
    )


def late_start(ranks: Iterable[RankRecord], options: Options, status: int) -> Failure:
    """Names the ranks that are still starting. Those furthest behind come first, since the others wait for them."""
    groups = _group((record for record in ranks if not record.end), lambda record: record.phase)
    lines = [f"start-up did not finish within {options.init_timeout:g} s:"]
    lines += [f"  {_who(groups[phase])}: still {doing}" for phase, doing in places.PHASES.items() if phase in groups]
    fix = "look at the ranks named first; on a slow cluster, raise --init-timeout"
    if "mpi" in groups:
        fix += "; if the program needs no MPI, pass --no-mpi-init"
    return Failure("start-up", None, None, status, "\n".join([*lines, f"fix: {fix}"]))


def with_lines(failure: Failure, *lines: str) -> Failure:
    """The failure, with more lines at the end of its summary. Empty ones are left out."""
    return replace(failure, summary="\n".join(filter(None, [failure.summary, *lines])))


def coordinator_lost(job: JobInfo, end: End, options: Options) -> str:
    if job.coordinator_rank is None:
        text = f"the coordinator on {job.coordinator_node} failed first: {_how(end, options)}."
    else:
        text = describe(job.coordinator_rank, job.coordinator_node, end, "", options)
    if options.has_attempts and job.restarts < options.max_restarts:
        text += "\nno restart: that task was the job's coordinator, and this launcher starts no other."
    elif options.has_attempts:
        text += f"\nno restart: {options.out_of_restarts()}."
    return text


def node_is_quiet(node: str, options: Options) -> str:
    """For a node that has been silent for some time, but not yet for long enough to be given up."""
    limit = f"It counts as lost after {options.node_timeout:g} s (--node-timeout)."
    return f"warning: {node} has been silent on the network for {WARN_AFTER:g} s. {limit}"


def node_lost_too(node: str, options: Options) -> str:
    """For a node that goes silent while a job is being stopped for another reason."""
    return f"{node} is lost too: it has been silent on the network for {options.node_timeout:g} s (--node-timeout)."


def version_warning(ranks: Sequence[RankRecord], library: str) -> str:
    """Empty if all ranks that have loaded the library have the same version."""
    groups = _group((record for record in ranks if library in record.versions), lambda record: record.versions[library])
    if len(groups) < 2:
        return ""
    builds = "; ".join(f"{version} for {_who(group)}" for version, group in groups.items())
    return f"warning: ranks run different {'MPI' if library == 'mpi' else library} versions: {builds}."


def _how(end: End, options: Options) -> str:
    if end.out_of_memory and end.kind != "signal":
        return f"a child process of it ran out of memory, and the kernel killed that ({end.out_of_memory})"
    if end.out_of_memory:
        return f"it ran out of memory, and the kernel killed it ({end.out_of_memory})"
    return {
        "exit": f"it exited with status {end.status}",
        "exception": "it raised an exception",
        "signal": f"it was killed by {signal_name(end.status - 128)}",
        "vanished": "its task exited with no status report, as after SIGKILL",
        "lost": f"its node has been silent on the network for {options.node_timeout:g} s (--node-timeout)",
    }[end.kind]


def _stopping(ranks: Sequence[RankRecord], options: Options, delay: float) -> list[str]:
    """The line that says when the others are stopped. There is none if no rank is in the program."""
    if all(record.end or record.phase != "program" for record in ranks):
        return []
    flag = "--signal-window" if delay > options.grace else "--grace"
    return [f"stopping the other ranks in {round(delay, 1):g} s ({flag})."]


def _whereabouts(ranks: Sequence[RankRecord], snapshots: Mapping[int, Snapshot], skip_ended: bool = False) -> list[str]:
    """The lines of a table. A rank that has a snapshot is shown at that, also if it has ended since."""
    sightings = [
        places.at(record, snapshots[record.rank]) if record.rank in snapshots else places.now(record, None)
        for record in ranks
        if not (skip_ended and record.end)
    ]
    lines = [(places.ranks(place), places.nodes(place), place[0].where) for place in places.group(sightings)]
    return align([("ranks", "nodes", "where"), *lines]).splitlines()


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _group(ranks: Iterable[RankRecord], key: Callable[[RankRecord], str]) -> dict[str, list[RankRecord]]:
    groups: dict[str, list[RankRecord]] = {}
    for record in ranks:
        groups.setdefault(key(record), []).append(record)
    return groups


def _who(ranks: Sequence[RankRecord]) -> str:
    return f"{name_ranks(record.rank for record in ranks)} on {fold_hosts(record.host for record in ranks)}"
