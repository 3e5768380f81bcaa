"""Asking Slurm about the job that this task runs in, and changing it. Every command has a time limit."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..system.ranges import unfold_hosts

TIMEOUT = 12.0  # seconds for one command; Slurm's own limit on a message is 10


class SlurmError(Exception):
    """One of Slurm's commands has failed. The text says which, and how."""


@dataclass(frozen=True)
class SlurmJob:
    """The parts of `scontrol show job` that matter here."""

    is_running: bool
    is_batch: bool
    may_requeue: bool
    restarts: int
    start: float | None  # as time.time()
    end: float | None
    batch_host: str
    nodes: Sequence[str]
    required_nodes: Sequence[str]
    excluded_nodes: Sequence[str]
    stdout: str
    stderr: str


def job_id(env: Mapping[str, str] = os.environ) -> str:
    """Empty outside a job. One task of an array has the array's own number, which would stand for all of them."""
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID", "")


def show_job_command() -> list[str]:
    return ["scontrol", "show", "job", job_id()]


def environment() -> dict[str, str]:
    """That for Slurm's commands: times in seconds, and none of the user's defaults, which could pick other jobs."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("SCONTROL_", "SCANCEL_", "SQUEUE_"))
    }
    return {**kept, "SLURM_TIME_FORMAT": "%s"}


def show_job(seconds: float = TIMEOUT) -> SlurmJob:
    return parse_job(run(show_job_command(), seconds))


def parse_job(text: str) -> SlurmJob:
    """Reads the first record. Its first line is left out, since a job's name may look like anything."""
    _, _, body = text.partition("JobId=")[2].partition("\n")

    def field(name: str, pattern: str = r"\S*") -> str:
        found = re.search(rf"\s{name}=({pattern})", body)
        return found[1] if found and found[1] != "(null)" else ""

    def hosts(name: str) -> list[str]:
        return unfold_hosts(field(name)) if field(name) else []

    def moment(name: str) -> float | None:
        return float(field(name)) if field(name).isdecimal() else None

    if not (field("JobState") and field("Restarts").isdecimal()):
        raise SlurmError("scontrol show job gave no record of the job")
    return SlurmJob(
        is_running=field("JobState") == "RUNNING",
        is_batch=field("BatchFlag") not in ("", "0"),
        may_requeue=field("Requeue") == "1",
        restarts=int(field("Restarts")),
        start=moment("StartTime"),
        end=None if field("TimeLimit") == "UNLIMITED" else moment("EndTime"),
        batch_host=field("BatchHost"),
        nodes=hosts("NodeList"),
        required_nodes=hosts("ReqNodeList"),
        excluded_nodes=hosts("ExcNodeList"),
        stdout=field("StdOut", ".*"),
        stderr=field("StdErr", ".*"),
    )


def update_job(setting: str) -> None:
    run(["scontrol", "update", f"JobId={job_id()}", setting])


def run(argv: Sequence[str], seconds: float = TIMEOUT) -> str:
    """Returns the command's standard output, or raises SlurmError."""
    name = " ".join(argv[:2])
    try:
        result = subprocess.run(
            argv, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{name} did not answer within {seconds:g} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]} could not be started ({error.strerror})") from error
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise SlurmError(f"{name} failed ({reason[:200]})")
    return result.stdout
