"""Training, and each backend, on GPUs. On a real one, the computed values are checked too."""

import pytest
from harness import GPU_SUM, HAS_REAL_GPU, TORCH, TRAIN, check_as_under_torchrun, platform

PMI = "--mpi=pmi2"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--round-robin 2",
        *(f"--backend {one}" for one in ("gloo", "cpu:gloo,cuda:nccl", "cpu:mpi,cuda:nccl", "mpi")),
    ],
)
@pytest.mark.sample(1)
def test_training(gpu, check_weights, flags):
    output = gpu.run(f"{gpu.start(3, PMI)} {flags} python {TRAIN} --save weights.pt").quiet().out
    assert output.count("ranks 3") == 6
    if HAS_REAL_GPU:
        check_weights(gpu, output, 3)


@pytest.mark.sample(1)
def test_a_program_sees_what_it_sees_under_torchrun(gpus):
    assert [row["contexts"] for row in check_as_under_torchrun(gpus, "nccl")] == [[0], [1]]


@pytest.mark.parametrize("flags", ["", "--round-robin 2"])
@pytest.mark.sample(1)
def test_a_barrier_as_the_first_call(gpu, flags):
    """Unless it is told, NCCL guesses the device from the global rank, and warns."""
    gpu.program(f"""{TORCH}
dist.barrier()
pair, on_cpu = dist.new_group([1, 2]), dist.new_group(backend="gloo")
if RANK:
    dist.barrier(pair)
dist.barrier(on_cpu)
{GPU_SUM}""")
    result = gpu.run(f"{gpu.start(3, PMI)} {flags} python p.py").quiet()
    assert result.column("total") == [6] * 3 and result.column("backend") == ["nccl"] * 3


@pytest.mark.parametrize(
    "flags, call, backend",
    [
        ("", "'nccl'", "nccl"),
        ("--no-dist-init", "'nccl'", "nccl"),
        ("--round-robin 2", "device_id=torch.device('cuda', 0)", "nccl"),
        ("--backend mpi", "'nccl', device_id=torch.device('cuda', 0)", "mpi"),
        ("--backend gloo", "'nccl', device_id=torch.device('cuda', 0)", "gloo"),
    ],
)
@pytest.mark.sample(2)
def test_the_programs_own_group(gpu, flags, call, backend):
    gpu.program(f"{TORCH}dist.init_process_group({call}){GPU_SUM}dist.barrier(dist.new_group(), device_ids=[0])")
    result = gpu.run(f"{gpu.start(3, PMI)} {flags} python p.py").ok()
    assert result.column("total") == [6] * 3 and result.column("backend") == [backend] * 3


@pytest.mark.parametrize(
    "version, start, first_use",
    [
        ("2.13", "-N2 -n4 trampoline -- python", ""),
        ("2.13", "-N2 -n2 trampoline --nproc-per-node 2", ""),
        ("2.13", "-N2 -n2 trampoline --nproc-per-node 2", "dist.barrier()"),
        ("", "-N2 -n2 trampoline --nproc-per-node 2", ""),
    ],
)
@pytest.mark.sample(1)
def test_a_mesh_of_two_dimensions(gpus, version, start, first_use):
    """With a first use, the program's group replaces the wrapper's."""
    gpus.program(f"""{TORCH}
assert torch.__version__.startswith("{version}")
{first_use}
dist.init_process_group("nccl", device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("data", "tensor"))
totals = [torch.tensor([RANK], device="cuda") for _ in range(2)]
for total, name in zip(totals, mesh.mesh_dim_names):
    dist.all_reduce(total, group=mesh.get_group(name))
show(totals=[total.item() for total in totals])
dist.destroy_process_group()
""")
    variables = {"PYTHONPATH": str(platform("cuda-2.13"))} if version else {}
    result = gpus.run(f"srun {start} p.py", 240, **variables).quiet()
    assert result.column("totals") == [[2, 1], [4, 1], [2, 5], [4, 5]]


@pytest.mark.parametrize("flags", ["", "--round-robin 2", "--backend mpi"])
@pytest.mark.sample(1)
def test_fsdp(gpu, flags):
    gpu.program(f"""{TORCH}
from torch.distributed.fsdp import fully_shard
model = torch.nn.Linear(2, 3, bias=False, device="cuda")
fully_shard(model)
model(torch.full((1, 2), RANK + 1.0, device="cuda")).sum().backward()
show(shard=model.weight.grad.to_local().shape, gradient=model.weight.grad.full_tensor().tolist())
""")
    result = gpu.run(f"{gpu.start(3, PMI)} {flags} python p.py").quiet()
    assert result.column("shard") == [[1, 2]] * 3
    if HAS_REAL_GPU:
        assert result.column("gradient") == [[[2, 2]] * 3] * 3


def test_loader_workers(gpu):
    gpu.program(f"""{TORCH}
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        workers = dict(num_workers=1, pin_memory=True, multiprocessing_context=method)
        for batch in torch.utils.data.DataLoader(range(2), **workers):
            batch = batch.cuda()
            dist.all_reduce(batch)
        show(total=batch.item())
""")
    assert gpu.run(f"{gpu.start(3, PMI)} python p.py", 180).quiet().column("total") == [3] * 6


def test_check(gpu):
    (report,) = gpu.run(f"{gpu.start(3, PMI)} check --json").quiet().rows
    assert report["ok"] and report["backend"] == "nccl"
    assert [len(node["gpus"]) for node in report["nodes"]] == [1] * (gpu.nodes or 1)


@pytest.mark.parametrize("flags", ["", "--z 0 --round-robin 2", "--compare nccl,mpi"])
@pytest.mark.sample(1)
def test_bench(gpu, flags):
    collectives = "all_reduce,reduce,broadcast,all_gather,reduce_scatter,all_to_all,pt2pt"
    sizes = f"--b 1K --e 1K --w 1 --n 2 --c {int(HAS_REAL_GPU)}"
    result = gpu.run(f"{gpu.start(3, PMI)} bench --collective {collectives} {sizes} --json {flags}")
    rows = result.ok().rows
    assert all("unbatched P2P" in line for line in result.err.splitlines()), result.err  # torch's remark on pt2pt
    assert len(rows) == 7 * (1 + ("compare" in flags)) and {row["device"] for row in rows} == {"cuda"}
