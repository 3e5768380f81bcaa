"""These tests run on the machine's NVIDIA GPU, in the Python that runs pytest. Without one, they use the stand-in.

Each node of the test cluster sees all the GPUs. It has its own host name, so NCCL takes them for that node's. Where
there is no cluster, each rank gets its own NCCL_HOSTID for the same effect, and a test that needs Slurm skips.
"""

import importlib.util
import os
import platform as host
import re
import shutil
import socket
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from glob import glob

import pytest
from harness import BIN, HAS_GPU, HAS_REAL_GPU, PROGRAMS, ROOT, Job, platform, why_no_cluster

ENTRY_POINTS = {"trampoline": "_hpc_trampoline.cli.main", "torchrun": "torch.distributed.run"}
INHERITED = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH", "STAND_IN_GPUS")
# The wrapper's warning of a shared GPU, and torch's where there is no name server.
EXPECTED = re.compile(r"(.*more ranks than GPUs.*\n|.*hostname of the client socket).*\n")
DESCRIBE = """
import torch
nccl = ".".join(map(str, torch.cuda.nccl.version()))
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}")
"""


class GpuJob(Job):
    def start(self, ranks, srun=""):
        """The start of a line that runs so many ranks, which NCCL takes to be on as many hosts."""
        if self.nodes:
            return f"srun -N{ranks} -n{ranks} {srun} trampoline"
        apart = "--wrap 'env NCCL_HOSTID=rank{rank}'"
        return f"NCCL_MULTI_RANK_GPU_ENABLE=1 NCCL_SOCKET_IFNAME=lo trampoline --nproc-per-node {ranks} {apart}"

    def run(self, script, *args, **kwargs):
        if not self.nodes and re.search(r"\b(srun|sbatch|scancel)\b|CLUSTER_DIR|node-rsh", script):
            pytest.skip(why_no_cluster())
        if HAS_GPU and re.search(r"\bmpi\b(?!=)", script) and not importlib.util.find_spec("mpi4py"):
            pytest.skip("needs mpi4py")
        result = super().run(f"{script}\nexit $?", *args, **kwargs)  # so that a signal gives its status
        return result if self.nodes else replace(result, err=EXPECTED.sub("", result.err))


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    """A directory for PATH, so that nothing need be installed."""
    directory = tmp_path_factory.mktemp("bin")
    for name, module in ENTRY_POINTS.items():
        text = f"#!{sys.executable}\nimport sys\nsys.path.append({str(ROOT)!r})\nfrom {module} import main\nmain()\n"
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    if not (BIN / "python").exists():
        (directory / "python").symlink_to(sys.executable)
    return directory


@pytest.fixture
def gpu(tmp_path, commands):
    """A CUDA build of torch, and one GPU on each node."""
    if why_no_cluster() and not HAS_GPU:
        pytest.skip(why_no_cluster())
    job = GpuJob(tmp_path, nodes=0 if why_no_cluster() else 3)
    job.hosts = ["n01", "n02", "n03"] if job.nodes else [socket.gethostname()] * 3
    shutil.copy(PROGRAMS / "gpu_kit.py", tmp_path)
    if HAS_GPU:
        job.bin = f"{commands}:{BIN}"
        job.gpus = {name: os.environ[name] for name in INHERITED if name in os.environ}
        job.gpus["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))
    else:
        job.bin = platform("cuda") / "bin"
        job.gpus = {"HARDWARE": str(ROOT / "tests/gpu/stand_in/node"), "STAND_IN": str(platform("stand-in"))}
    job.gpus["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return job


@pytest.fixture
def gpus(gpu):
    """The same, with four GPUs on each node and no mask."""
    if HAS_GPU and (len(glob("/dev/nvidia[0-9]*")) < 4 or "CUDA_VISIBLE_DEVICES" in os.environ):
        pytest.skip("needs four GPUs, and no mask")
    del gpu.gpus["CUDA_VISIBLE_DEVICES"]
    return gpu


@pytest.fixture
def stand_in(gpus):
    """For what no real node can be made to have on request."""
    if HAS_GPU:
        pytest.skip("runs on the stand-in only")
    return gpus


def pytest_sessionstart(session):
    if HAS_GPU and session.config.getoption("--time-limit"):
        found = subprocess.run([sys.executable, "-c", DESCRIBE], capture_output=True, text=True, timeout=120)
        if found.returncode:
            reason = found.stderr.strip().rpartition("\n")[2]
            pytest.exit(f"{sys.executable} cannot use the GPU ({reason}).\nfix: activate a CUDA build of torch", 2)
        session.config.gpu_description = found.stdout.splitlines()


def pytest_terminal_summary(terminalreporter, config):
    """Short enough for an issue. It names no host, account or path."""
    if not hasattr(config, "gpu_description"):
        return
    from trampoline.version import RELEASE

    stats = terminalreporter.stats
    failed = stats.get("failed", []) + stats.get("error", [])
    skipped = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in stats.get("skipped", []))
    device, versions = config.gpu_description
    lines = [
        f"trampoline {RELEASE} on {device}{'' if HAS_REAL_GPU else ' (not hardware)'}",
        f"{versions}, Python {host.python_version()}, Linux {host.release()} {host.machine()}",
        f"{len(stats.get('passed', []))} passed, {len(failed)} failed, {skipped.total()} skipped",
        *(f"failed: {report.nodeid.rpartition('/')[2]}"[:110] for report in failed[:15]),
        *(f"skipped {count}: {reason}"[:110] for reason, count in skipped.most_common()),
    ]
    terminalreporter.section("to paste into an issue")
    terminalreporter.write("\n".join(lines) + "\n")
