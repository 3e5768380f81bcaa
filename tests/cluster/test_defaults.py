"""Files of defaults on nodes that differ, and in Slurm's partitions."""

import pytest
from harness import ALL_REDUCE, LIBRARIES, TRAIN, library

IB_ON_N01 = "ip -n n01 link add ib0 up type veth peer name ib0-peer; ip -n n01 address add 10.77.0.111/32 dev ib0\n"


def test_the_sites_file_and_its_partitions(cluster):
    """Each task gets an /etc of its own, so the machine's stays as it is."""
    cluster.write("trampoline.toml", "[env]\nWHERE = 'site'\n[partition.gpu.env]\nWHERE = 'gpu'")
    cluster.write("task.sh", "mount -t tmpfs none /etc; cp trampoline.toml /etc; exec trampoline printenv WHERE")
    result = cluster.run("""
        scontrol create PartitionName=gpu Nodes=n03
        for partition in all gpu; do srun -p $partition unshare --mount sh task.sh; done
    """)
    assert result.quiet().out == "site\ngpu\n"


def test_each_node_takes_the_first_interface_that_it_has(cluster):
    cluster.write(".config/trampoline.toml", "interface = ['ib0', 'eth0']")
    dry_run = "srun -N2 -n2 trampoline --dry-run true"
    result = cluster.run(f"{IB_ON_N01}{dry_run}; ip -n n01 link set ib0-peer up; sleep 1.5; {dry_run}").quiet()
    assert result.variable("GLOO_SOCKET_IFNAME") == ["eth0", "ib0", "eth0", "eth0"]  # its link was down at first
    assert result.variable("NCCL_SOCKET_IFNAME") == ["=eth0", "=ib0", "=eth0", "=eth0"]


@pytest.mark.parametrize("how", ["file", "variable"])
def test_a_list_of_interfaces_gives_way_to_the_user(cluster, how):
    cluster.program(ALL_REDUCE)
    variables = {"TRAMPOLINE_INTERFACE": "ib0,eth0"} if how == "variable" else {}
    cluster.write(".config/trampoline.toml", "interface = ['ib0', 'eth0']" if how == "file" else "")
    result = cluster.run("srun -N2 -n2 trampoline p.py", NCCL_SOCKET_IFNAME="^docker", DEAD_NIC="1", **variables)
    assert result.quiet().column("total") == [3, 3] and result.variable("NCCL_SOCKET_IFNAME") == ["^docker"] * 2


@pytest.mark.parametrize("launcher", ["srun", "steps", *LIBRARIES])
def test_a_long_dry_run_keeps_its_lines_whole(cluster, launcher):
    cluster.write(".config/trampoline.toml", "[env]\n" + "".join(f"NCCL_{n} = '{'x' * 50}'\n" for n in range(200)))
    dry_run = "trampoline --dry-run --nproc-per-node 8"
    step = f"srun -N1 -n1 -r$node {dry_run} --nnodes 3 --node-rank $node --master-addr n01 true"
    cluster.write("job.sh", f"for node in 0 1 2; do {step} & done; wait")
    mpi = library(launcher if launcher in LIBRARIES else "mpich")
    lines = {"srun": f"srun -N3 {dry_run} true", "steps": "salloc -Q -N3 bash job.sh"}
    line = lines.get(launcher, f"{mpi.over_rsh} {dry_run} true")
    result = cluster.run(f"set -o pipefail; {line} | cat", **mpi.env).ok()
    assert result.column("rank") == list(range(24))
    if launcher != "steps":  # each of those warns that other launches must bring the other nodes
        result.quiet()


def test_defaults_for_requeues_hold_in_a_batch_job_alone(cluster, check_weights):
    cluster.write(".config/trampoline.toml", "max-requeues = 2\nsave-signal = 'USR1@1m'")
    line = f"srun -N2 -n2 trampoline {TRAIN} --save weights.pt"
    check_weights(cluster, cluster.run(line).quiet().out, 2)
    result = cluster.run("sbatch -Q -W -N2 -o out --wrap 'srun trampoline --dry-run python'; cat out").quiet()
    assert [row["options"]["max-requeues"]["applies"] for row in result.rows] == [True, True]
