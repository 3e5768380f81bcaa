"""What the stand-in cannot show: values that kernels compute, MPI on GPU memory, and the machine's topology."""

import pytest
from harness import HAS_REAL_GPU, TORCH, TRAIN, check_conformance, library

pytestmark = pytest.mark.skipif(not HAS_REAL_GPU, reason="needs an NVIDIA GPU")


def launch(gpu, name, rest):
    """conda-forge's Open MPI is GPU-aware only on request. Then its name here is `aware`, and else `ucc`."""
    if name == "mpich":
        return gpu.run(f"{gpu.start(3, '--mpi=pmi2')} {rest}")
    mpi = library("ucc")
    aware = f"env OMPI_MCA_opal_cuda_support={int(name == 'aware')}"
    return gpu.run(f"{mpi.over_rsh} {aware} trampoline {rest}", **mpi.env)


@pytest.mark.parametrize("name, backend", [("aware", "mpi"), ("ucc", "ucc"), ("aware", "ucc")])
def test_training_over_open_mpi(gpu, check_weights, name, backend):
    check_weights(gpu, launch(gpu, name, f"--backend {backend} python {TRAIN} --save weights.pt").quiet().out, 3)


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


def test_an_allocator_setting_in_the_program(gpu):
    gpu.program(f"""
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True".strip()
{TORCH}one = torch.ones(1, device="cuda")
show(kept=torch.cuda.memory_snapshot()[0]["is_expandable"])
""")
    assert gpu.run("trampoline python p.py").quiet().column("kept") == [True]


def test_bind_gpu(gpu):
    gpu.program("show(cpus=sorted(os.sched_getaffinity(0)))")
    first, second = (
        gpu.run("trampoline --nproc-per-node 2 --backend gloo --bind gpu python p.py").quiet().column("cpus")
    )
    assert first and second and not set(first) & set(second)
