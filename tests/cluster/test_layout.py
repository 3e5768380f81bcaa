"""The published variables, under real launchers."""

import pytest
from harness import ALL_REDUCE, BARE, LIBRARIES, library

DRY = "trampoline --dry-run -- true"
ADDRESS = {"n01": "10.77.0.11", "n02": "10.77.0.12", "n03": "10.77.0.13"}


def check_layout(rows, hosts):
    """`rows` have each rank's host and variables."""
    assert [row["host"] for row in rows] == hosts
    nodes = list(dict.fromkeys(hosts))
    for rank, (row, host) in enumerate(zip(rows, hosts, strict=True)):
        expected = {
            "RANK": rank,
            "ROLE_RANK": rank,
            "WORLD_SIZE": len(hosts),
            "LOCAL_RANK": hosts[:rank].count(host),
            "LOCAL_WORLD_SIZE": hosts.count(host),
            "NODE_RANK": nodes.index(host),
            "GROUP_RANK": nodes.index(host),
            "GROUP_WORLD_SIZE": len(nodes),
            "MASTER_ADDR": ADDRESS[hosts[0]],
            "MASTER_PORT": rows[0]["env"]["MASTER_PORT"],
            "TORCHELASTIC_RUN_ID": rows[0]["env"]["TORCHELASTIC_RUN_ID"],
        }
        assert {name: row["env"][name] for name in expected} == {name: str(value) for name, value in expected.items()}


@pytest.fixture
def show_env(cluster):
    cluster.program("import socket; show(host=socket.gethostname(), env=published())")


@pytest.mark.parametrize(
    "srun",
    [
        "-N2 -n2 CMD",
        "-N2 -n3 CMD",
        "-N3 -n7 CMD",
        "-N2 -n4 -m cyclic CMD",
        "-N2 -n6 -m plane=2 CMD",
        "-n4 -w n03,n01,n03,n02 -m arbitrary CMD",
        "-n8 -w n02,n02,n02,n02,n02,n01,n01,n01 -m arbitrary CMD",
        "-N1 -n2 -w n03 CMD : -N2 -n3 -w n01,n02 CMD",
    ],
)
@pytest.mark.parametrize("command", ["trampoline -- env python p.py", f"{BARE} -- python p.py"])
@pytest.mark.sample(8)
def test_srun_layouts(cluster, show_env, srun, command):
    rows = cluster.run("srun -Q " + srun.replace("CMD", command)).quiet().rows
    assert [int(row["env"]["SLURM_PROCID"]) for row in rows] == list(range(int(rows[0]["env"]["SLURM_STEP_NUM_TASKS"])))
    check_layout(rows, [row["env"]["SLURMD_NODENAME"] for row in rows])


def test_rank_0_away_from_the_first_node(cluster):
    cluster.program(ALL_REDUCE)
    for flags in ("", "--no-dist-init"):
        result = cluster.run(f"srun -n4 -w n03,n01,n03,n02 -m arbitrary trampoline {flags} -- python p.py").quiet()
        check_layout(result.rows, ["n03", "n01", "n03", "n02"])
        assert result.column("total") == [10] * 4


@pytest.mark.parametrize("name", LIBRARIES)
def test_mpirun_inside_slurm_wins(cluster, name):
    mpi = library(name)
    result = cluster.run(f"salloc -Q -N2 -n4 --ntasks-per-node=2 {mpi.mpirun} -n 4 {DRY}", **mpi.env).quiet()
    check_layout(result.rows, ["n01", "n01", "n02", "n02"])
    assert set(result.column("launcher")) == {"hydra" if name == "mpich" else "openmpi"}


def test_srun_inside_mpirun_wins(cluster):
    result = cluster.run(f"mpiexec -n 1 srun -N2 -n2 bash -c '{DRY}; true'").quiet()
    check_layout(result.rows, ["n01", "n02"])


def test_srun_inside_a_wrapper_gets_its_own_address(cluster):
    check_layout(cluster.run(f"trampoline -- srun -N2 -n2 {DRY}").quiet().rows, ["n01", "n02"])


@pytest.mark.parametrize(
    "script",
    [
        f"sbatch -Q -W -N2 -n8 -o out --wrap '{DRY}'",
        f"sbatch -Q -W -N2 -n8 -o out --wrap 'export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS; {DRY}'",
        f"srun -N1 -n1 sbatch -Q -W -N2 -n8 -o out --wrap '{DRY}'",
        f"salloc -Q -N2 -n8 {DRY} &>out",
        f"echo '{DRY} &>out; exit' | script -qec 'srun -N2 -n8 --pty bash' /dev/null",
        f"echo '{DRY} &>out; exit' | script -qec 'salloc -N2 -n8 srun --interactive -E --pty bash' /dev/null",
    ],
)
def test_without_srun_it_is_a_world_of_one(cluster, script):
    cluster.run(script, timeout=60).ok()
    assert '"WORLD_SIZE":"1"' in cluster.read("out")
    assert "fix: srun trampoline" in cluster.read("out")


def test_a_script_under_pty_is_a_real_step(cluster):
    cluster.write("rank.sh", f"{DRY} >out$SLURM_PROCID; true")
    cluster.run("script -qec 'srun -N2 -n2 --pty bash rank.sh' /dev/null").ok()
    assert '"WORLD_SIZE":"2"' in cluster.read("out0")


def test_a_job_named_bash_is_a_real_step(cluster):
    assert cluster.run(f"srun -J bash -N2 -n2 {DRY}").quiet().variable("RANK") == ["0", "1"]


def test_rank_exported_by_the_batch_script_is_replaced(cluster):
    result = cluster.run(f"srun -N2 -n3 {DRY}", RANK="0", WORLD_SIZE="8", LOCAL_RANK="0")
    check_layout(result.ok().rows, ["n01", "n01", "n02"])
    assert result.said.count("WORLD_SIZE is 8, but the launcher started 3") == 1


def test_the_users_master_is_kept(cluster):
    cluster.program(ALL_REDUCE)
    result = cluster.run(
        "srun -N2 -n2 trampoline --no-dist-init -- python p.py", MASTER_ADDR="n01", MASTER_PORT="29511"
    )
    assert result.quiet().variable("MASTER_ADDR") == ["n01"] * 2
    assert result.variable("MASTER_PORT") == ["29511"] * 2
    assert result.column("total") == [3, 3]


@pytest.mark.parametrize("address", ["n02", "login", "localhost", "no-such-host"])
def test_a_master_that_is_not_rank_0(cluster, address):
    cluster.run(f"srun -N2 -n3 {DRY}", MASTER_ADDR=address).refused(f"MASTER_ADDR is '{address}'", "n01", status=2)


def test_a_wrong_master_under_mpirun(cluster):
    cluster.run(f"{library('mpich').over_rsh} {DRY}", MASTER_ADDR="n02").refused("MASTER_ADDR is 'n02'")


def test_dry_run_names_sources_and_runs_nothing(cluster):
    result = cluster.run("srun -N2 -n2 trampoline --dry-run -- touch ran").quiet()
    sources = result.rows[1]["sources"]
    assert (sources["RANK"], sources["NODE_RANK"]) == ("SLURM_PROCID", "roll call")
    assert not (cluster.directory / "ran").exists()


def test_a_step_of_python_and_other_commands_gets_the_variables(cluster):
    cluster.program("show(torch='torch' in sys.modules)")
    result = cluster.run("srun -Q -n1 trampoline -- python p.py : -n1 trampoline -- env python p.py")
    assert result.quiet().rows == [{"rank": 0, "torch": False}, {"rank": 1, "torch": False}]
