"""Launching as users do: from a shell, on this host or on the test cluster."""

import glob
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TRAIN = ROOT / "examples" / "train.py"
BARE = "trampoline --no-dist-init --no-mpi-init"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # only test_gpu.py uses one

# `show` prints one JSON line in one write, and `mark` and `wait_for` order events between processes.
KIT = """
import json, os, time
RANK = int(os.environ.get("RANK", -1))
def show(**fields):
    os.write(1, json.dumps({"rank": RANK, **fields}).encode() + b"\\n")
def mark(name):
    with open(name, "w") as file:
        file.write(str(os.getpid()))
def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.02)
def published():
    words = ("RANK", "SIZE", "MASTER", "RUN_ID", "IFNAME", "PROCID", "STEP_NUM_TASKS", "NODENAME")
    return {name: value for name, value in os.environ.items() if any(word in name for word in words)}
def meet():
    mark(f"up{RANK}")
    wait_for(*(f"up{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))
"""

SHELL_KIT = """
wait_for() { for name; do until [[ -s $name ]]; do sleep 0.02; done; done; }
"""

# Runs last on the cluster, whose PID namespace shows only this test's processes.
LEFTOVERS = """
for _ in {1..250}; do
  ps -eo stat=,comm=,args= | grep -E '^[^Z]\\S* +(trampoline|python)' >leftovers || break
  sleep 0.02
done
"""

# Launchers say these now and then: Open MPI 5 in a race with its own shell, and srun while the last job is cleared.
CHATTER = re.compile(r"(.*plm:ssh: Warning: setpgid|srun: job \d+ (queued and waiting|has been allocated)).*\n")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The JSON lines on standard output, by rank."""
        rows = [json.loads(line) for line in self.out.splitlines() if line.startswith("{")]
        return sorted(rows, key=lambda row: row.get("rank", 0))

    @property
    def said(self):
        """The wrapper's own lines."""
        lines = (line.partition("trampoline: ")[2] for line in self.err.splitlines() if "trampoline: " in line)
        return "\n".join(lines)

    def column(self, name):
        return [row[name] for row in self.rows]

    def variable(self, name):
        """One published variable from each line of --dry-run."""
        return [row["env"].get(name) for row in self.rows]

    def ok(self):
        assert self.status == 0, self.err
        return self

    def quiet(self):
        assert self.ok().err == "", self.err
        return self

    def refused(self, *words, status=None):
        """It failed with one message that has all these words, and with no traceback."""
        assert self.status == status if status else self.status != 0, self.err
        assert all(word in self.said for word in words), self.err
        assert self.said.count("fix: ") == 1, self.err
        assert "Traceback" not in self.err
        return self


class Job:
    def __init__(self, folder, nodes=0):
        self.folder, self.nodes = folder, nodes
        self.gpus = NO_GPU
        self.write("kit.py", KIT)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return path

    def program(self, text):
        """Write p.py, with the kit and the usual modules at hand."""
        header = "import os, signal, sys, time\nfrom kit import *\n"
        self.write("p.py", header + textwrap.dedent(text))

    def read(self, name):
        return (self.folder / name).read_text()

    def run(self, script, timeout=90, nodes=None, **variables):
        env = {
            "PATH": f"{BIN}:/usr/bin:/bin:/usr/sbin",
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            **self.gpus,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            **variables,
        }
        script = SHELL_KIT + textwrap.dedent(script)
        command = ["bash", "-c", script]
        if self.nodes:
            (self.folder / "script.sh").write_text(script)
            inside = f"bash script.sh; status=$?; {LEFTOVERS}exit $status"
            command = [ROOT / "slurm" / "cluster", "-N", str(nodes or self.nodes), "bash", "-c", inside]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=self.folder, env=env, text=True, start_new_session=True, **pipes) as process:
            try:
                out, err = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired as late:
                os.killpg(process.pid, signal.SIGKILL)
                output = (late.stdout or b"") + (late.stderr or b"")
                raise AssertionError(f"still running after {timeout} s\n{output.decode()}") from None
        if self.nodes:
            assert self.read("leftovers") == "", err
        assert not list(self.folder.glob(".trampoline*"))
        return Result(process.returncode, out, CHATTER.sub("", err))


@dataclass
class Library:
    """An MPI library, and how to use its mpirun across the test cluster."""

    env: dict
    mpirun: str
    over_rsh: str  # three ranks on two nodes, outside Slurm


def library(name):
    open_mpi = "--oversubscribe --bind-to none"
    hosts = "-H n01:2,n02:1 -n 3"
    if name == "mpich":
        prefix, pattern, flags = BIN.parent, "lib/libmpi.so.12", ""
        remote = "-launcher rsh -launcher-exec $CLUSTER_DIR/bin/node-rsh -hosts n01:2,n02:1 -n 3"
    elif name == "openmpi4":
        prefix, pattern, flags = Path("/usr"), "lib/*/libmpi.so.40", open_mpi
        remote = f"--mca plm_rsh_agent node-rsh {hosts} -x MPI4PY_LIBMPI -x PATH"
    else:
        prefix, pattern, flags = ROOT / ".envs" / name, "lib/libmpi.so.40", open_mpi
        remote = f"--prtemca plm_ssh_agent node-rsh {hosts} -x MPI4PY_LIBMPI -x PATH"
    found = glob.glob(f"{prefix}/{pattern}")
    if not found:
        pytest.skip(f"{name} is not installed in {prefix}")
    mpirun = f"{prefix}/bin/mpirun {flags}"
    # Three ranks share two cores here, and Open MPI would spin through its whole time slice.
    env = {"MPI4PY_LIBMPI": found[0], "OMPI_MCA_mpi_yield_when_idle": "1"}
    return Library(env, mpirun, f"{mpirun} {remote}")


LIBRARIES = ("openmpi4", "openmpi5", "mpich")
SRUN_MPI = {"openmpi4": "pmix", "openmpi5": "pmix", "ucc": "pmix", "mpich": "pmi2"}


def check_conformance(launch, backend, device):
    """`launch` takes the command, and runs it on three ranks with this backend."""
    family = "mpi" if backend == "ucc" else backend
    result = launch(f"python {ROOT}/tests/conformance.py {family} {device}").quiet()
    assert result.out.count(f"backend {backend} 14") == 3


TORCH = "import torch, torch.distributed as dist\n"
ALL_REDUCE = """
import socket, torch, torch.distributed as dist
if not dist.is_initialized():
    dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
show(total=total.item(), backend=dist.get_backend(), host=socket.gethostname(), env=published())
dist.barrier()
"""
