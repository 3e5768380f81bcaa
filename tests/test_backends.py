"""Every backend by one flag."""

import pytest
from harness import ALL_REDUCE, SRUN_MPI, TORCH, check_conformance, library


def srun(cluster, name, rest, **variables):
    return cluster.run(f"srun -N2 -n3 --mpi={SRUN_MPI[name]} trampoline {rest}", 120, **library(name).env, **variables)


@pytest.mark.parametrize(
    "name, backend, more",
    [
        ("mpich", "gloo", ""),
        ("openmpi5", "gloo", "--round-robin 3"),
        ("mpich", "mpi", ""),
        ("openmpi4", "mpi", ""),
        ("openmpi5", "mpi", ""),
        ("openmpi5", "mpi", "--round-robin 2"),
        ("ucc", "ucc", ""),
    ],
)
def test_conformance(cluster, name, backend, more):
    check_conformance(lambda command: srun(cluster, name, f"--backend {backend} {more} -- {command}"), backend, "cpu")


@pytest.mark.parametrize("name", ["openmpi4", "mpich"])
def test_over_2_gib(job, name):
    job.program(f"""{TORCH}
import warnings; warnings.simplefilter("ignore", FutureWarning)
size = (1 << 31) + 6
def holds(tensor, value):
    return tensor.min().item() == tensor.max().item() == value
big = torch.full((size,), RANK + 1, dtype=torch.int8)
dist.all_reduce(big)
assert holds(big, 3)
dist.broadcast(big.fill_(RANK), 1)
assert holds(big, 1)
dist.recv(big, 0) if RANK else dist.send(big.fill_(9), 1)
assert holds(big, 9)
half = torch.full((size // 2,), RANK + 4, dtype=torch.int8)
dist.all_gather_into_tensor(big, half)
assert holds(big[: size // 2], 4) and holds(big[size // 2 :], 5)
dist.reduce_scatter_tensor(half, big)
assert holds(half, 8 + 2 * RANK)
other = torch.empty_like(big)
dist.all_to_all_single(other, big)
show(right=holds(other, 4 + RANK))
""")
    mpi = library(name)
    result = job.run(f"{mpi.mpirun} -n 2 trampoline --backend mpi -- python p.py", 400, **mpi.env)
    assert result.quiet().column("right") == [True, True]


def test_the_mpi_backend_has_a_timeout(cluster):
    cluster.program(f"{TORCH}time.sleep(100) if RANK else dist.barrier()")
    srun(cluster, "mpich", "--backend mpi --timeout 2 --grace 0 python p.py").refused("rank 0", "within 2 s")


@pytest.mark.parametrize("backend", ["ucc", "mpi"])
def test_uccs_own_trace(cluster, backend):
    cluster.program(ALL_REDUCE)
    trace = {"UCC_COLL_TRACE": "info", "UCC_LOG_FILE": "ucc.%p.log"}
    assert srun(cluster, "ucc", f"--backend {backend} python p.py", **trace).ok().column("total") == [6] * 3
    logs = "".join(path.read_text() for path in cluster.folder.glob("ucc.*.log"))
    assert any("Allreduce" in line and "int64" in line for line in logs.splitlines()) == (backend == "ucc")


@pytest.mark.parametrize(
    "name, variables",
    [("mpich", {}), ("openmpi5", {}), ("ucc", {"OMPI_MCA_coll": "^ucc"}), ("ucc", {"OMPI_MCA_coll_ucc_enable": "0"})],
)
def test_ucc_never_falls_back(cluster, name, variables):
    cluster.program("show()")
    assert srun(cluster, name, "--backend ucc python p.py", **variables).refused("UCC").rows == []


def test_ucc_that_fails_to_start(cluster):
    cluster.program("show()")
    assert srun(cluster, "ucc", "--backend ucc python p.py", UCC_TLS="self").refused("UCC failed").rows == []


@pytest.mark.parametrize(
    "name, backend, flags", [("mpich", "mpi", ""), ("openmpi5", "mpi", "--no-dist-init"), ("ucc", "ucc", "")]
)
def test_own_store_on_master_port(cluster, name, backend, flags):
    """In the manner of PARAM-Comms."""
    cluster.program(f"""{TORCH}
size = int(os.environ["WORLD_SIZE"])
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), size, RANK == 0)
dist.init_process_group("{backend}", store=store, rank=RANK, world_size=size)
dist.barrier(dist.new_group(range(size), backend="{backend}"))
{ALL_REDUCE}""")
    result = srun(cluster, name, f"{flags} python p.py").quiet()
    assert result.column("total") == [6] * 3 and result.column("backend") == [backend] * 3


@pytest.mark.parametrize("name, backend", [("mpich", "mpi"), ("ucc", "ucc")])
def test_a_subgroup_beside_gloo(cluster, name, backend):
    cluster.program(f"""{TORCH}
group, total = dist.new_group([0, 2], backend="{backend}"), torch.tensor([RANK + 1])
if RANK != 1:
    dist.all_reduce(total, group=group)
    show(total=total.item(), backends=[dist.get_backend(), dist.get_backend(group)])
""")
    result = srun(cluster, name, "python p.py").quiet()
    assert result.column("total") == [4, 4] and result.column("backends") == [["gloo", backend]] * 2


def test_mpi_with_zeros_for_rank_and_size(job):
    job.program(f"{TORCH}dist.init_process_group('mpi', rank=0, world_size=0){ALL_REDUCE}")
    assert job.run("mpiexec -n 2 trampoline python p.py").quiet().column("total") == [3, 3]


