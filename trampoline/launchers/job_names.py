"""What a user may call the scheduler's job: on the command line of `status`, and in the name of a file."""

import re
from collections.abc import Mapping

_JOB_IDS = ("SLURM_JOB_ID", "FLUX_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def job_names(env: Mapping[str, str]) -> list[str]:
    """The job's id and, for a task of an array, also a name such as "4711_3". Empty with no scheduler."""
    names = [env[name] for name in _JOB_IDS if env.get(name)]
    if env.get("SLURM_ARRAY_JOB_ID") and env.get("SLURM_ARRAY_TASK_ID"):
        names.append(f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}")
    return names


def run_suffix(env: Mapping[str, str]) -> str:
    """The end of a run's name, by which its logs can be found: "-job4711"."""
    return "".join(f"-job{re.sub(r'[^A-Za-z0-9_.]', '', name)[:40]}" for name in job_names(env))


def expand(path: str, env: Mapping[str, str]) -> str:
    """Fills in %j, %A, %a and %x as `sbatch --output` does, also with a width, as in %3a.

    Outside an array, %A is the job's id and %a is 0. Outside a job, the path stays as it is.
    """
    if not (names := job_names(env)):
        return path
    values = {
        "j": names[0],
        "A": env.get("SLURM_ARRAY_JOB_ID") or names[0],
        "a": env.get("SLURM_ARRAY_TASK_ID") or "0",
        "x": env.get("SLURM_JOB_NAME") or names[0],
        "%": "%",
    }

    def fill(found: re.Match[str]) -> str:
        value = values[found[2]].replace("/", "_")
        return value.zfill(int(found[1] or 0)) if value.isdecimal() else value

    return re.sub(r"%(\d?)([jAax%])", fill, path)
