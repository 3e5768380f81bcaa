"""The wrapper's group starts at its first use."""

import pytest
from harness import TORCH

RUN = "mpiexec -n 2 trampoline -- python p.py"
EXCHANGE = """
    one = torch.tensor([RANK])
    dist.send(one, {1}) if RANK == {0} else dist.recv(one, {0})
    show(got=one.item())
"""


def test_one_rank_alone_imports_torch_and_asks(job):
    job.program(f"""
if RANK == 1:
    {TORCH.strip()}
    import torch._dynamo, torch.distributed.nn
    def reduce(tensor, group=dist.group.WORLD):
        pass
    with torch.profiler.profile() as profile:
        list(torch.utils.data.DataLoader(range(2)))
    profile.export_chrome_trace("trace.json")
    show(seen=[dist.is_initialized(), dist.get_rank(), dist.get_world_size(), dist.get_backend(), dist.get_pg_count()])
    mark("asked")
wait_for("asked")
""")
    assert job.run(RUN).ok().column("seen") == [[True, 1, 2, "gloo", 0]]


@pytest.mark.parametrize("flags, groups", [("", 0), ("--dist-init", 1)])
def test_only_dist_init_makes_the_group_before_the_first_line(job, flags, groups):
    job.program("loaded = 'torch' in sys.modules\nimport torch\nshow(seen=[loaded, torch.distributed.get_pg_count()])")
    assert job.run(f"mpiexec -n 2 trampoline {flags} python p.py").quiet().column("seen") == [[groups, groups]] * 2


@pytest.mark.full
def test_each_kind_of_first_use(job):
    """Each runs in a new process, through a restart."""
    job.program(f"""{TORCH}
from concurrent.futures import ThreadPoolExecutor
def compiled():
    def reduce(one):
        dist.all_reduce(one)
        return one + dist.get_world_size() * dist.is_initialized()
    assert torch.compile(reduce, backend="aot_eager", fullgraph=True)(torch.ones(1)) == 4
@torch.compile(backend="eager")
def with_graph_breaks():
    str(dist.get_backend()), print(end="")
    dist.barrier()
uses = [
    lambda: dist.group.WORLD.size(),
    lambda: dist.new_group([0]),
    lambda: dist.init_device_mesh("cpu", (2,)),
    lambda: dist.distributed_c10d._get_default_store().set("a", "b"),
    lambda: list(ThreadPoolExecutor(2).map(lambda _: dist.get_process_group_ranks(None), range(2))),
    lambda: __import__("reduces"),
    compiled,
    with_graph_breaks,
]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
uses[attempt]()
show(seen=[attempt, dist.distributed_c10d._world.default_pg.size(), dist.get_backend()])
dist.barrier()
sys.exit(attempt < len(uses) - 1)
""")
    job.write("reduces.py", f"{TORCH}assert dist.group.WORLD is None\ndist.all_reduce(torch.ones(1))")
    result = job.run("trampoline --nproc-per-node 2 --max-restarts 7 p.py", 180).ok()
    assert result.column("seen") == [[attempt, 2, "gloo"] for attempt in range(8)] * 2, result.err
    assert "Warning" not in result.err


def test_destroying_a_group_that_was_never_used(job):
    job.program(f"{TORCH}dist.destroy_process_group()\nshow(on=dist.is_initialized())")
    assert job.run(RUN).quiet().column("on") == [False, False]


@pytest.mark.parametrize("pair, end", [((0, 1), ""), ((1, 2), ""), ((2, 0), "dist.destroy_process_group()")])
@pytest.mark.sample(1)
def test_a_rank_that_never_uses_the_group_joins_at_its_end(job, pair, end):
    job.program(f"{TORCH}if RANK in {pair}:\n    time.sleep(1){EXCHANGE.format(*pair)}{end}")
    assert job.run("trampoline --nproc-per-node 3 p.py").quiet().column("got") == [pair[0]] * 2


@pytest.mark.parametrize("other", ["pass", f"{TORCH.strip()}; dist.init_process_group('gloo')"])
@pytest.mark.sample(1)
def test_a_rank_that_will_never_join(job, other):
    job.program(f"if RANK < 2:\n    {TORCH.strip()}{EXCHANGE.format(0, 1)}else:\n    {other}")
    result = job.run("mpiexec -n 3 trampoline --grace 0 python p.py")
    assert result.status == 1 and "rank 2 on" in result.said and "pass --dist-init" in result.said, result.err
    if other == "pass":
        assert job.run("mpiexec -n 3 trampoline --dist-init python p.py").quiet().column("got") == [0, 0]


@pytest.mark.parametrize("use, absent", [("dist.barrier()", 0), ("dist.init_process_group('gloo')", 1)])
@pytest.mark.sample(1)
def test_a_rank_that_never_comes_to_the_start_of_the_group(job, use, absent):
    job.program(f"{TORCH}def load_batch():\n    time.sleep(600)\nif RANK == {absent}: load_batch()\n{use}")
    result = job.run("trampoline --nproc-per-node 2 --timeout 3 --grace 0 p.py")
    assert result.status == 1 and f"rank {absent} on {job.hosts[0]} never came to the start" in result.said, result.err
    assert "in load_batch" in result.said


def test_a_forked_child_does_not_take_the_ranks_place(job):
    job.program(f"""{TORCH}
if not os.fork():
    try:
        dist.barrier()
    except RuntimeError as error:
        show(error=str(error), place=dist.get_rank())
    os._exit(0)
os.wait()
dist.barrier()
""")
    result = job.run(RUN).quiet()
    assert result.column("place") == [0, 1] and all("forked child" in error for error in result.column("error"))


@pytest.mark.parametrize("start", ["mpiexec -n 2 trampoline -- python", "trampoline --nproc-per-node 2"])
@pytest.mark.parametrize(
    "holder",
    [
        "torch.nn.modules.module.register_module_forward_hook(lambda *_: kept)",
        "torch.utils.data.ConcatDataset.kept = kept; del kept",
        "kept.append(kept); del kept",
        "import torch.distributed.nn as late; late.functional.kept = kept; del kept",
        "torch.nn.functional.kept = kept; del kept",
    ],
)
@pytest.mark.sample(1)
def test_no_finalizer_is_lost(job, start, holder):
    """Some objects are older than torch's, which are frozen, and some are held by nothing else."""
    job.write(
        "p.py",
        f"""
import {"gc" if "mpiexec" in start else "gc, torch"}
import os
class Noisy:
    def __del__(self, write=os.write):
        write(1, b"finalized\\n")
def unflushed(name):
    file = open(name + os.environ["RANK"], "w")
    file.write("kept")
    return file
early, kept = [Noisy()], [unflushed("early")]
early.append(early)
import torch
del early
gc.collect()
os.write(1, b"collected\\n")
kept += [unflushed("late"), Noisy()]
{holder}
""",
    )
    alone = job.run("python p.py", RANK="").ok().out.split()
    printed = job.run(f"{start} p.py").quiet().out.split()
    assert printed[0] == "finalized" and printed.count("finalized") >= 2 * alone.count("finalized")
    for name in ("early", "late"):  # Python itself loses some of these
        assert all(job.read(f"{name}{rank}").startswith(job.read(name)) for rank in (0, 1))
