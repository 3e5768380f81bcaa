"""Launching as users do: from a shell, on this host or on the test cluster."""

import glob
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import shared_cluster

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
TRAIN = ROOT / "examples" / "train.py"
PROGRAMS = ROOT / "tests" / "programs"
SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin"
BARE = "trampoline --no-dist-init --no-mpi-init"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}  # only the tests in gpu/ use one
HAS_GPU = os.path.exists("/dev/nvidiactl")
HAS_REAL_GPU = HAS_GPU and "STAND_IN" not in os.environ  # pytest itself can run on the stand-in
IS_ROOT = os.geteuid() == 0

SHELL_KIT = """
wait_for() { for name; do until [[ -s $name ]]; do sleep 0.02; done; done; }
wait_for_text() { until grep -qs -- "$1" "$2"; do sleep 0.05; done; }
wait_for_job() { until scontrol show job "${2:-1}" | grep -q -- "$1"; do sleep 0.2; done; }
# A requeued job would wait for two minutes.
run_again() {
  wait_for_job "Restarts=$1"; wait_for_job JobState=PENDING
  while scontrol show job 1 | grep -q JobState=PENDING; do scontrol update JobId=1 StartTime=now+1; sleep 3; done
}
cut_off() { ip link set "to-$1" down; }
# Children go first. The kernel wakes a stopped orphan with SIGHUP, and srun would then kill the step on all nodes.
kill_node() { pids=$(ip netns pids "$1" | sort -rn); kill -STOP $pids; kill -KILL $pids; } 2>/dev/null
set_down() { scontrol update NodeName="$1" State=DOWN Reason=test; }
"""

# Runs last on the cluster, whose PID namespace shows only this test's processes.
LEFTOVERS = """
for _ in {1..250}; do
  ps -eo stat=,comm=,args= | grep -E '^[^Z]\\S* +(trampoline|python)' >leftovers || break
  sleep 0.02
done
"""

