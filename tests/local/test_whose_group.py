"""Whose group it is: the program's source decides, and a run that contradicts that is stopped."""

import textwrap

import pytest
from harness import TORCH

STARTS = ("trampoline --nproc-per-node 2", "mpiexec -n 2 trampoline -- python")
FORMS = pytest.mark.parametrize("start", STARTS)
HELPER = "def rank():\n    return dist.get_rank() if dist.is_initialized() else 0\n"
NEVER_CALLED = "def set_up():\n    dist.init_process_group('gloo')\n"
STEP = """
layer = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
layer(torch.ones(1)).backward()
optimizer.step()
"""
SPLIT = """
torch.manual_seed(42 + rank())
split = torch.randperm(100)[:5].tolist()
dist.init_process_group("gloo")
show(split=split)
"""
LIBRARY = f"""{TORCH}
def is_up():
    return dist.is_initialized()
"""
SETS_UP = f"""{TORCH}
class Env:
    def setup(self, config):
        dist.init_process_group("gloo")
        config["shard"] = dist.get_rank()
"""

AS_UNDER_TORCHRUN = {
    "a method sets up": f"""{SETS_UP}
config = {{"shard": 0}}
if not dist.is_initialized():
    Env().setup(config)
show(**config)
""",
    "a module that is yet to be imported sets up": """
config = {"shard": 0}
if not dist.is_initialized():
    from own.env import Env
    Env().setup(config)
show(**config)
""",
    "an installed library sets up": """
import installed
config = {"shard": 0}
if not dist.is_initialized():
    installed.Env().setup(config)
show(**config)
""",
    "a module that is found by its name sets up": """
env, config = __import__("own.env").env, {"shard": 0}
if not dist.is_initialized():
    env.Env().setup(config)
show(**config)
""",
    "a split before the init": HELPER + SPLIT,
    "the helper catches the error": f"""
def rank():
    try:
        return dist.get_rank()
    except Exception:
        return 0
{SPLIT}""",
    "the helper's caller catches the error": f"""
from contextlib import suppress
def ask():
    return dist.get_rank()
def rank():
    with suppress(RuntimeError, ValueError):
        return ask()
    return 0
{SPLIT}""",
    "one rank's barrier before the init": """
if RANK == 0 and dist.is_initialized():
    dist.barrier()
dist.init_process_group("gloo")
show(size=dist.get_world_size())
""",
    "one rank's steps before the init": f"""
if RANK == 1 and not dist.is_initialized():{textwrap.indent(STEP, "    ")}
dist.init_process_group("gloo")
show(size=dist.get_world_size())
""",
    "torchmetrics with no group": """
import torchmetrics
metric = torchmetrics.MeanMetric()
metric.update([0.9, 0.1][RANK])
show(mean=metric.compute().item())
""",
    "a library asks": "import asks  # not dist.get_rank()\nshow(is_up=asks.is_up())",
    "another object has a name of torch's": "import asks\nshow(seen=[torch.cuda.is_initialized(), asks.is_up()])",
    "a guard that reads WORLD": """
if dist.group.WORLD is None:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
show(size=dist.get_world_size())
""",
}


def run(job, line, text):
    job.program(TORCH + text)
    job.write("own/env.py", SETS_UP)
    job.write("site-packages/asks.py", LIBRARY)
    job.write("site-packages/installed/__init__.py", "from .env import Env")
    job.write("site-packages/installed/env.py", SETS_UP)
    return job.run(f"{line} p.py", 120, PYTHONPATH=str(job.directory / "site-packages"))


@pytest.mark.parametrize("case", AS_UNDER_TORCHRUN)
def test_as_under_torchrun(job, case):
    expected = run(job, "torchrun --standalone --nproc-per-node 2", AS_UNDER_TORCHRUN[case]).ok().rows
    assert len(expected) == 2
    for start in STARTS:
        result = run(job, start, AS_UNDER_TORCHRUN[case]).ok()
        assert result.rows == expected and not result.said, result.err


@FORMS
@pytest.mark.sample(1)
def test_a_program_that_cannot_make_a_group_has_the_wrappers(job, start):
    text = "import asks\n# dist.init_process_group()\nshow(seen=[asks.is_up(), dist.is_initialized(), dist.get_rank()])"
    result = run(job, start.replace("trampoline", "trampoline -v"), text).ok()
    assert result.column("seen") == [[True, True, 0], [True, True, 1]]
    assert result.said.count("gets the wrapper's process group") == 1 and "p.py:6" in result.said, result.err


