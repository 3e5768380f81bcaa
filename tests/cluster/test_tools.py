"""`trampoline check` and `trampoline bench`."""

import pytest
from harness import library

SRUN = "srun -N2 -n3 --mpi=pmi2"
COLLECTIVES = ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "pt2pt"]


def test_check_merges_equal_nodes(cluster):
    lines = cluster.run("srun -N3 -n3 --mpi=pmi2 trampoline check").quiet().out.splitlines()
    assert lines[0].split() == ["nodes", "ranks", "addresses", "interface", "cpus", "gpus", "torch", "mpi", "libmpi"]
    assert lines[1].split()[:4] == ["n[01-03]", "0-2", "10.77.0.[11-13]", "eth0"]
    assert "MPICH 5" in lines[1] and "/lib/libmpi.so" in lines[1]
    assert lines[2:] == ["ok: all_reduce over gloo is right on 3 ranks (slurm)"]


@pytest.mark.parametrize("flags, backend", [("--backend mpi", "mpi"), ("--no-dist-init", "gloo")])
@pytest.mark.sample(1)
def test_check_as_json(cluster, flags, backend):
    (report,) = cluster.run(f"{SRUN} trampoline {flags} check --json").quiet().rows
    assert report["ok"] and report["backend"] == backend
    assert [(node["host"], node["ranks"]) for node in report["nodes"]] == [("n01", [0, 1]), ("n02", [2])]


def test_check_warns_of_what_a_torch_job_survives(cluster):
    mpi = library("openmpi5").env["MPI4PY_LIBMPI"]
    out = cluster.run(f"srun -Q -n1 trampoline check : -n1 env MPI4PY_LIBMPI={mpi} trampoline check").ok().out
    assert "mpi builds differ" in out and "fix: srun --mpi=pmi2" in out and "fix: srun --mpi=pmix" in out


@pytest.mark.parametrize(
    "command, words",
    [
        ("srun -N2 -n2 trampoline check --mpi-init", "--mpi=pmi2"),
        ("MASTER_ADDR=n03 srun -N2 -n2 trampoline check", "MASTER_ADDR"),
        ("srun -N2 -n2 trampoline check --backend nccl", "not available"),
        ("srun -N2 -n2 trampoline check --python /usr/bin/python3", "needs torch"),
        ("GLOO_SOCKET_IFNAME=docker0 srun -N2 -n2 trampoline check --timeout 5", "--interface"),
        ("srun -N2 -n2 trampoline check --interface docker0 --init-timeout 10", "fix"),
    ],
)
@pytest.mark.sample(3)
def test_check_on_a_broken_set_up(cluster, command, words):
    result = cluster.run(f"{command} --json", DEAD_NIC="1", CUDA_VISIBLE_DEVICES="")
    (report,) = result.refused(words).rows
    assert not report["ok"] and report["problems"][0]["fatal"] and report["problems"][0]["fix"]


WRONG_SUMS = """
    import torch.distributed as dist
    real = dist.all_reduce
    dist.all_reduce = lambda tensor, **more: (real(tensor, **more), tensor.add_(dist.get_rank() == 2))[0]
"""


@pytest.mark.full
def test_wrong_values_are_found(cluster):
    cluster.write("faulty.py", WRONG_SUMS)
    result = cluster.run(f"{SRUN} trampoline check --import faulty", PYTHONPATH=".")
    assert result.status == 1 and "error: all_reduce gave 7 instead of 6 on rank 2 on n02" in result.out
    result = cluster.run(f"{SRUN} trampoline bench --import faulty --c 1 --e 8", PYTHONPATH=".")
    assert result.status == 1 and "the values are wrong" in result.said


@pytest.mark.parametrize("blocking", [0, 1])
@pytest.mark.full
def test_bench_every_collective(cluster, blocking):
    flags = f"--collective {','.join(COLLECTIVES)} --b 24 --e 6K --f 16 --w 1 --n 2 --z {blocking} --c 1"
    command = (
        f"{SRUN} trampoline bench {flags} --data-types 'float32, bfloat16' --compare gloo,mpi --json --plot out.png"
    )
    rows = cluster.run(command, 240).ok().rows
    assert [(row["collective"], row["dtype"], row["bytes"], row["backend"]) for row in rows] == [
        (collective, dtype, size, backend)
        for collective in COLLECTIVES
        for dtype in ("float32", "bfloat16")
        for size in (24, 384, 6144)
        for backend in ("gloo", "mpi")
    ]
    factors = dict(zip(COLLECTIVES, [4 / 3, 1, 1, 2 / 3, 2 / 3, 2 / 3, 1], strict=True))
    for row in rows:
        assert row["algbw_gbs"] == pytest.approx(row["bytes"] / (row["p50_us"] / 1e6) / 1e9)
        assert row["busbw_gbs"] == pytest.approx(row["algbw_gbs"] * factors[row["collective"]])
    assert (cluster.directory / "out.png").read_bytes().startswith(b"\x89PNG")


def test_bench_table(cluster):
    command = (
        f"{SRUN} trampoline bench --backend mpi --collective All-Gather --begin-size 1 --end-size 64 --num-iters 2"
    )
    head, *rows = cluster.run(command).quiet().out.splitlines()
    assert "p95 us" in head and all(" on n0" in row for row in rows)
    assert [row.split()[:4] for row in rows] == [["all_gather", "mpi", "float32", size] for size in ("12", "24", "60")]
