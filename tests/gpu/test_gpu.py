"""CUDA and NCCL. One NVIDIA GPU is enough: each node has its own host name, so NCCL takes it for that node's GPU."""

import os
import re

import pytest
import torch
from harness import FAULTS, TORCH, TRAIN, check_conformance, failing, library

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")

SRUN = "srun -N3 -n3 --mpi=pmi2 trampoline"
SUM = """
total = torch.tensor([RANK + 1], device="cuda")
dist.all_reduce(total)
show(total=total.item(), backend=dist.get_backend())
"""


@pytest.fixture
def gpu(cluster):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    cluster.gpus = {"CUDA_VISIBLE_DEVICES": first, "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    return cluster


def launch(gpu, name, rest):
    """conda-forge's Open MPI is GPU-aware only on request. Then its name here is `aware`, and else `ucc`."""
    if name == "mpich":
        return gpu.run(f"{SRUN} {rest}", **library(name).env)
    mpi = library("ucc")
    aware = f"env OMPI_MCA_opal_cuda_support={int(name == 'aware')}"
    return gpu.run(f"{mpi.over_rsh} {aware} trampoline {rest}", **mpi.env)


@pytest.mark.parametrize(
    "name, flags",
    [
        ("mpich", ""),
        ("mpich", "--round-robin 2"),
        ("mpich", "--backend gloo"),
        ("mpich", "--backend cpu:gloo,cuda:nccl"),
        ("mpich", "--backend cpu:mpi,cuda:nccl"),
        ("mpich", "--backend mpi"),
        ("aware", "--backend mpi"),
        ("ucc", "--backend ucc"),
        ("aware", "--backend ucc"),
    ],
)
def test_training(gpu, check_weights, name, flags):
    check_weights(gpu, launch(gpu, name, f"{flags} python {TRAIN} --save weights.pt").quiet().out, 3)


@pytest.mark.parametrize(
    "name, backend, more",
    [
        ("mpich", "nccl", ""),
        ("mpich", "nccl", "--round-robin 2"),
        ("mpich", "mpi", ""),
        ("aware", "mpi", ""),
        ("ucc", "ucc", ""),
        ("aware", "ucc", ""),
    ],
)
def test_conformance(gpu, name, backend, more):
    check_conformance(lambda command: launch(gpu, name, f"--backend {backend} {more} {command}"), backend, "cuda")


@pytest.mark.parametrize("name, direct", [("mpich", False), ("ucc", False), ("aware", True)])
def test_only_a_gpu_aware_mpi_gets_gpu_memory(gpu, name, direct):
    gpu.program(f"{TORCH}show(direct=dist.group.WORLD._ops._memory.stage(torch.ones(1, device='cuda')).is_cuda)")
    assert launch(gpu, name, "--backend mpi python p.py").quiet().column("direct") == [direct] * 3


@pytest.mark.parametrize("flags", ["", "--round-robin 2"])
def test_a_barrier_as_the_first_call(gpu, flags):
    """Unless it is told, NCCL guesses the device from the global rank, and warns."""
    gpu.program(f"""{TORCH}
dist.barrier()
pair, on_cpu = dist.new_group([1, 2]), dist.new_group(backend="gloo")
if RANK:
    dist.barrier(pair)
dist.barrier(on_cpu)
{SUM}""")
    result = gpu.run(f"{SRUN} {flags} python p.py").quiet()
    assert result.column("total") == [6] * 3 and result.column("backend") == ["nccl"] * 3


@pytest.mark.parametrize(
    "flags, call, backend",
    [
        ("", "'nccl'", "nccl"),
        ("", "'nccl', device_id=torch.device('cuda', 0)", "nccl"),
        ("--no-dist-init", "'nccl'", "nccl"),
        ("--round-robin 2", "device_id=torch.device('cuda', 0)", "nccl"),
        ("--backend mpi", "'nccl', device_id=torch.device('cuda', 0)", "mpi"),
        ("--backend gloo", "'nccl', device_id=torch.device('cuda', 0)", "gloo"),
    ],
)
def test_the_programs_own_group(gpu, flags, call, backend):
    gpu.program(f"{TORCH}dist.init_process_group({call}){SUM}dist.barrier(dist.new_group(), device_ids=[0])")
    result = gpu.run(f"{SRUN} {flags} python p.py").ok()
    assert result.column("total") == [6] * 3 and result.column("backend") == [backend] * 3


@pytest.mark.parametrize("flags", ["", "--round-robin 2", "--backend mpi"])
def test_fsdp(gpu, flags):
    gpu.program(f"""{TORCH}
from torch.distributed.fsdp import fully_shard
model = torch.nn.Linear(2, 3, bias=False, device="cuda")
fully_shard(model)
model(torch.full((1, 2), RANK + 1.0, device="cuda")).sum().backward()
show(gradient=model.weight.grad.full_tensor().unique().tolist())
""")
    assert gpu.run(f"{SRUN} {flags} python p.py").quiet().column("gradient") == [[2]] * 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers(gpu, method):
    gpu.program(f"""{TORCH}
if __name__ == "__main__":
    workers = dict(num_workers=2, pin_memory=True, multiprocessing_context="{method}")
    for batch in torch.utils.data.DataLoader(range(2), **workers):
        batch = batch.cuda()
        dist.all_reduce(batch)
    show(total=batch.item())
""")
    assert gpu.run(f"{SRUN} python p.py").quiet().column("total") == [3] * 3


def test_no_dist_init_leaves_cuda_alone(gpu):
    gpu.program("show(driver='libcuda.so' in open('/proc/self/maps').read())")
    assert gpu.run("trampoline --no-dist-init python p.py").quiet().column("driver") == [False]


@pytest.mark.parametrize(
    "rest", ["python p.py", f"python {TRAIN}", "python p.py nccl", "--backend nccl python p.py", "check"]
)
def test_two_ranks_on_one_gpu(gpu, rest):
    gpu.program(f"{TORCH}if sys.argv[1:]: dist.init_process_group(sys.argv[1]){SUM}")
    result = gpu.run(f"srun -N2 -n3 trampoline {rest}").refused("same GPU", "n01")
    assert "Duplicate GPU" not in result.err


@pytest.mark.parametrize("late", [True, False])
def test_an_allocator_setting_in_the_program(gpu, late):
    """The wrapper can apply only a constant in time."""
    gpu.program(f"""
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"{".strip()" * late}
{TORCH}one = torch.ones(1, device="cuda")
show(kept=torch.cuda.memory_snapshot()[0]["is_expandable"])
""")
    result = gpu.run("trampoline python p.py").ok()
    assert result.column("kept") == [not late] and ("PYTORCH_CUDA_ALLOC_CONF" in result.said) == late


def test_a_node_without_a_gpu(gpu):
    gpu.program(f"{TORCH}dist.barrier()")
    start = "srun -N2 -n2 sh -c '[ $SLURM_PROCID = 0 ] || export CUDA_VISIBLE_DEVICES=; exec trampoline python p.py'"
    gpu.run(start).refused("same kind of device")


def test_a_program_that_shares_a_gpu_over_its_own_gloo(gpu):
    gpu.program(f"{TORCH}dist.init_process_group('gloo'){SUM}")
    assert gpu.run("srun -N2 -n3 trampoline python p.py").quiet().column("total") == [6] * 3


def test_virtual_local_rank(gpu):
    gpu.program(f"{TORCH}torch.cuda.set_device(int(os.environ['LOCAL_RANK'])){SUM}")
    result = gpu.run("srun -N1 -n2 trampoline --backend gloo --virtual-local-rank python p.py")
    assert result.quiet().column("total") == [3, 3]


def test_bind_gpu(gpu):
    gpu.program("show(cpus=sorted(os.sched_getaffinity(0)))")
    first, second = gpu.run("srun -N1 -n2 trampoline --backend gloo --bind gpu python p.py").quiet().column("cpus")
    assert first and second and not set(first) & set(second)


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_while_the_others_wait_in_nccl(gpu, kind, culprit):
    fault, status, detail = FAULTS[kind]
    reduce = "dist.all_reduce(one); torch.cuda.synchronize()"
    gpu.program(failing(culprit, fault, reduce, f"{TORCH.strip()}; one = torch.ones(1, device='cuda'); {reduce}"))
    result = gpu.run(f"{SRUN} --grace 3 python p.py")
    assert re.findall(r"rank (\d) on \w+ failed first", result.said) == [str(culprit)], result.err
    assert result.status == status and detail in result.said, result.err
    assert all(f"unflushed {rank}" in result.out for rank in range(3) if rank != culprit)


@pytest.mark.parametrize("early", [0, 2])
def test_a_rank_ends_well_and_early(gpu, early):
    gpu.program(f"{TORCH}{SUM}time.sleep(6 * (RANK != {early}))")
    result = gpu.run(f"{SRUN} --grace 0 python p.py").quiet()
    assert len(result.rows) == 3


def test_a_collective_that_times_out(gpu):
    gpu.program(f"{TORCH}{SUM}if RANK == 1: time.sleep(600){SUM}")
    result = gpu.run(f"{SRUN} --timeout 10 --grace 0 python p.py", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="500")
    assert result.status and "rank 1 on n02 never came" in result.said and "Timeout(ms)=10000" in result.err, result.err


@pytest.mark.parametrize("start, ranks", [("-N3 -n3 trampoline", 3), ("-N1 -n1 trampoline --backend gloo", 2)])
def test_forked_ranks_restart(gpu, start, ranks):
    gpu.program(f"""{TORCH}
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and RANK == 1:
    torch.ones(1, device="cuda").item()
    sys.exit(3)
dist.all_reduce(total := torch.ones(1, device="cuda"))
show(total=total.item(), drawn=torch.rand(1, device="cuda").item())
""")
    nproc = "gpu" if ranks == 3 else 2
    result = gpu.run(f"srun {start} --nproc-per-node {nproc} --preload --max-restarts 1 --grace 0 p.py").ok()
    assert result.column("total") == [ranks] * ranks and len(set(result.column("drawn"))) == ranks
    assert "not safe" not in result.said


def test_status_shows_who_waits_in_nccl(gpu):
    gpu.program(f"{TORCH}{SUM}mark(f'up{{RANK}}')\nif RANK == 1: wait_for('go'){SUM}")
    ask = "wait_for up0 up1 up2; sleep 1; trampoline status --json >json"
    gpu.run(f"{SRUN} python p.py & {ask}; touch go; wait $!").quiet()
    assert [rank["collectives_entered"] for rank in gpu.report("json")["ranks"]] == [2, 1, 2]


@pytest.mark.parametrize("flags", ["", "--round-robin 2"])
def test_calls_that_never_complete_are_a_stall(gpu, flags):
    gpu.program(f"""{TORCH}{SUM}{SUM}
def load_batch():
    time.sleep(600)
while True:
    load_batch() if RANK == 1 else dist.all_reduce(total)
    time.sleep(0.5)
""")
    result = gpu.run(f"{SRUN} {flags} --stall-timeout 10 --grace 0 python p.py")
    assert result.status == 124 and "rank 1 is in load_batch" in result.said, result.err


@pytest.mark.parametrize("step", ["dist.all_reduce(total)", "dist.recv(total, 0) if RANK else dist.send(total, 1)"])
def test_a_slow_job_is_no_stall(gpu, step):
    gpu.program(f"{TORCH}{SUM}for _ in range(16):\n    time.sleep(1)\n    {step}")
    result = gpu.run("srun -N2 -n2 trampoline --stall-timeout 8 --grace 0 python p.py").ok()
    assert len(result.rows) == 2 and not result.said


def test_check(gpu):
    (report,) = gpu.run(f"{SRUN} check --json").quiet().rows
    assert report["ok"] and report["backend"] == "nccl"
    assert [node["gpus"] for node in report["nodes"]] == [[torch.cuda.get_device_name(0)]] * 3


@pytest.mark.parametrize("flags", ["", "--z 0 --round-robin 2", "--compare nccl,mpi"])
def test_bench(gpu, flags):
    collectives = "all_reduce,reduce,broadcast,all_gather,reduce_scatter,all_to_all,pt2pt"
    result = gpu.run(f"{SRUN} bench --collective {collectives} --b 1K --e 1K --w 1 --n 2 --c 1 --json {flags}")
    rows = result.ok().rows
    assert all("unbatched P2P" in line for line in result.err.splitlines()), result.err  # torch's remark on pt2pt
    assert len(rows) == 7 * (1 + ("compare" in flags)) and {row["device"] for row in rows} == {"cuda"}
