"""The program goes first: its imports, settings and own group are as with no wrapper, in each form of launch."""

import pytest
from harness import TORCH, check_as_under_torchrun

SHOW_GROUP = """
total = torch.tensor([1])
dist.all_reduce(total)
show(size=total.item(), timeout=dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
"""


@pytest.fixture(params=["srun script", "srun module", "nproc script", "nproc module"])
def launch(request, cluster):
    """Runs a program's text, with nothing put before it, on two ranks."""
    form, kind = request.param.split()
    start = "srun -N2 -n2 trampoline -- python" if form == "srun" else "srun -n1 trampoline --nproc-per-node 2"

    def run(text, **variables):
        cluster.write("p.py", text.replace(TORCH, f"{TORCH}from kit import *\n"))
        return cluster.run(f"{start} {'p.py' if kind == 'script' else '-m p'}", **variables)

    return run


@pytest.mark.full
def test_a_program_sees_what_it_sees_under_torchrun(cluster):
    assert [row["total"] for row in check_as_under_torchrun(cluster, "gloo")] == [3, 3]


@pytest.mark.sample(1)
def test_a_stored_answer_and_an_init_that_is_not_reached(launch):
    result = launch(f"""import sys
{TORCH}on = dist.is_initialized()
if sys.argv[1:]:
    dist.init_process_group()
show(place=[dist.get_rank(), dist.get_world_size()] if on else [0, 1])
""")
    assert result.ok().column("place") == [[0, 1]] * 2 and result.said.count("the ranks have worked alone") == 1


@pytest.mark.sample(1)
def test_a_guarded_init_in_another_module(cluster, launch):
    init = "dist.init_process_group(timeout=datetime.timedelta(hours=2))"
    cluster.write("utils.py", f"import datetime\n{TORCH}def setup():\n    {init}")
    result = launch(f"import utils\n{TORCH}if not dist.is_initialized():\n    utils.setup(){SHOW_GROUP}")
    assert result.quiet().column("timeout") == [7200] * 2


@pytest.mark.sample(1)
def test_a_guarded_init_for_a_world_of_one(launch):
    init = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    assert launch(f"{TORCH}if not dist.is_initialized():\n    {init}{SHOW_GROUP}").quiet().column("size") == [1, 1]


@pytest.mark.sample(1)
def test_a_setting_just_before_a_guarded_init(launch):
    result = launch(f"""{TORCH}
if not dist.is_initialized():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    dist.init_process_group("gloo")
""")
    assert result.status == 1 and "Unable to find address for: absent0" in result.said


@pytest.mark.sample(2)
def test_computed_settings_above_the_imports(cluster, launch):
    cluster.write("settings.py", "import os\nos.environ.update(TORCH_DISTRIBUTED_DEBUG='info'.upper())")
    result = launch(f"""import os
import settings
os.environ.update(OMP_NUM_THREADS=str(1 + int(os.environ["RANK"])), TMPDIR=os.path.abspath(os.environ["RANK"]))
os.mkdir(os.environ["TMPDIR"])
import tempfile
{TORCH}show(seen=[dist.get_debug_level().name, torch.get_num_threads(), os.path.relpath(tempfile.gettempdir())])
""")
    assert result.quiet().column("seen") == [["INFO", 1, "0"], ["INFO", 2, "1"]]


@pytest.mark.sample(1)
def test_settings_between_torch_and_the_compiler(launch):
    result = launch(f"""import tempfile
{TORCH}torch.manual_seed(0)
assert "torch._dynamo" not in __import__("sys").modules and "TORCHINDUCTOR_CACHE_DIR" not in os.environ
os.mkdir(str(RANK))
os.environ.update(TORCHDYNAMO_SUPPRESS_ERRORS="1", TORCHINDUCTOR_CPP_MIN_CHUNK_SIZE="7", TMPDIR=str(RANK))
os.environ.update(TORCHINDUCTOR_FX_GRAPH_CACHE="0")
def broken(*_):
    raise ValueError
torch._logging.set_logs(dynamo=50)
assert torch.compile(lambda x: x + 1, backend=broken)(torch.ones(1)) == 2
from torch._inductor import config
cache = os.path.relpath(os.environ["TORCHINDUCTOR_CACHE_DIR"])
show(seen=[config.cpp.min_chunk_size, config.fx_graph_cache, os.path.relpath(tempfile.gettempdir()), cache[0]])
""")
    assert result.quiet().column("seen") == [[7, False, "0", "0"], [7, False, "1", "1"]]


@pytest.mark.sample(2)
def test_a_library_that_must_load_before_torch(cluster, launch):
    cluster.write("site-packages/picky.py", "import sys\nassert 'torch' not in sys.modules")
    result = launch(f"import picky\n{TORCH}{SHOW_GROUP}", PYTHONPATH=str(cluster.directory / "site-packages"))
    assert result.quiet().column("size") == [2, 2]


def test_a_program_that_needs_no_torch(launch):
    result = launch("import sys, numpy\nfrom kit import *\nshow(torch='torch' in sys.modules)")
    assert result.quiet().column("torch") == [False, False]


@pytest.mark.sample(1)
def test_gevent(launch):
    result = launch(f"""from gevent import monkey
monkey.patch_all()
import gevent
{TORCH}gevent.joinall([gevent.spawn(time.sleep, 1.5) for _ in range(2)])
{SHOW_GROUP}""")
    assert result.quiet().column("size") == [2, 2]
