"""Awkward networks, taken ports, and unauthenticated connections."""

import pytest
from harness import ALL_REDUCE, BARE, library

RUN = "trampoline -- python p.py"

# Prints the ports at which the next step's coordinator will be, by the wrapper's own rule.
PORTS = """
from _hpc_trampoline.launchers.identity import Identity
from _hpc_trampoline.options import Options
from _hpc_trampoline.rendezvous.endpoint import locate
ports = locate(Identity("slurm", "n01", 0, 2, key="1 0 ", is_hpc=True), Options(), None, []).ports
"""


@pytest.mark.parametrize("fault", ["LOOPBACK_HOSTNAME", "DEAD_NIC", "UNLISTED_NODES"])
@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
@pytest.mark.sample(3)
def test_two_nodes_train(cluster, fault, launcher):
    cluster.program(ALL_REDUCE)
    start = "srun -N2 -n3" if launcher == "srun" else library("mpich").over_rsh
    # MPI's own choice of network is not under test.
    result = cluster.run(f"{start} trampoline --no-mpi-init -- python p.py", **{fault: "1"})
    assert result.quiet().column("total") == [6] * 3
    assert result.variable("GLOO_SOCKET_IFNAME") == ["eth0"] * 3


def test_interface(cluster):
    cluster.program(ALL_REDUCE)
    result = cluster.run("srun -N2 -n2 trampoline --interface eth0 -- python p.py", DEAD_NIC="1").quiet()
    assert result.variable("NCCL_SOCKET_IFNAME") == ["=eth0"] * 2
    cluster.run("srun -N2 -n4 trampoline --interface ib0 -- true").refused("no interface 'ib0'", "lo, eth0", status=2)


def test_the_users_gloo_interface_is_kept(cluster):
    result = cluster.run("srun -N2 -n2 trampoline --dry-run true", GLOO_SOCKET_IFNAME="ib0")
    assert result.quiet().variable("GLOO_SOCKET_IFNAME") == ["ib0"] * 2


def test_four_steps_at_once(cluster):
    cluster.program("""
        import torch, torch.distributed as dist
        step = torch.tensor([int(sys.argv[1])])
        dist.all_reduce(step)
        show(total=step.item())
    """)
    cluster.write("steps.sh", f"for step in 1 10 100 1000; do srun --overlap {RUN} $step & done; wait")
    result = cluster.run("salloc -Q -N2 -n2 bash steps.sh", timeout=240).quiet()
    assert sorted(result.column("total")) == [2, 2, 20, 20, 200, 200, 2000, 2000]


def test_other_programs_on_the_first_ports(cluster):
    cluster.is_shared = False
    cluster.program(f"""{PORTS}
import socket
silent, rude, foreign = (socket.create_server(("", port)) for port in ports[:3])
mark("listening")
while True:
    rude.accept()[0].sendall(b"SSH-2.0-OpenSSH\\r\\n")
    foreign.accept()[0].sendall(b'{{"type": "hub", "greeting": "another job"}}\\n')
""")
    result = cluster.run("""
        on n01 python p.py & squatter=$!
        wait_for listening
        srun -N2 -n3 trampoline --dry-run true; status=$?
        kill $squatter; exit $status
    """)
    assert result.quiet().variable("RANK") == ["0", "1", "2"]


def test_unauthenticated_connections(cluster):
    """They come while the coordinator waits for rank 1, and stay connected until the job is over."""
    cluster.is_shared = False
    cluster.write(
        "others.py",
        f"""{PORTS}
import contextlib, json, socket
from kit import *
def call():
    while True:
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("n01", ports[0]))
        time.sleep(0.02)
hello = {{"type": "JoinRequest", "rank": 1, "size": 2, "node": "n03"}}
held = [call() for _ in range(600)]
for text in (os.urandom(5000), b"x" * 10_000_000, b"[" * 20000 + b"\\n", b"7\\n", json.dumps(hello).encode() + b"\\n"):
    held.append(call())
    with contextlib.suppress(OSError):
        held[-1].sendall(text)
mark("visited")
wait_for("over")
""",
    )
    cluster.program("show(node=os.environ['SLURMD_NODENAME'])")
    cluster.write(
        "rank.sh",
        f"""
        ulimit -n 256
        if [ $SLURM_PROCID = 1 ]; then until [ -e visited ]; do sleep 0.02; done; fi
        exec {BARE} -- python p.py
        """,
    )
    result = cluster.run("on n03 python others.py & srun -N2 -n2 sh rank.sh; status=$?; touch over; wait; exit $status")
    assert result.quiet().column("node") == ["n01", "n02"]


@pytest.mark.parametrize("backend", ["static", "c10d"])
@pytest.mark.sample(1)
def test_endpoint_by_a_nodes_second_name(cluster, backend):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 trampoline --rdzv-backend {backend} --rdzv-endpoint n01i:29400 -- python p.py")
    assert result.quiet().column("total") == [3, 3]


@pytest.mark.parametrize("flags", ["", "--no-dist-init", "--rdzv-backend c10d"])
@pytest.mark.sample(1)
def test_ipv6_endpoint(cluster, flags):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"srun -N1 -n2 trampoline {flags} --rdzv-endpoint [::1]:29400 -- python p.py")
    assert result.ok().column("total") == [3, 3]


def test_a_new_link_cuts_no_node_off_from_the_login_host(cluster):
    """Of the test cluster itself. The new link has the lowest MAC address of all."""
    cluster.run("""
        set -e
        for node in n01 n02 n03; do on $node sinfo; done
        sleep 3  # Slurm's own first calls to the nodes would renew their ARP entries
        ip link add extra address 00:00:00:00:00:01 up master switch type veth
        for node in n01 n02 n03; do on $node timeout 10 sinfo; done
    """).quiet()
