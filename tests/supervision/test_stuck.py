"""Start-ups that cannot finish, and jobs that have stopped moving."""

import pytest
from harness import library

STUCK = """
import torch, torch.distributed as dist
def load_batch(step):
    time.sleep(600 if RANK == 1 and step == 3 else 0)
meet()
for step in range(9):
    load_batch(step)
    dist.all_reduce(torch.ones(1))
"""


def only_if(ranks, command):
    return f"bash -c 'if [[ ${{SLURM_PROCID:-$PMI_RANK}} == [{ranks}] ]]; then exec {command}; fi'"


def test_ranks_that_never_come(cluster):
    result = cluster.run(f"srun -N3 --ntasks-per-node=2 {only_if('014', 'trampoline --init-timeout 3 true')}")
    result.refused("ranks 2-3,5 on n[02-03] never came", "3 s")


def test_ranks_that_never_come_under_mpirun(cluster):
    result = cluster.run(f"{library('mpich').over_rsh} {only_if('01', 'trampoline --init-timeout 3 true')}")
    result.refused("rank 2 never came")


def test_the_coordinators_rank_never_comes(cluster):
    result = cluster.run(f"srun -N2 -n2 {only_if('1', 'trampoline --init-timeout 2 true')}")
    result.refused("first rank on n01", "never came")


@pytest.mark.parametrize("flags", ["", "--no-watch"])
@pytest.mark.sample(1)
def test_a_rank_that_never_reaches_the_group(cluster, flags):
    cluster.write("slow/sitecustomize.py", "import os, time\nif os.environ.get('RANK') == '2':\n    time.sleep(600)")
    result = cluster.run(
        f"srun -N2 -n3 trampoline {flags} --dist-init --init-timeout 8 python -c pass", PYTHONPATH="slow"
    )
    result.refused("start-up did not finish within 8 s:\n  rank 2 on n02: still starting Python", "ranks 0-1 on n01")


@pytest.mark.parametrize("flag", ["--no-dist-init", "--backend mpi", "--timeout 5", "--no-mpi-init"])
def test_ranks_that_disagree(cluster, flag):
    result = cluster.run(f"srun -Q -n1 trampoline python -c pass : -n1 trampoline {flag} python -c pass")
    result.refused("ranks disagree on " + flag.split()[0].replace("no-", ""), status=2)


def test_a_command_that_one_rank_lacks(cluster):
    result = cluster.run("srun -Q -n2 trampoline true : -n1 trampoline no-such-command")
    result.refused("rank 2 on n02", "command not found", status=127)


def test_a_bad_option_is_reported_once(cluster):
    cluster.run("srun -N3 -n6 trampoline --timeout soon true").refused("'soon'", status=2)


def test_differing_versions_get_a_warning(cluster):
    cluster.write(
        "site/sitecustomize.py",
        "import os\nif os.environ.get('RANK') == '1':\n    import torch\n    torch.__version__ = '1.2.3'",
    )
    result = cluster.run("srun -N2 -n2 trampoline python -c 'import torch'", PYTHONPATH="site").ok()
    assert result.said.count("different torch versions") == 1 and "1.2.3 for rank 1 on n02" in result.said


@pytest.mark.parametrize("backend", ["gloo", "mpi"])
@pytest.mark.sample(1)
def test_a_stall(cluster, backend):
    cluster.program(STUCK)
    result = cluster.run(
        f"srun -N2 -n3 --mpi=pmi2 trampoline --backend {backend} --stall-timeout 3 --grace 0 python p.py"
    )
    assert "rank 1 is in load_batch; ranks 0,2 are in all_reduce" in result.said
    assert result.said.count('p.py", line') == 3
    assert result.status == 124


@pytest.mark.parametrize(
    "flags, step",
    [
        ("", "dist.all_reduce(one)"),
        ("", "dist.recv(one, 0) if RANK else dist.send(one, 1)"),
        ("--backend mpi", "dist.all_reduce(one)"),
        ("--round-robin 2", "dist.all_reduce(one)"),
    ],
)
@pytest.mark.sample(1)
def test_a_slow_job_is_no_stall(cluster, flags, step):
    cluster.program(f"""
        import torch, torch.distributed as dist
        one = torch.ones(1)
        for _ in range(8):
            time.sleep(1)
            {step}
        show()
    """)
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 trampoline {flags} --stall-timeout 3 --grace 0 python p.py")
    assert len(result.quiet().rows) == 2


def test_calls_that_never_complete_are_a_stall(cluster):
    """As under NCCL, whose calls return at once."""
    cluster.use("calls_that_never_complete_are_a_stall")
    assert cluster.run("srun -N2 -n2 trampoline --stall-timeout 2 --grace 0 python p.py").status == 124


@pytest.mark.parametrize("ask", ["scancel --signal=URG 1.0", "kill -URG $(<up2)"])
def test_stacks_on_request(cluster, ask):
    cluster.use("stacks_on_request")
    result = cluster.run(f"""
        mkfifo told; srun -N2 -n3 trampoline python p.py 2>err &
        wait_for up0 up1 up2; sleep 0.5
        {ask}
        wait_for err; exec 3<>told; wait $!; status=$?; cat err >&2; exit $status
    """)
    assert result.ok().said.count("rank 1 is in odd; ranks 0,2 are in usual") == 1


def test_a_program_that_resets_sigurg_has_asked_for_no_stacks(job):
    """Lightning puts back all handlers at the end of `fit`."""
    job.program("time.sleep(0.5); signal.signal(signal.SIGURG, signal.SIG_DFL); time.sleep(2)")
    job.run("trampoline --watch python p.py").quiet()


def test_no_stall_where_progress_cannot_be_read(job):
    job.program("""
        import torch
        torch.distributed.barrier()
        del torch._C._distributed_c10d.ProcessGroup._get_sequence_number_for_group
        time.sleep(6)
    """)
    assert job.run("mpiexec -n 2 trampoline --stall-timeout 2 python p.py").ok().said.count("cannot be read") == 1