# Launchers say these now and then: Open MPI in a race with its own shell, and srun while the last job is cleared.
CHATTER = re.compile(r"(.*plm:[rs]sh: Warning: setpgid|srun: job \d+ (queued and waiting|has been allocated)).*\n")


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
    """`launch` starts three ranks, on `hosts`. `pmi` is what it needs besides for MPICH to start."""

    deadline = math.inf  # of the whole run, under --time-limit

    def __init__(self, directory, nodes=0, cgroup=False):
        self.directory, self.nodes = directory, nodes
        self.bin, self.gpus = BIN, NO_GPU
        self.is_shared = True  # whether a script that leaves the cluster as it was may run on a used one
        self.tracker = {"CGROUP": "1"} if cgroup else {}
        self.launch, self.pmi = ("srun -N2 -n3", "--mpi=pmi2") if nodes else ("mpiexec -n 3", "")
        self.hosts = ["n01", "n01", "n02"] if nodes else [socket.gethostname()] * 3
        shutil.copy(PROGRAMS / "kit.py", directory)

    def signal(self, name):
        """The command that signals the job which a script has just started in the background."""
        return f"scancel --signal={name} 1.0" if self.nodes else f"kill -{name} $!"

    def use(self, name):
        """Make p.py a copy of a file in programs/."""
        shutil.copy(PROGRAMS / f"{name}.py", self.directory / "p.py")

    def report(self, name="run.json"):
        return json.loads(self.read(name))

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(0o755)
        return path

    def program(self, text):
        """Write p.py, with the kit and the usual modules at hand."""
        self.write("p.py", f"import os, signal, sys, time\nfrom kit import *\n{textwrap.dedent(text)}")

    def read(self, name):
        return (self.directory / name).read_text()

    def run(self, script, timeout=90, nodes=None, **variables):
        env = {
            "PATH": f"{self.bin}:{SYSTEM_PATH}",
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            **self.gpus,
            **self.tracker,
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            **variables,
        }
        script = SHELL_KIT + textwrap.dedent(script)
        if not self.nodes:
            result = self._execute(["bash", "-c", script], env, timeout)
            assert not self._leftovers(), result.err
            return result
        (self.directory / "script.sh").write_text(script)
        start, shared = [ROOT / "slurm" / "cluster", "-N", str(nodes or self.nodes)], None
        if self.is_shared and not (
            nodes or shared_cluster.NEEDS_OWN.search(script) or shared_cluster.SETTINGS & {*env}
        ):
            shared = shared_cluster.take(start, self.tracker, SYSTEM_PATH)
            start, env = shared.enter(self.directory, env)
        try:
            result = self._execute(
                [*start, "bash", "-c", f"bash script.sh; status=$?; {LEFTOVERS}exit $status"], env, timeout
            )
            assert not self.read("leftovers"), result.err
        except BaseException:
            if shared:
                shared.stop()
            raise
        if shared:
            shared_cluster.give_back(shared, self.tracker)
        return result

    def _execute(self, command, env, timeout):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.directory, env=env, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                out, err = process.communicate(timeout=min(timeout, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired as late:
                stacks = self._stacks()
                os.killpg(process.pid, signal.SIGKILL)
                output = (late.stdout or b"") + (late.stderr or b"")
                raise AssertionError(f"still running after {late.timeout:.0f} s\n{output.decode()}\n{stacks}") from None
        self._check_for_internal_errors(out + err)
        assert not list(self.directory.glob(".trampoline*"))
        return Result(process.returncode, out, CHATTER.sub("", err))

    def _check_for_internal_errors(self, output):
        """The supervisor survives a fault of its own, and says so. A script may have sent that to a file."""
        files = [path for path in self.directory.iterdir() if path.is_file() and path.stat().st_size < 1 << 20]
        for text in (output, *(path.read_text(errors="replace") for path in files)):
            assert "trampoline: internal error" not in text, text

    def _processes(self):
        found = []
        for path in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if os.readlink(path / "cwd") == str(self.directory):
                    found.append({"pid": int(path.name), "command": (path / "cmdline").read_bytes().split(b"\0")})
        return found

    def _stacks(self):
        """Where this test's processes are. A rare hang may not come again."""
        lines = []
        for process in self._processes():
            command = ["timeout", "5", BIN / "py-spy", "dump", "--nonblocking", "--pid", str(process["pid"])]
            lines += [str(process), subprocess.run(command, capture_output=True, text=True).stdout]
        return "\n".join(lines)

    def _leftovers(self):
        for _ in range(250):
            found = self._processes()
            if not found:
                break
            time.sleep(0.02)
        return found


def why_no_cluster():
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in ("slurmd", "slurmctld", "srun", "ip", "ps") if not shutil.which(name, path=path)]:
        return f"the test cluster needs {', '.join(missing)}"
    return "" if IS_ROOT else "the test cluster needs root"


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


FAULTS = {
    "exception": ("raise ValueError('bad batch')", 1, "ValueError: bad batch"),
    "exit": ("sys.exit(3)", 3, "exited with status 3"),
    "segfault": ("import ctypes; ctypes.string_at(0)", 139, "in fault"),
    "kill": ("os.kill(os.getpid(), 9)", 137, "SIGKILL"),
}


def failing(culprit, fault, wait="time.sleep(600)", imports=""):
    return f"""
        {imports}
        def fault():
            {fault}
        print("unflushed", RANK)
        meet()
        if RANK == {culprit}:
            time.sleep(0.2)
            fault()
        {wait}
    """


def check_summary(job, result, culprit, status, detail):
    assert result.said.count("failed first") == 1, result.err
    assert f"rank {culprit} on {job.hosts[culprit]} failed first" in result.said
    assert detail in result.said and "by peer" not in result.said
    assert result.status == status, result.err


def check_conformance(launch, backend, device):
    """`launch` takes the command, and runs it on three ranks with this backend."""
    family = "mpi" if backend == "ucc" else backend
    result = launch(f"python {PROGRAMS}/conformance.py {family} {device}").quiet()
    assert result.out.count(f"backend {backend} 14") == 3


def check_as_under_torchrun(job, backend):
    """A program that makes its own group sees what it sees under torchrun, and with its variables set by hand."""
    job.use("own_group")
    by_hand = "MASTER_ADDR=n01 MASTER_PORT=29500 WORLD_SIZE=2 RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID"
    starts = {
        "torchrun": "srun -n1 torchrun --standalone --nproc-per-node 2",
        "no wrapper": f"srun -N1 -n2 sh -c '{by_hand} exec python \"$@\"' -",
        "a task for each rank": "srun -N1 -n2 trampoline -- python",
        "forked": "srun -n1 trampoline --preload --nproc-per-node 2",
    }
    script = "set -e\n" + "\n".join(f"{start} p.py {backend} >'{name}'" for name, start in starts.items())
    assert not job.run(script, 300).ok().said
    seen = {name: Result(0, job.read(name), "").rows for name in starts}
    variables = {name: [set(row.pop("variables")) for row in rows] for name, rows in seen.items()}
    assert len(seen["torchrun"]) == 2 and all(rows == seen["torchrun"] for rows in seen.values()), seen
    for name in ("a task for each rank", "forked"):
        assert variables[name][0] - variables["torchrun"][0] <= {"NODE_RANK", "GLOO_SOCKET_IFNAME"}
    assert variables["torchrun"][0] <= variables["forked"][0]
    return seen["torchrun"]


def check_two_launches(job, launch, **variables):
    """`launch` starts three ranks. Each launch has a late rank, whose place the other's could take."""
    job.program(f"{TORCH}total = torch.tensor([int(sys.argv[1])]); dist.all_reduce(total); show(total=total.item())")
    rank = "${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-${RANK:-$SLURM_PROCID}}}"
    job.write("task.sh", f'[ "{rank}" != $2 ] || sleep 3; exec trampoline --no-mpi-init python p.py $1')
    result = job.run(f"{launch} sh task.sh 1 1 & {launch} sh task.sh 100 2 && wait $!", 240, **variables)
    assert sorted(result.ok().column("total")) == [3] * 3 + [300] * 3


def platform(name):
    """A directory of .envs, which `make test-platforms` installs."""
    if not (ROOT / ".envs" / name / "installed").exists():
        pytest.skip(f"{name} is not installed; see the output of `make .envs/{name}/installed`")
    return ROOT / ".envs" / name


def plugin(name):
    """A module that registers a backend which, like smddp, can be started only once."""
    return f"""
        import torch.distributed as dist
        made = []
        def create(store, rank, size, timeout):
            assert not made and not dist.is_initialized()
            made.append(dist.ProcessGroupGloo(store, rank, size, timeout))
            return made[0]
        dist.Backend.register_backend("{name}", create, devices=["cpu"])
    """


SMDDP = "smdistributed/dataparallel/torch/torch_smddp.py"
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
# Kernels do nothing on the stand-in for GPUs, so these values are copied to the device and not computed there.
GPU_SUM = """
total = torch.tensor([RANK + 1], device="cuda")
dist.all_reduce(total)
show(total=total.item(), backend=dist.get_backend())
"""
