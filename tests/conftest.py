import os
import re
import signal
import subprocess
import sys
import time
import zlib

import pytest
from harness import IS_ROOT, NO_GPU, TRAIN, Job, why_no_cluster

SITES = ("mpiexec", "linuxproc", "cgroup")
LAST_TEST = 75  # seconds before the end of --time-limit in which no test begins


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")
    parser.addoption("--full", action="store_true", help="run every case of every test, under every launcher")
    parser.addoption("--time-limit", type=float, help="skip the tests that do not fit into so many seconds")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: the test runs only under --full")
    config.addinivalue_line("markers", "sample(count): without --full, only that many of its cases run")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `pytest &` ignores it, and so would every job
    if limit := config.getoption("--time-limit"):
        Job.deadline = time.monotonic() + limit


def pytest_runtest_setup():
    if time.monotonic() > Job.deadline - LAST_TEST:
        pytest.skip("the time was up")


def pytest_collection_modifyitems(config, items):
    tests = {}
    for item in items:
        tests.setdefault(item.function, []).append(item)
    if config.getoption("--time-limit"):  # so that one case of each test runs before a second of any
        items.sort(key=lambda item: tests[item.function].index(item))
    if not config.getoption("--full"):
        kept = {item for cases in tests.values() for item in quick_cases(cases)}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    if hasattr(config, "workerinput"):  # so that tests which mostly wait run beside those that compute
        items.sort(key=shuffled)


def shuffled(item):
    """An order that looks random, and is the same in every run."""
    return zlib.crc32(item.nodeid.encode())


def quick_cases(items):
    """Those of one test's cases that run without --full. One that can run at several sites runs at one of them."""
    by_case = {}
    for item in sorted(items, key=shuffled):
        params = dict(item.callspec.params) if hasattr(item, "callspec") else {}
        site = params.pop("site", None) or params.pop("slurm", None)
        if not item.get_closest_marker("full") and (
            IS_ROOT or site in (None, "mpiexec") or "slurm" in item.fixturenames
        ):
            by_case.setdefault(repr(params), item)
    sample = items[0].get_closest_marker("sample")
    return list(by_case.values())[: sample.args[0] if sample else None]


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
    """Runs each shell script on the login host of a Slurm cluster."""
    return on_cluster(tmp_path, "linuxproc")


@pytest.fixture
def cgroups(tmp_path):
    return on_cluster(tmp_path, "cgroup")


@pytest.fixture(params=SITES[1:])
def slurm(request, tmp_path):
    """The cluster under each of Slurm's process trackers."""
    return on_cluster(tmp_path, request.param)


@pytest.fixture(params=SITES)
def site(request, tmp_path):
    """This host, and then the cluster under each tracker."""
    return Job(tmp_path) if request.param == "mpiexec" else on_cluster(tmp_path, request.param)


def on_cluster(directory, tracker):
    if reason := why_no_cluster():
        pytest.skip(reason)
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