def test_round_robin_takes_turns(job):
    job.program(f"""{TORCH}
for _ in range(7):
    dist.all_reduce(torch.ones(1))
show(counts=[member._get_sequence_number_for_group() for member in dist.group.WORLD.members])
""")
    for counts in job.run("mpiexec -n 2 trampoline --round-robin 3 python p.py").quiet().column("counts"):
        assert len(counts) == 3 and counts[0] - 1 == counts[1] == counts[2]


def plugin(name):
    """A module that registers a backend which, like smddp, can be started only once."""
    return f"""
        import torch.distributed as dist
        made = []
        def create(store, rank, size, timeout):
            assert not made and not dist.is_initialized()
            made.append(dist.ProcessGroupGloo(store, rank, size, timeout))
            return made[0]
        dist.Backend.register_backend("{name}", create, devices=["cpu"])
    """


SMDDP = "smdistributed/dataparallel/torch/torch_smddp.py"


@pytest.mark.parametrize(
    "module, backend, flags, asks",
    [
        ("vendor.py", "vendor", "--import json --import vendor --backend vendor", False),
        ("vendor.py", "vendor", "--import vendor --no-dist-init", True),
        ("oneccl_bindings_for_pytorch.py", "ccl", "--backend ccl", False),
        ("torch_ucc.py", "ucc", "--backend ucc", False),
        (SMDDP, "smddp", "--backend smddp", True),
        (SMDDP, "smddp", "", True),
    ],
)
def test_backends_that_register_on_import(cluster, module, backend, flags, asks):
    cluster.write(module, plugin(backend))
    cluster.program(TORCH + f"dist.init_process_group('{backend}')" * asks + ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 trampoline {flags} -- python p.py").quiet()
    assert result.column("total") == [3, 3] and result.column("backend") == [backend] * 2


def test_smddp_is_the_default_under_its_launcher(job):
    job.write(SMDDP, plugin("smddp"))
    job.program(ALL_REDUCE)
    marker = {"SMDATAPARALLEL_USE_SINGLENODE": "1"}
    assert job.run("mpiexec -n 2 trampoline python p.py", **marker).quiet().column("backend") == ["smddp"] * 2
    job.run("trampoline --round-robin 2 python p.py", **marker).refused("no second group")


@pytest.mark.parametrize(
    "use, works",
    [
        ("dist.init_process_group('gloo'); dist.barrier()", True),
        ("dist.barrier(dist.new_group(backend='gloo'))", True),
        ("assert dist.get_rank() == RANK", True),
        ("dist.init_process_group()", False),
        ("dist.barrier()", False),
        ("dist.all_gather_object([None] * 2, RANK)", False),
        ("torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))", False),
    ],
)
def test_ranks_with_different_defaults(cluster, use, works):
    """As when one node lacks a GPU. That stops only a program that uses the default."""
    cluster.write(SMDDP, plugin("smddp"))
    cluster.program(f"{TORCH}{use}; show()")
    marker = "[ $SLURM_PROCID = 0 ] || export SMDATAPARALLEL_USE_SINGLENODE=1"
    result = cluster.run(f"srun -N2 -n2 sh -c '{marker}; exec trampoline python p.py'")
    assert len((result.quiet() if works else result.refused("same kind of device")).rows) == 2 * works


@pytest.mark.parametrize("members", [1, 2])
def test_a_gpu_backends_barrier_is_told_its_device(job, members):
    """One GPU cannot show which device is chosen. So this stand-in has a device 5, and returns no work, as NCCL."""
    job.write(
        "vendor.py",
        """
        import sys, torch, torch.distributed as dist
        from trampoline.boot.backends.base import PythonGroup
        seen = []
        class Group(PythonGroup):
            def barrier(self, opts):
                seen.append(opts.device_ids)
        dist.Backend.register_backend("vendor", lambda _, rank, size, __: Group("vendor", rank, size), devices=["cpu"])
        sys.modules["_trampoline_boot.boot.backends.requests"]._ON_A_GPU += ("vendor",)
        torch.accelerator.current_device_index = lambda: 5
        """,
    )
    job.program(f"""{TORCH}import threading, vendor
dist.barrier()
dist.barrier(device_ids=[3])
thread = threading.Thread(target=dist.barrier)
thread.start(); thread.join()
show(seen=vendor.seen[::{members}])
""")
    result = job.run(f"trampoline --import vendor --backend vendor --round-robin {members} python p.py")
    assert result.quiet().column("seen") == [[[5], [3], []]]


def test_device_map(job):
    job.program(ALL_REDUCE)
    result = job.run("mpiexec -n 2 trampoline --backend 'CPU:gloo, cuda:gloo' python p.py").quiet()
    assert result.column("total") == [3, 3] and result.column("backend") == ["cpu:gloo,cuda:gloo"] * 2
    job.run("trampoline --backend cpu:mpi,cuda:gloo python p.py").refused("device map")


@pytest.mark.parametrize(
    "rest",
    [
        "--backend glue python -c pass",
        "--backend smddp python -c pass",
        "python p.py glue",
        "--backend xccl python p.py",
    ],
)
def test_an_absent_backend(job, rest):
    job.program(f"{TORCH}dist.init_process_group(*sys.argv[1:])")
    job.run(f"mpiexec -n 2 trampoline {rest}").refused("is not available here", "gloo, mpi")


def test_a_program_can_fall_back_from_an_absent_backend(job):
    job.program(f"""{TORCH}
try:
    dist.init_process_group("xccl")
except RuntimeError:
    dist.init_process_group("gloo")
{ALL_REDUCE}""")
    assert job.run("mpiexec -n 2 trampoline python p.py").quiet().column("total") == [3, 3]


def test_a_missing_import(job):
    job.run("trampoline --import absent.module python -c pass").refused("--import absent.module")
