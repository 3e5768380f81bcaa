"""The job's last word with Slurm, once its ranks are gone. These calls block, but each for a limited time."""

import os
import re
import shutil
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..errors import log
from ..launchers import scontrol
from ..launchers.scontrol import SlurmError, SlurmJob
from ..options import Options
from ..system import network
from ..system.ranges import fold_hosts
from ..system.signals import ENDING_SIGNALS

_TRIES = 3
_PAUSE = 2.0  # seconds between two of them
_DRAIN = 0.3  # srun drops all output from the requeue on, so the last lines get this long to reach it
_KILL_WAIT = 10.0  # seconds in which Slurm's SIGTERM follows a requeue
_QUICK_QUESTION = 3.0  # seconds for a question that holds up a supervisor's loop
_DOWN_WAIT = 1800.0  # a site's SlurmdTimeout is usually 300 s, and Slurm has taken 484 s to act on that
_DOWN_INTERVAL = 10.0
_CLOSED_PORT = 9


@dataclass(frozen=True)
class Order:
    requeues: int  # so far
    limit: int
    cause: str  # "its time limit is near"
    excluded: Sequence[str] = ()


def requeue(order: Order, record: Callable[[bool], None], is_wanted: Callable[[], bool] = lambda: True) -> bool:
    """Requeues the job, unless it has been cancelled or requeued already. Returns whether Slurm is ending this run.

    `record` gets whether the job is requeued: just before that, and again if it fails. `is_wanted` can call it off.
    """
    has_announced, problem = False, ""
    for _ in range(_TRIES):
        try:
            job = scontrol.show_job()
            if _is_this_run(job, order) and not has_announced and is_wanted():
                has_announced = True
                record(True)
                _announce(job, order)
                job = scontrol.show_job()  # a requeue would bring back a job that has been cancelled meanwhile
            if not (has_announced and _is_this_run(job, order)):
                record(job.restarts > order.requeues)
                return True
            if not job.may_requeue:  # as some sites have it by default
                scontrol.update_job("Requeue=1")
            scontrol.run(["scontrol", "requeue", scontrol.job_id()])
        except SlurmError as error:  # the requeue may have happened all the same, so the next try asks again
            problem = str(error)
            time.sleep(_PAUSE)
        else:
            _exclude(job, order.excluded)
            signal.sigtimedwait([signal.SIGTERM], _KILL_WAIT)  # else the batch script could go on after srun
            return True
    record(False)
    log(f"the job could not be requeued: {problem}.\nfix: scontrol requeue {scontrol.job_id()}, or submit it again")
    return False


def leave_to_slurm(silent_nodes: Mapping[str, str], options: Options) -> bool:
    """Waits for Slurm to give up on these nodes too, if it may then requeue the job. They come with their addresses.

    Returns whether srun will return without a cancelled step, which Slurm would take for an ordinary failure.
    """
    if not shutil.which("scontrol"):
        return False
    deadline, has_announced, errors = time.monotonic() + _DOWN_WAIT, False, 0
    while time.monotonic() < deadline:
        try:
            job = scontrol.show_job()
        except SlurmError:
            errors += 1
            if errors == _TRIES:
                return True
            time.sleep(_PAUSE)
            continue
        errors = 0
        still_silent = [node for node in job.nodes if node in silent_nodes]
        still_silent = [node for node in still_silent if not network.answers(silent_nodes[node], _CLOSED_PORT)]
        if not (job.is_running and still_silent):
            return True
        if options.max_requeues or not (job.is_batch and job.may_requeue):
            return False
        if job.batch_host in silent_nodes:  # srun is lost too, so nothing that the tasks do matters
            return True
        if not has_announced:
            has_announced = True
            log(f"waiting for Slurm to set {fold_hosts(still_silent)} DOWN, so that it can requeue the job.")
        if signal.sigtimedwait(ENDING_SIGNALS, _DOWN_INTERVAL):
            return True
    return False


def log_past_srun(text: str, lost_nodes: Collection[str]) -> None:
    """Prints a line, also if srun has been lost with those nodes."""
    job = None
    if scontrol.job_id():
        with suppress(SlurmError):
            job = scontrol.show_job(_QUICK_QUESTION)
    _log(text, job, lost_nodes)


def _log(text: str, job: SlurmJob | None, lost_nodes: Collection[str]) -> None:
    if job and job.is_batch and job.batch_host in lost_nodes and os.path.isfile(job.stderr):
        with suppress(OSError), open(job.stderr, "ab") as file:
            log(text, file.fileno())
            return
    log(text)


def _is_this_run(job: SlurmJob, order: Order) -> bool:
    return job.is_running and job.restarts == order.requeues


def _announce(job: SlurmJob, order: Order) -> None:
    without = f", without {fold_hosts(order.excluded)}" if order.excluded else ""
    count = f"requeue {order.requeues + 1} of {order.limit}"
    _log(f"requeueing the job{without}, since {order.cause} ({count}).", job, order.excluded)
    time.sleep(_DRAIN)
    if _truncates_output():
        for path in {job.stdout, job.stderr}:
            with suppress(OSError):
                if os.path.isfile(path):
                    shutil.copy(path, f"{path}.{order.requeues}")


def _truncates_output() -> bool:
    """Whether the next run would overwrite the job's output, as it does without `sbatch --open-mode=append`."""
    if mode := os.environ.get("SLURM_OPEN_MODE"):
        return mode != "a"
    with suppress(SlurmError):
        return not re.search(r"(?mi)^JobFileAppend\s*=\s*(1|yes)", scontrol.run(["scontrol", "show", "config"]))
    return True


def _exclude(job: SlurmJob, nodes: Sequence[str]) -> None:
    """Slurm allows this only once the job is pending. A node that the user has asked for by name stays."""
    new = [node for node in nodes if node not in (*job.required_nodes, *job.excluded_nodes)]
    if not new:
        return
    try:
        scontrol.update_job(f"ExcNodeList={','.join([*job.excluded_nodes, *new])}")
    except SlurmError as error:
        _log(f"warning: {fold_hosts(new)} could not be excluded: {error}.", job, [job.batch_host])
