"""Every backend by one flag."""

import pytest
from harness import ALL_REDUCE, SMDDP, SRUN_MPI, TORCH, check_conformance, library, plugin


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
@pytest.mark.sample(1)
def test_conformance(cluster, name, backend, more):
    check_conformance(lambda command: srun(cluster, name, f"--backend {backend} {more} -- {command}"), backend, "cpu")


def test_the_mpi_backend_has_a_timeout(cluster):
    cluster.program(f"{TORCH}meet(); dist.barrier(); time.sleep(100) if RANK else dist.barrier()")
    result = srun(cluster, "mpich", "--backend mpi --timeout 2 --grace 0 python p.py")
    assert result.status == 1 and "ranks 1-2 on n[01-02] never came to barrier" in result.said


@pytest.mark.parametrize("backend", ["ucc", "mpi"])
@pytest.mark.sample(1)
def test_uccs_own_trace(cluster, backend):
    cluster.program(ALL_REDUCE)
    trace = {"UCC_COLL_TRACE": "info", "UCC_LOG_FILE": "ucc.%p.log"}
    assert srun(cluster, "ucc", f"--backend {backend} python p.py", **trace).ok().column("total") == [6] * 3
    logs = "".join(path.read_text() for path in cluster.directory.glob("ucc.*.log"))
    assert any("Allreduce" in line and "int64" in line for line in logs.splitlines()) == (backend == "ucc")


@pytest.mark.parametrize(
    "name, variables",
    [("mpich", {}), ("openmpi5", {}), ("ucc", {"OMPI_MCA_coll": "^ucc"}), ("ucc", {"OMPI_MCA_coll_ucc_enable": "0"})],
)
@pytest.mark.sample(1)
def test_ucc_never_falls_back(cluster, name, variables):
    cluster.program(f"{TORCH}dist.barrier(); show()")
    assert srun(cluster, name, "--backend ucc python p.py", **variables).refused("UCC").rows == []


def test_ucc_that_fails_to_start(cluster):
    cluster.program(f"{TORCH}dist.barrier(); show()")
    assert srun(cluster, "ucc", "--backend ucc python p.py", UCC_TLS="self").refused("UCC failed").rows == []


@pytest.mark.parametrize(
    "name, backend, flags", [("mpich", "mpi", ""), ("openmpi5", "mpi", "--no-dist-init"), ("ucc", "ucc", "")]
)
@pytest.mark.full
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
@pytest.mark.sample(1)
def test_a_subgroup_beside_gloo(cluster, name, backend):
    cluster.program(f"""{TORCH}
group, total = dist.new_group([0, 2], backend="{backend}"), torch.tensor([RANK + 1])
if RANK != 1:
    dist.all_reduce(total, group=group)
    show(total=total.item(), backends=[dist.get_backend(), dist.get_backend(group)])
""")
    result = srun(cluster, name, "python p.py").quiet()
    assert result.column("total") == [4, 4] and result.column("backends") == [["gloo", backend]] * 2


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
@pytest.mark.sample(2)
def test_backends_that_register_on_import(cluster, module, backend, flags, asks):
    cluster.write(module, plugin(backend))
    cluster.program(TORCH + f"dist.init_process_group('{backend}')" * asks + ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 trampoline {flags} -- python p.py").quiet()
    assert result.column("total") == [3, 3] and result.column("backend") == [backend] * 2


@pytest.mark.parametrize(
    "use, works",
    [
        ("dist.init_process_group('gloo'); dist.barrier()", True),
        ("dist.barrier(dist.new_group(backend='gloo'))", True),
        ("assert dist.get_rank() == RANK", True),
        ("dist.init_process_group()", True),
        ("dist.barrier()", False),
        ("dist.all_gather_object([None] * 2, RANK)", False),
        ("torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))", False),
    ],
)
@pytest.mark.sample(1)
def test_ranks_with_different_defaults(cluster, use, works):
    """As when one node lacks a GPU. That stops only a program that uses the default."""
    cluster.write(SMDDP, plugin("smddp"))
    cluster.program(f"{TORCH}{use}; show()")
    marker = "[ $SLURM_PROCID = 0 ] || export SMDATAPARALLEL_USE_SINGLENODE=1"
    result = cluster.run(f"srun -N2 -n2 sh -c '{marker}; exec trampoline python p.py'")
    assert len((result.quiet() if works else result.refused("same kind of device")).rows) == 2 * works
