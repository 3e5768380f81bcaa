"""`trampoline status`: ask a running job's coordinator, or else show the job's record."""

import json
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from ..coordinator import job_records
from ..coordinator.job_records import Fields
from ..coordinator.report import KEPT_OF_A_RUN
from ..diagnosis import record_view
from ..errors import LaunchError
from ..protocol import messages as m
from ..rendezvous import signpost
from ..system.ranges import clock
from ..system.tables import align
from . import running_jobs

_MAX_LISTED = 50


def status(name: str | None, as_json: bool, stacks: bool, lists_all: bool) -> str:
    """The text about the job of that name, or about the only running one. With several, it is a list of them."""
    everyone, silent = running_jobs.call()
    answering = [one for one in everyone if running_jobs.is_named(one.job.names, name)]
    if len(answering) > 1 and not lists_all:
        return _running_listing([one.job for one in answering], as_json)
    records = _records([one.job for one in everyone], silent)
    named = {path: head for path, head in records.items() if running_jobs.is_named(head["names"], name)}
    if lists_all:
        return _listing(list(named.values()), as_json)
    if answering:
        text = running_jobs.ask(answering[0], m.StatusWanted(as_json, stacks))
        return _with_earlier_runs(text, answering[0].job, records, as_json)
    if name and named:
        return _ended(list(named)[-1], records, as_json, stacks)
    if job := next((job for job in reversed(silent) if running_jobs.is_named(job.names, name)), None):
        cause = f"cannot reach job {job.names[0]}: it was killed, or a firewall is in the way"
        fix = (
            f"if that job still runs, ask from {job.host}; `trampoline status {job.names[0]}` has its last known state"
        )
        raise LaunchError(f"{cause}, or its coordinator's node {job.host} is lost or silent.", fix)
    if nodes := signpost.read():
        cause = f"a job runs here, but its coordinator is on {' or '.join(nodes)}."
        raise LaunchError(cause, "run `trampoline status` there")
    if named:
        last = list(records.values())[-1]["names"][0]
        raise LaunchError("you have no running job.", f"see `trampoline status {last}` for the last one, or --all")
    cause = f"you have no running job {name[:80]!r}, and no record of one." if name else "you have no running job."
    raise LaunchError(cause, "a job shows here once its ranks have met, if it is watched and shares this home")


def _records(running: Collection[m.RunningJob], silent: Collection[m.RunningJob]) -> dict[str, Fields]:
    """The records' heads by path. One that has no end gets the outcome that shows from here."""
    heads = job_records.heads()
    live, unreachable = ({job.started for job in jobs} for jobs in (running, silent))
    requeues = {_job_of(head): head.get("requeues", 0) for head in heads.values()}  # of each job's latest run
    for head in heads.values():
        if head["start_time"] in live:
            head.update(outcome="running", seconds=time.time() - head["start_time"])
        elif head.get("outcome") == "running":
            may_run = head["start_time"] in unreachable and head.get("requeues") == requeues[_job_of(head)]
            head["outcome"] = "unreachable" if may_run else "killed"
    return heads


def _job_of(head: Fields) -> str:
    """What all steps and runs of one job have in common: "4711" for "4711.0"."""
    return str(head["names"][0]).partition(".")[0]


def _listing(heads: list[Fields], as_json: bool) -> str:
    """The runs of one job stand together, at the place of its latest."""
    latest = {_job_of(head): head["start_time"] for head in heads}
    heads = sorted(heads, key=lambda head: latest[_job_of(head)])
    if as_json:
        return json.dumps({"jobs": [{"job": head["names"][0], **head} for head in heads]})
    if not heads:
        return "there is no record of a job."
    with _reading_record():
        text = record_view.listing(heads[-_MAX_LISTED:])
    return text if len(heads) <= _MAX_LISTED else f"{text}\n{len(heads) - _MAX_LISTED} older ones are in --json."


def _ended(path: str, records: Mapping[str, Fields], as_json: bool, stacks: bool) -> str:
    """The latest run in full, below a list of the job's other runs and steps."""
    head = records[path]
    if head["version"] != job_records.VERSION:
        raise LaunchError(f"the record of job {head['names'][0]} is a later release's.", "ask with that release")
    others = _other_runs(records, head)
    with _reading_record():
        body = job_records.body(path)
        if as_json:
            fields = {**body, "outcome": head["outcome"], "program": head["program"], "is_final": head["is_final"]}
            return json.dumps({**fields, "earlier_runs": _earlier_runs(others, head) or body["earlier_runs"]})
        return _below_list(others, record_view.render(head, body, stacks))


def _with_earlier_runs(text: str, job: m.RunningJob, records: Mapping[str, Fields], as_json: bool) -> str:
    """Adds to a running job's answer the runs that it had before a requeue."""
    head = next((head for head in records.values() if head["start_time"] == job.started), None)
    if not (head and head["requeues"]):
        return text
    others = _other_runs(records, head)
    with _reading_record():
        if as_json:
            return json.dumps({**json.loads(text), "earlier_runs": _earlier_runs(others, head)})
        return _below_list(others, text)


def _other_runs(records: Mapping[str, Fields], head: Fields) -> dict[str, Fields]:
    """Of the same job. After a requeue, Slurm may number its steps anew or count on."""
    same = {path: one for path, one in records.items() if _job_of(one) == _job_of(head)}
    return {path: one for path, one in same.items() if one["start_time"] != head["start_time"]}


def _earlier_runs(others: Mapping[str, Fields], head: Fields) -> list[Fields]:
    """As the report has them: those before a requeue, or before a new coordinator."""
    runs = []
    for path, one in others.items():
        if one["requeues"] < head["requeues"] or one["run"] == head["run"]:
            body = job_records.body(path) | {"outcome": one["outcome"]}
            runs.append({name: body[name] for name in KEPT_OF_A_RUN})
    return runs


def _below_list(others: Mapping[str, Fields], text: str) -> str:
    if not others:
        return text
    return f"other runs of this job:\n{record_view.listing(list(others.values())[-_MAX_LISTED:])}\n\n{text}"


@contextmanager
def _reading_record() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        cause = f"a record in {job_records.directory()} is damaged ({type(error).__name__})."
        raise LaunchError(cause, "remove that job's file there") from None


def _running_listing(jobs: list[m.RunningJob], as_json: bool) -> str:
    named = {_unique_name(job, jobs): job for job in jobs}
    if as_json:
        rows = [{"job": name, "program": job.program, "world_size": job.size} for name, job in named.items()]
        return json.dumps({"jobs": rows})
    lines = [("job", "program", "ranks", "up")]
    for name, job in named.items():
        lines.append((name, job.program, str(job.size), clock(time.time() - job.started)))
    return f"{align(lines)}\nname one: trampoline status {list(named)[-1]}"


def _unique_name(job: m.RunningJob, jobs: list[m.RunningJob]) -> str:
    """The job's best name, unless another job has it too. The last, its run's, is always its own."""
    is_shared = any(job.names[0] in other.names for other in jobs if other is not job)
    return job.names[-1] if is_shared else job.names[0]
