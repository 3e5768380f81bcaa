"""The files that have the job's own output, and printing there once Slurm is ending the job."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress

from ..errors import log
from ..launchers import slurm
from ..system import processes
from ..system.commands import Commands, Outcome

_QUESTION_TIME = 3.0  # seconds


def find_files(commands: Commands, found: Callable[[list[str]], None]) -> None:
    """Gives `found` the files of the nearest ancestor that writes to any, such as mpirun; else the batch job's."""
    for pid in processes.lineage(os.getpid()):
        if (pid == 1 and pid != os.getpid()) or "".join(processes.command_line(pid)).startswith(("slurmstepd", "sshd")):
            break
        if paths := _regular_files([f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"]):
            found(paths)
            return
        if processes.writes_to_terminal(pid):
            return
    if slurm.is_batch_job(os.environ):
        from ..launchers import scontrol

        def answered(outcome: Outcome) -> None:
            with suppress(scontrol.SlurmError):
                job = scontrol.parse_job(outcome.output)
                found([path for path in dict.fromkeys([job.stdout, job.stderr]) if path])

        commands.start(scontrol.show_job_command(), scontrol.environment(), scontrol.TIMEOUT, answered)


def log_at_the_end(text: str, signals: Collection[str]) -> None:
    """When Slurm ends a batch job, srun dies with its script, and passes on no more of the tasks' output."""
    if "SIGTERM" in signals and slurm.is_batch_job(os.environ):
        from ..launchers import scontrol

        with suppress(scontrol.SlurmError, OSError):
            job = scontrol.show_job(_QUESTION_TIME)
            if not job.is_running and os.path.isfile(job.stderr):
                with open(job.stderr, "ab") as file:
                    log(text, file.fileno())
                return
    log(text)


def _regular_files(links: list[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(link) for link in links if os.path.isfile(link)))
