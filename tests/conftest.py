import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import NO_GPU, TRAIN, Job


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--no-skips)"
    return report


@pytest.fixture
def job(tmp_path):
    """Runs shell scripts on this host, in an empty directory."""
    return Job(tmp_path)


@pytest.fixture
def cluster(tmp_path):
    """Runs each shell script on the login host of a new Slurm cluster."""
    return on_cluster(tmp_path, "linuxproc")


@pytest.fixture
def cgroups(tmp_path):
    return on_cluster(tmp_path, "cgroup")


@pytest.fixture(params=["linuxproc", "cgroup"])
def slurm(request, tmp_path):
    """The cluster under each of Slurm's process trackers."""
    return on_cluster(tmp_path, request.param)


@pytest.fixture(params=["mpiexec", "linuxproc", "cgroup"])
def site(request, tmp_path):
    """This host, and then the cluster under each tracker."""
    return Job(tmp_path) if request.param == "mpiexec" else on_cluster(tmp_path, request.param)


def on_cluster(directory, tracker):
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in ("slurmd", "slurmctld", "srun", "ip", "ps") if not shutil.which(name, path=path)]:
        pytest.skip(f"the test cluster needs {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("the test cluster needs root")
    if tracker == "cgroup" and not os.path.isdir("/sys/fs/cgroup/freezer"):
        pytest.skip("the test cluster's cgroup tracking needs cgroup v1")
    return Job(directory, nodes=3, cgroup=tracker == "cgroup")


@pytest.fixture(scope="session")
def check_weights(tmp_path_factory):
    """Holds a run of the example to what one process reaches on the CPU."""
    import torch

    path = tmp_path_factory.mktemp("alone") / "weights.pt"
    subprocess.run([sys.executable, TRAIN, "--save", path], env=os.environ | NO_GPU, check=True, timeout=120)

    def check(job, output, ranks):
        losses = [float(loss) for loss in re.findall(rf"loss (\S+)  ranks {ranks}", output)]
        assert len(losses) == 6 and losses[-1] < losses[0] / 5
        torch.testing.assert_close(torch.load(job.directory / "weights.pt", map_location="cpu"), torch.load(path))

    return check
