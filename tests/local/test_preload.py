"""What the template imports, and what it leaves to the ranks."""

import pytest

# Each module notes the process that has loaded it.
NOTE = "import os\nLOADED_BY = os.getpid()\n"
SHOW = """
import os
from kit import show
loaders = {name: getattr(module, "LOADED_BY", os.getpid()) for name, module in list(globals().items())}
show(shared=[name for name, pid in loaders.items() if pid != os.getpid()])
"""


def run(job, line="p.py", **libraries):
    for name, text in {"first": "", "last": "", **libraries}.items():
        job.write(f"site-packages/{name}.py", NOTE + text)
    return job.run(f"trampoline -v --nproc-per-node 2 {line}", PYTHONPATH=str(job.directory / "site-packages")).ok()


@pytest.mark.parametrize(
    "between, shared",
    [
        ("'''Text.'''\nLIMIT = 3", ["first", "last"]),
        ("import only_imports", ["first", "last"]),
        ("import own", ["first"]),
        ("import os; os.environ['A'] = '1'", ["first"]),
    ],
)
@pytest.mark.sample(1)
def test_the_leading_imports_are_done_once(job, between, shared):
    job.write("only_imports.py", "import json")
    job.write("own.py", NOTE)
    job.write("p.py", f"import first, torch\n{between}\nimport last{SHOW}")
    assert run(job).column("shared") == [shared] * 2


def test_the_leading_imports_of_the_users_own_package(job):
    job.write("package/__init__.py", "")
    job.write("package/__main__.py", f"from . import model\nimport first, last{SHOW}")
    job.write("package/model.py", f"import torch, first\n{NOTE}")
    assert run(job, "-m package").column("shared") == [["first"]] * 2


def test_restarts_and_an_inherited_rank_do_not_end_the_preloading(job):
    job.write("p.py", f"import torch, scans{SHOW}")
    job.gpus = {**job.gpus, "LOCAL_RANK": "0"}
    result = run(job, "--max-restarts 1 p.py", scans="own = [value for name, value in os.environ.items() if not name]")
    assert result.column("shared") == [["scans"]] * 2 and "fewer imports" not in result.said


def test_nothing_is_forked_for_a_program_that_acts_before_torch(job):
    job.write("p.py", f"import first\nprint(end='')\nimport torch{SHOW}")
    result = run(job)
    assert result.column("shared") == [[]] * 2 and "before it imports torch" in result.said


@pytest.mark.parametrize(
    "text, reason",
    [
        ("RANK = os.environ['RANK']", "reads RANK"),
        ("RANK = dict(os.environ)['RANK']", "copies the environment"),
        ("import torch; RANK = torch.distributed.get_rank()", "asks about the process group"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("log = open('log', 'w')", "opens"),
        ("import own", "own.py"),
        ("from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2", "imports mpi4py.MPI"),
    ],
)
@pytest.mark.sample(1)
def test_an_import_that_could_differ_between_ranks(job, text, reason):
    job.write("own.py", "import os\nassert os.environ['RANK']")
    job.write("p.py", f"import first, torch\nimport unsafe, last{SHOW}")
    result = run(job, unsafe=text)
    assert result.column("shared") == [["first"]] * 2 and result.said.count(reason) == 1, result.err


def test_libraries_generators_are_as_after_a_fresh_start(job):
    library = """
import random, numpy, torch
own = [random.Random().random, numpy.random.default_rng().random, numpy.random.RandomState().rand]
seeded = [random.Random(1).random, numpy.random.default_rng(1).random]
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
seeded += [random.random, numpy.random.rand, lambda: torch.rand(1).item()]
"""
    draws = "show(own=[draw() for draw in rngs.own], seeded=[draw() for draw in rngs.seeded])"
    job.write("p.py", f"import rngs{SHOW}{draws}")
    first, second = (row for row in run(job, rngs=library).rows if "own" in row)
    assert not set(first["own"]) & set(second["own"])
    fresh = job.run("python p.py", PYTHONPATH="site-packages").ok().rows[1]
    assert first["seeded"] == second["seeded"] == fresh["seeded"]


def test_a_preloaded_librarys_finalizer_runs_in_each_rank(job):
    library = """
class Tracker:
    def __del__(self, write=os.write):
        write(1, b"flushed\\n")
tracker = Tracker()
tracker.cycle = tracker
"""
    job.write("p.py", f"import torch, tracks{SHOW}")
    result = run(job, tracks=library)
    assert result.column("shared") == [["tracks"]] * 2 and result.out.count("flushed") == 2


def test_what_an_import_prints_is_in_each_ranks_log(job):
    job.write("p.py", f"import torch, chatty{SHOW}")
    assert run(job, "--log-dir logs p.py", chatty="print('hello')").out.count("hello") == 1
    for rank in (0, 1):
        assert job.read(f"logs/latest/rank-{rank}.out") == f'hello\n{{"rank": {rank}, "shared": ["chatty"]}}\n'
