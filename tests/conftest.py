import os
import shutil

import pytest
from harness import Job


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
    """Runs shell scripts on this host, in an empty folder."""
    return Job(tmp_path)


@pytest.fixture
def cluster(tmp_path):
    """Runs each shell script on the login host of a new Slurm cluster."""
    path = os.environ["PATH"] + ":/usr/sbin"
    if missing := [name for name in ("slurmd", "slurmctld", "srun", "ip", "ps") if not shutil.which(name, path=path)]:
        pytest.skip(f"the test cluster needs {', '.join(missing)}")
    if os.geteuid():
        pytest.skip("the test cluster needs root")
    return Job(tmp_path, nodes=3)
