"""What the template imports, and what it leaves to the ranks.

`fire`, `tyro` and `timm` are on the list of shared libraries. Here they are stand-ins, which show who loaded them.
"""

import pytest

NOTE = "import os\nLOADED_BY = os.getpid()\n"
SHOW = """
import os
from kit import show
loaders = {name: getattr(module, "LOADED_BY", os.getpid()) for name, module in list(globals().items())}
show(shared=[name for name, pid in loaders.items() if pid != os.getpid()])
"""

HARMLESS = """
'''Text.'''
import argparse, dataclasses, logging, re, typing, warnings
import only_imports, unlisted
from own_registry import register
LIMIT, NAMES = 3 * 4, {"a": torch.float32}
RANK = int(os.environ.get("RANK", 0))
WORD = re.compile("a")
logger = logging.getLogger(__name__)
logger.addHandler(logging.StreamHandler())
warnings.filterwarnings("ignore", category=FutureWarning)
torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")
try:
    import absent
except ImportError:
    absent = None
if typing.TYPE_CHECKING:
    import never_read
if RANK == 0:
    print(end="")
assert torch.__version__ > "2"
@register("net")
@dataclasses.dataclass
class Net(torch.nn.Module):
    width: int = dataclasses.field(default=LIMIT)
    @torch.no_grad()
    def forward(self, x=None):
        os.chdir("/")
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int)
"""
REGISTRY = """
MODELS = {}
def register(name):
    def add(kind):
        MODELS[name] = kind
        return kind
    return add
"""
# Each could change what a later import does.
NOT_HARMLESS = [
    "os.environ['A'] = os.environ['RANK']",
    "if os.environ['RANK'] == '0':\n    os.environ['A'] = '1'",
    "os.environ.pop('A', None)",
    "variables = os.environ",
    "os.chdir('.')",
    "torch.manual_seed(0)",
    "torch.set_default_dtype(torch.float64)",
    "torch.load = print",
    "import logging; logging.basicConfig()",
    "import logging\nroot = logging.getLogger()\nroot.setLevel(10)",
    "import sys; sys.modules['absent'] = None",
    "import sys; os.environ['A'] = sys.argv[-1]",
    "import warnings; warnings.simplefilter('error', ResourceWarning)",
    "def patch(module):\n    module.added = 1\npatch(torch)",
    "def now(function):\n    os.putenv('A', '1')\n@now\ndef later(): pass",
    "class Settings:\n    done = os.putenv('A', '1')",
    "def function(done=os.putenv('A', '1')): pass",
    "import acts",
    "try:\n    import raises\nexcept ImportError:\n    pass",
    "from mpi4py import MPI",
]


def run(job, line="p.py", **libraries):
    for name, text in {"fire": "", "tyro": "", **libraries}.items():
        job.write(f"site-packages/{name}.py", (NOTE if name in ("fire", "tyro", "timm") else "") + text)
    return job.run(f"trampoline -v --nproc-per-node 2 {line}", PYTHONPATH=str(job.directory / "site-packages")).ok()


def test_it_reads_on_past_what_cannot_change_an_import(job):
    job.write("only_imports.py", "import json")
    job.write("own_registry.py", REGISTRY)
    job.write("p.py", f"import os, fire, torch{HARMLESS}import tyro{SHOW}")
    result = run(job, unlisted="import timm", timm="")
    assert result.column("shared") == [["fire", "tyro"]] * 2
    assert result.said.count("the ranks share fire, torch, timm, tyro, up to p.py:") == 1, result.err


@pytest.mark.parametrize("between", NOT_HARMLESS, ids=range(len(NOT_HARMLESS)))
@pytest.mark.sample(3)
def test_it_stops_at_anything_else(job, between):
    job.write("p.py", f"import os, fire, torch\n{between}\nimport tyro{SHOW}")
    raises = "import os\nif os.path.isdir('/'):\n    raise ImportError\nos.environ['A'] = '1'"
    result = run(job, acts="import os\nos.putenv('A', '1')", raises=raises)
    assert result.column("shared") == [["fire"]] * 2 and "the ranks share fire, torch, up to " in result.said


