"""Nodes that drop off the network."""

import pytest

RUN = "srun -N3 -n3 trampoline --grace 0 --kill-after 2 --report run.json"


@pytest.mark.parametrize("node", ["n01", "n02"])
@pytest.mark.parametrize("returns", [False, True])
@pytest.mark.sample(1)
def test_a_lost_node_is_named_once(slurm, node, returns):
    slurm.program("meet(); time.sleep(600)")
    result = slurm.run(f"""
        {RUN} --node-timeout 3 python p.py &
        wait_for up0 up1 up2
        ip link set to-{node} down
        {f"sleep 6; ip link set to-{node} up" * returns}
        wait $!
    """)
    assert result.status and result.said.count("failed first") == 1, result.err
    assert f"on {node} failed first" in result.said and "--node-timeout" in result.said
    assert (slurm.report()["outcome"], slurm.report()["failure"]["host"]) == ("failed", node)


def test_rank_0_ends_during_an_outage_and_another_fails_later(slurm):
    slurm.program("meet(); wait_for(['down', 'back', 'never'][RANK]); sys.exit(3 * RANK)")
    result = slurm.run(f"""
        {RUN} python p.py &
        wait_for up0 up1 up2
        ip link set to-n02 down; touch down; sleep 5; ip link set to-n02 up; touch back
        wait $!
    """)
    assert result.status == 3 and result.said.count("failed first") == 1 and "rank 1 on n02" in result.said


@pytest.mark.parametrize("node", ["n01", "n02"])
def test_a_node_is_lost_during_the_grace(slurm, node):
    slurm.program("meet(); sys.exit(3) if RANK == 2 else time.sleep(600)")
    result = slurm.run(f"""
        {RUN} --grace 6 --node-timeout 3 python p.py 2>err &
        wait_for err; sleep 0.5; ip link set to-{node} down
        wait $!; status=$?; cat err >&2; exit $status
    """)
    assert result.status and result.said.count("failed first") == 1 and f"{node} is lost too" in result.said