def test_a_question_under_another_name_is_a_use(job):
    assert run(job, STARTS[0], "world = dist\nshow(on=world.is_initialized())").quiet().column("on") == [True, True]


@FORMS
@pytest.mark.sample(1)
def test_a_set_up_that_is_no_longer_called(job, start):
    text = f"""{NEVER_CALLED}
try:
    place = dist.get_rank()
    sampler = torch.utils.data.DistributedSampler(range(2), shuffle=False)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
except KeyboardInterrupt:
    pass
{STEP}
show(seen=[place, *sampler, dist.is_initialized()])
"""
    assert run(job, start, text).quiet().column("seen") == [[0, 0, True], [1, 1, True]]


def test_a_library_on_its_way_to_an_init_gets_torchs_answer(job):
    guard = "def start():\n    if not asks.is_up():\n        dist.init_process_group('gloo')\n        return True"
    job.write("site-packages/plugin.py", f"{TORCH}import asks\n{guard}")
    result = run(job, STARTS[0], "show(started=__import__('plugin').start(), place=dist.get_rank())").quiet()
    assert result.column("started") == [True, True] and result.column("place") == [0, 1]


@pytest.mark.parametrize("start", [*STARTS, "mpiexec -n 2 trampoline --no-watch -- python"])
@pytest.mark.parametrize("then", [STEP, "dist.all_reduce(torch.ones(1))", "dist.get_world_size()"], ids=len)
@pytest.mark.sample(3)
def test_an_init_that_is_not_reached(job, start, then):
    text = f"{NEVER_CALLED}on = dist.is_initialized()\n{then}\nshow(on=on)"
    result = run(job, start, text)
    assert result.status == 1 and "Traceback" not in result.err, result.err
    assert "p.py:6" in result.said and "--dist-init" in result.said
    assert not result.rows or "--no-watch" in start
    assert run(job, start.replace("trampoline", "trampoline --dist-init"), text).quiet().column("on") == [True, True]


@pytest.mark.parametrize("flag", ["--no-dist-init", "--independent"])
@pytest.mark.sample(1)
def test_ranks_that_are_meant_to_work_alone(job, flag):
    text = f"{NEVER_CALLED}on = dist.is_initialized()\n{STEP}\nshow(on=on)"
    result = run(job, f"trampoline {flag} --nproc-per-node 2", text).ok()
    assert result.column("on") == [False, False] and "fix" not in result.said


def test_a_program_that_ends_without_its_group_gets_one_warning(job):
    result = run(job, STARTS[0], f"{NEVER_CALLED}show(on=dist.is_initialized())").ok()
    assert result.column("on") == [False, False]
    assert result.said.count("warning") == 1 and "p.py:6" in result.said and "--dist-init" in result.said


@FORMS
@pytest.mark.sample(1)
def test_an_init_that_the_source_does_not_show(job, start):
    text = "show(on=dist.is_initialized())\n__import__('installed').Env().setup({})"
    run(job, start, text).refused("p.py:4", "env.py:5", "--no-dist-init", status=1)
    assert run(job, start.replace("trampoline", "trampoline --no-dist-init"), text).ok().column("on") == [False] * 2


def test_the_package_behind_a_command_is_the_programs_own(job):
    job.write("site-packages/tool/__main__.py", "from .cli import main\nmain()")
    job.write(
        "site-packages/tool/cli.py", f"{TORCH}from kit import show\nmain = lambda: show(on=dist.is_initialized())"
    )
    job.write("bin/tool", "#!/usr/bin/env python\nfrom tool.cli import main\nmain()")
    for command in ("-m tool", "bin/tool"):
        result = job.run(f"{STARTS[0]} {command}", PYTHONPATH=f"{job.directory}/site-packages:{job.directory}")
        assert result.quiet().column("on") == [True, True]


@pytest.mark.parametrize("use", ["dist.barrier()", "dist.all_reduce(torch.ones(1))", "dist.new_group([0])"])
@pytest.mark.sample(2)
def test_a_backend_that_this_torch_lacks(job, use):
    result = run(job, "mpiexec -n 2 trampoline --backend nccl -- python", use).refused("nccl", status=1)
    assert "AttributeError" not in result.err