def test_constant_settings_reach_the_imports_and_no_rank_sees_them_early(job):
    job.write("vendor/helper.py", "import tyro")
    job.write(
        "p.py",
        """
import os, sys, warnings
from pathlib import Path
HERE = Path(__file__).resolve().parent
early = [os.environ.get("A"), os.environ.get("B"), str(HERE / "vendor") in sys.path]
os.environ["A"] = str(1)
os.environ.setdefault("B", os.path.join(HERE, "cache"))
os.environ.setdefault("RANK", "7")
if str(HERE / "vendor") not in sys.path:
    sys.path.insert(0, str(HERE / "vendor"))
import torch
warnings.filterwarnings("ignore", message="loud")
import fire, helper, tyro
os.environ["A"] = "2"
from kit import show
show(early=early, seen=fire.SEEN, path=sys.path.count(str(HERE / "vendor")), shared=tyro.LOADED_BY != os.getpid())
""",
    )
    fire = "import warnings\nwarnings.warn('loud')\nSEEN = [os.environ['A'], os.environ['B']]"
    forked, fresh = (run(job, f"{flag} p.py", fire=fire) for flag in ("", "--no-preload"))
    assert [row.pop("shared") for row in forked.rows] == [True, True] and "loud" not in forked.err
    assert [{**row, "shared": False} for row in forked.rows] == fresh.rows and fresh.column("rank") == [0, 1]


def test_a_library_that_overrules_the_programs_variable(job):
    job.write("p.py", "import os, torch\nos.environ['A'] = '1'\nimport fire, kit\nkit.show(a=os.environ['A'])")
    assert run(job, fire="os.environ['A'] = '2'").column("a") == ["2", "2"]


def test_the_beginning_of_the_users_own_package(job):
    job.write("package/__init__.py", "")
    job.write("package/__main__.py", f"from . import model\nimport fire, tyro{SHOW}")
    job.write("package/model.py", f"import torch, fire\n{NOTE}")
    assert run(job, "-m package").column("shared") == [["fire"]] * 2


def test_a_module_of_the_users_with_a_librarys_name(job):
    job.write("tyro.py", NOTE)
    job.write("p.py", f"import fire, torch, tyro{SHOW}")
    assert run(job).column("shared") == [["fire"]] * 2


def test_nothing_is_forked_for_a_program_that_acts_before_torch(job):
    job.write("p.py", f"import fire, os\nos.chdir('.')\nimport torch{SHOW}")
    result = run(job)
    assert result.column("shared") == [[]] * 2 and "p.py:2 could change an import" in result.said


@pytest.mark.parametrize(
    "text, value",
    [
        ("import sys\nVALUE = '--resume' in sys.argv", "[True, True]"),
        ("import os\nVALUE = {k.lower(): v for k, v in os.environ.items()}.get('rank', '0')", "['0', '1']"),
        ("import uuid\nVALUE = str(uuid.uuid4())", "distinct"),
        ("import tempfile\nVALUE = tempfile.mkdtemp(dir='.')", "distinct"),
        ("import multiprocessing\nLOCK = multiprocessing.Lock()", "[True, True]"),
    ],
    ids=["argv", "items", "uuid", "mkdtemp", "lock"],
)
def test_an_installed_package_that_is_not_listed_runs_in_each_rank(job, text, value):
    job.write(
        "p.py",
        """
import os, torch, unlisted
from kit import meet, show
value = unlisted.LOCK.acquire(timeout=2) if hasattr(unlisted, "LOCK") else unlisted.VALUE
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    meet()
    os.kill(os.getpid(), 9)
show(value=value)
""",
    )
    result = run(job, "--max-restarts 1 --resume-args=--resume p.py", unlisted=text)
    values = result.column("value")
    assert len(set(values)) == 2 if value == "distinct" else str(values) == value
    assert "the ranks share torch" in result.said


