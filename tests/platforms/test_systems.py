"""Containers, other releases of Slurm, Python and torch, Ray with TorchX, and SageMaker's toolkit."""

import pytest
from harness import ALL_REDUCE, BIN, PROGRAMS, ROOT, TRAIN, check_conformance, platform


def test_apptainer(cluster):
    cluster.program(ALL_REDUCE)
    binds = f"-B {BIN.parent},{ROOT},$(python -c 'import sys; print(sys.base_prefix)') --env PREPEND_PATH={BIN}"
    inside = (
        f"srun -N2 -n2 {platform('apptainer')}/bin/apptainer -s exec {binds} {{}} {platform('trixie')} {BIN}/trampoline"
    )
    result = cluster.run(f"{inside.format('')} {BIN}/python p.py", 240, APPTAINER_NO_PRIVS="1")
    assert result.ok().column("total") == [3, 3]
    result = cluster.run(f"{inside.format('--cleanenv')} true", APPTAINER_NO_PRIVS="1")
    assert "world of one" in result.ok().said


@pytest.mark.parametrize(
    "rest", ["trampoline python3", "--mpi=pmix trampoline --backend mpi python3", "trampoline --nproc-per-node 2"]
)
def test_slurm_24_and_debians_torch(cluster, rest):
    """That torch has its own mpi backend, and no libuv."""
    root, here = platform("trixie"), cluster.directory
    cluster.nodes = 0
    cluster.program(ALL_REDUCE)
    cluster.write("bin/trampoline", f'#!/bin/sh\nPYTHONPATH={ROOT} exec python3 -m trampoline "$@"')
    cluster.write(
        "enter.sh",
        f"""
        mount --bind {root} {root}
        for path in /proc /sys /dev {ROOT} {here}; do mkdir -p {root}$path; mount --rbind $path {root}$path; done
        touch {root}/etc/hosts
        exec chroot {root} env -C {here} PATH={here}/bin:/usr/bin:/usr/sbin {ROOT}/slurm/cluster "$@"
        """,
    )
    result = cluster.run(f"unshare --mount sh -e enter.sh srun -N2 -n2 {rest} p.py", 240).ok()
    assert set(result.column("total")) == {10 if "nproc" in rest else 3} and not result.said


@pytest.mark.parametrize("name", ["oldest", "newest"])
def test_other_releases_of_python_and_torch(cluster, check_weights, name):
    prefix = platform(name)
    env = {"PYTHONPATH": str(ROOT)}
    wrapper = f"{prefix}/bin/python -m trampoline"
    for start, ranks in ((f"-n3 {wrapper} {prefix}/bin/python", 3), (f"-n2 {wrapper} --nproc-per-node 2", 4)):
        check_weights(
            cluster, cluster.run(f"srun -N2 {start} {TRAIN} --save weights.pt", 240, **env).quiet().out, ranks
        )
    srun = f"srun -N2 -n3 --mpi=pmi2 {wrapper} --backend mpi {prefix}/bin/"
    check_conformance(lambda command: cluster.run(srun + command, 240, **env), "mpi", "cpu")
    cluster.use("frameworks")
    assert (
        cluster.run(f"{srun.replace('--backend mpi', '')}python p.py by_hand", 240, **env).column("timeout")
        == [7200] * 3
    )


# TorchX's driver makes a master of the first replica that it hears from. Static rendezvous needs that to be replica 0,
# or torchrun hangs before it starts the wrapper. This settles the race, in the driver's process alone.
REPLICA_0_FIRST = """
import sys

if sys.orig_argv[-1] == "ray_driver.py":
    import ray

    def first_wait(tasks, wait=ray.wait):
        ray.wait = wait
        return wait(tasks[:1])[0], tasks[1:]

    ray.wait = first_wait
"""


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_torchx_on_ray(cluster, backend):
    cluster.write("work/p.py", (PROGRAMS / "kit.py").read_text() + ALL_REDUCE)
    if backend == "static":
        cluster.write("work/sitecustomize.py", REPLICA_0_FIRST)
    ray = "ray start --num-cpus 1 --object-store-memory 100000000 --disable-usage-stats"
    own_tmp = "mount -t tmpfs none /dev/shm"  # Ray keeps the node's address in a file there
    component = f"dist.ddp -j 2x1 --cpu 1 --memMB 100 --rdzv_backend {backend} -m trampoline -- -- python p.py"
    result = cluster.run(
        f"""
        export PATH={platform("ray")}/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0 RAY_TMPDIR=/dev/shm
        on n01 {ray} --head --node-ip-address 10.77.0.11 --dashboard-host 10.77.0.11 >&2
        on n02 unshare --mount sh -c '{own_tmp}; {ray} --address 10.77.0.11:6379 --node-ip-address 10.77.0.12' >&2
        cd work
        app=$(on n01 torchx run -s ray -cfg dashboard_address=10.77.0.11:8265,working_dir=. {component})
        timeout 240 on n01 ray job logs --follow --address http://10.77.0.11:8265 ${{app##*:8265-}} >log
        grep -o '{{"rank.*}}' log || cat log >&2
        on n01 ray stop --force >&2  # the cluster's PID namespace holds this test's processes alone
        """,
        400,
    )
    assert result.column("total") == [3, 3] and set(result.column("host")) == {"n01", "n02"}, result.err


@pytest.mark.parametrize("runner", ["Process", "MPI"])
def test_sagemakers_toolkit(cluster, runner):
    """Each host has a home and a directory of its own. For MPI, node-rsh stands in for the toolkit's sshd."""
    entry = "import os, sys\nos.execvp('trampoline', ['trampoline', '--', sys.executable, 'p.py'])"
    cluster.write("code/entry.py", entry)
    cluster.write("code/p.py", (PROGRAMS / "kit.py").read_text() + ALL_REDUCE)
    cluster.use("sagemaker_host")
    hosts = "n01 n02" if runner == "Process" else "n01"
    python = f"{platform('sagemaker')}/bin/python"
    result = cluster.run(f"for host in {hosts}; do on $host {python} p.py {runner} & done; wait", 240)
    assert result.out.count('"total": 3') == 2, result.out + result.err