def test_restarts_and_an_inherited_rank_do_not_end_the_preloading(job):
    job.write("p.py", f"import torch, tqdm{SHOW}")
    job.gpus = {**job.gpus, "LOCAL_RANK": "0"}
    result = run(job, "--max-restarts 1 p.py")
    assert "the ranks share torch, tqdm" in result.said and "fewer imports" not in result.said


@pytest.mark.parametrize(
    "text, reason",
    [
        ("RANK = os.environ['RANK']", "reads RANK"),
        ("RANK = dict(os.environ)['RANK']", "look through the environment"),
        ("RANK = dict(os.environ.items())['RANK']", "look through the environment"),
        ("import torch; RANK = torch.distributed.get_rank()", "asks about the process group"),
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("import tempfile; tempfile.mkdtemp(dir='.')", "a temporary directory"),
        ("log = open('log', 'w')", "opens"),
        ("import own", "own.py"),
        ("from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2", "imports mpi4py.MPI"),
    ],
)
@pytest.mark.sample(1)
def test_a_version_of_a_listed_library_that_is_not_safe(job, text, reason):
    job.write("own.py", "import os\nassert os.environ['RANK']")
    job.write("p.py", f"import fire, torch\nimport timm, tyro{SHOW}")
    result = run(job, timm=text)
    assert result.column("shared") == [["fire"]] * 2 and result.said.count(reason) == 1, result.err


def test_libraries_generators_are_as_after_a_fresh_start(job):
    library = """
import random, numpy, torch
own = [random.Random().random, numpy.random.default_rng().random, numpy.random.RandomState().rand]
seeded = [random.Random(1).random, numpy.random.default_rng(1).random]
random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
seeded += [random.random, numpy.random.rand, lambda: torch.rand(1).item()]
"""
    draws = "show(own=[draw() for draw in timm.own], seeded=[draw() for draw in timm.seeded])"
    job.write("p.py", f"import torch, timm{SHOW}{draws}")
    result = run(job, timm=library)
    first, second = (row for row in result.rows if "own" in row)
    assert "the ranks share torch, timm" in result.said and not set(first["own"]) & set(second["own"])
    fresh = job.run("python p.py", PYTHONPATH="site-packages").ok().rows[1]
    assert first["seeded"] == second["seeded"] == fresh["seeded"]


def test_a_librarys_temporary_directory_is_each_ranks_own(job):
    """wandb has one for its images. Rank 1 ends first, and removes its own."""
    job.program("""
import torch, timm
show(directory=timm.MEDIA.name)
if RANK == 1:
    timm.MEDIA.cleanup(), mark("removed")
wait_for("removed")
assert os.path.isdir(timm.MEDIA.name) == (RANK == 0)
""")
    result = run(job, timm="import tempfile\nMEDIA = tempfile.TemporaryDirectory('media', dir='.')")
    assert len(set(result.column("directory"))) == 2 and "share torch, timm" in result.said
    assert not list(job.directory.glob("*media"))


def test_a_preloaded_librarys_finalizer_runs_in_each_rank(job):
    library = """
class Tracker:
    def __del__(self, write=os.write):
        write(1, b"flushed\\n")
tracker = Tracker()
tracker.cycle = tracker
"""
    job.write("p.py", f"import torch, timm{SHOW}")
    result = run(job, timm=library)
    assert result.column("shared") == [["timm"]] * 2 and result.out.count("flushed") == 2


def test_what_an_import_prints_is_in_each_ranks_log(job):
    job.write("p.py", f"import torch, timm{SHOW}")
    assert run(job, "--log-dir logs p.py", timm="print('hello')").out.count("hello") == 1
    for rank in (0, 1):
        assert job.read(f"logs/latest/rank-{rank}.out") == f'hello\n{{"rank": {rank}, "shared": ["timm"]}}\n'
