"""Batch jobs that go on in a new allocation: after their time limit, and after a node's loss."""

import re

import pytest
import torch
from harness import BIN, ROOT, Result

SBATCH = "sbatch -Q -o out -e err --open-mode=append --ntasks-per-node=1"
KEEP = "scontrol show job 1 >job; cat out; cat err >&2"
CANCEL = "scancel 1; wait_for_job JobState=CANCELLED"


def submit(line, flags="-N2", srun=""):
    return f"{SBATCH} {flags} --wrap 'srun {srun} {line}; echo $? >>after-srun'"


def slurm_says(job, name):
    return re.search(rf"\s{name}=(\S*)", job.read("job"))[1]


def ranks_of(result, requeues):
    return [(row["host"], row["resume"]) for row in result.rows if row["requeues"] == requeues]


@pytest.mark.full
def test_one_sbatch_takes_a_training_through_a_killed_rank_a_silent_node_and_two_time_limits(cgroups):
    cgroups.use("checkpoints")
    options = "--nproc-per-node 2 --spare-nodes 1 --max-restarts 5 --max-requeues 20 --report run.json"
    cgroups.write(
        "train.sbatch",
        f"""
        #!/bin/bash
        #SBATCH --no-kill --nodes=3 --ntasks-per-node=1 --time=2 --output=out --error=err --open-mode=append
        srun --no-kill trampoline {options} --resume-args='--resume latest' p.py
        """,
    )
    result = cgroups.run(
        f"""
        touch hold-{{7,13,22,31}}; sbatch -Q train.sbatch
        wait_for held-7-3; kill -9 $(cat held-7-3); sleep 0.5; rm hold-7
        wait_for held-13-3; cut_off n02
        wait_for_text 'takes the place' err; rm hold-13; ip link set to-n02 up
        wait_for held-22-0; wait_for_job Restarts=1; rm hold-22; run_again 1
        wait_for held-31-0; wait_for_job Restarts=2; rm hold-31; run_again 2
        wait_for_job JobState=COMPLETED; {KEEP}
        mv checkpoint.pt broken.pt; srun -N2 --ntasks-per-node=1 trampoline --nproc-per-node 2 p.py >/dev/null
        """,
        timeout=600,
    ).ok()
    assert re.findall(r"began at step (\d+)", result.out) == ["0", "5", "10", "22", "31"]
    broken, unbroken = (torch.load(cgroups.directory / name) for name in ("broken.pt", "checkpoint.pt"))
    torch.testing.assert_close(broken, unbroken)  # DDP sums in another order in its first step
    report = cgroups.report()
    attempts = [attempt for run in (*report["earlier_runs"], report) for attempt in run["attempts"]]
    assert [one["reason"] for one in attempts] == ["failed", "node-lost", "time-limit", "time-limit", "finished"]
    assert all(one["lost_seconds"] > 0 for one in attempts[:-1]) and attempts[2]["nodes"] == ["n01", "n03"]
    assert (broken[0], report["outcome"], report["requeues"], slurm_says(cgroups, "ExitCode")) == (40, "ok", 2, "0:0")


@pytest.mark.parametrize(
    "program", ["--on USR1", "--on USR1 --status 99", ""], ids=["exits-0", "exits-99", "no-handler"]
)
@pytest.mark.sample(1)
def test_however_the_ranks_leave_after_the_warning_the_job_is_requeued_once(slurm, program):
    """The first requeue is also the last that is allowed. The job's output survives without --open-mode=append."""
    slurm.use("long_job")
    line = f"trampoline --max-requeues 1 --resume-args=--resume=latest --report run.json p.py {program}"
    result = slurm.run(f"""
        {submit(line, "-N2 --no-requeue --open-mode=truncate")}
        wait_for up-0-0-2-{{0,1}}; scancel --signal=USR1 1; run_again 1; cat saved-* after-srun >first 2>/dev/null
        wait_for up-1-0-2-{{0,1}}; scancel --signal=USR1 1; wait_for after-srun; wait_for_job JobState=COMPLETED
        cat out.0; cat err.0 >&2; {KEEP}
    """).ok()
    assert slurm.read("first") == ("part\n" * 5 if program else "") and slurm_says(slurm, "Restarts") == "1"
    assert ranks_of(result, 0) == [("n01", None), ("n02", None)]
    assert ranks_of(result, 1) == [("n01", "latest"), ("n02", "latest")]
    assert result.said.count("requeueing the job") == 1 and "it has had 1 requeue (--max-requeues)" in result.said
    assert int(slurm.read("after-srun")) == (99 if "99" in program else 0 if program else 138)
    report = slurm.report()
    assert [(run["outcome"], run["requeued"]) for run in (*report["earlier_runs"], report)] == [
        ("signalled", True),
        ("signalled", False),
    ]


@pytest.mark.parametrize(
    "flags, options, program",
    [
        ("-t1", "", "--on TERM"),
        ("-t1", "", ""),
        ("-t1", "--save-signal usr2@20", "--on USR2"),
        ("-t1", "sh run.sh", "--on TERM"),
        ("-t2 --signal=USR1@40", "--save-signal USR1@60", "--on USR1"),
    ],
    ids=["short-job", "no-handler", "typed", "below-a-script", "the-jobs-own-signal-too"],
)
@pytest.mark.full
def test_a_real_time_limit(cgroups, flags, options, program):
    cgroups.use("long_job")
    cgroups.write("run.sh", 'python "$@"; exit')
    cgroups.run(
        f"""
        {submit(f"trampoline --max-requeues 3 --report run.json {options} p.py {program}", f"-N2 {flags}")}
        wait_for_job Restarts=1; {KEEP}; {CANCEL}
        """,
        timeout=200,
    ).ok()
    (attempt,) = cgroups.report()["attempts"]
    assert (
        attempt["reason"] == "time-limit"
        and attempt["seconds"] > 30
        and "its time limit is near" in cgroups.read("err")
    )
    assert not program or (cgroups.read("saved-0-0") == "part\n" * 4 and cgroups.report()["signals"])


@pytest.mark.full
def test_the_default_signal_leaves_alone_a_program_that_waits_for_the_jobs_own(cgroups):
    """Its limit is cut to two minutes while it runs, so the wrapper's warning falls due after 90 s."""
    cgroups.use("long_job")
    cgroups.run(
        f"""
        {submit("trampoline --max-requeues 3 p.py --on USR1", "-N2 -t3")}
        wait_for up-0-0-2-{{0,1}}; scontrol update JobId=1 TimeLimit=2
        sleep 96; scancel --signal=USR1 1; wait_for_job Restarts=1; {CANCEL}
        """,
        timeout=200,
    ).ok()
    assert cgroups.read("saved-0-0") == "part\n" * 4


@pytest.mark.parametrize(
    "ending, state",
    [("scancel 1", "CANCELLED"), ("touch finish", "COMPLETED"), ("touch crash-n02", "FAILED")],
)
@pytest.mark.sample(1)
def test_what_never_requeues(cgroups, ending, state):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {SBATCH} -N2 -t10 --wrap 'srun trampoline --max-requeues 3 --grace 0 p.py --on TERM'
        wait_for up-0-0-2-{{0,1}}; {ending}; wait_for_job JobState={state}; sleep 1; {KEEP}
    """).ok()
    assert (slurm_says(cgroups, "JobState"), slurm_says(cgroups, "Restarts")) == (state, "0")
    assert "requeue" not in result.said


@pytest.mark.parametrize(
    "node, fault",
    [("n02", "cut_off"), ("n02", "kill_node"), ("n01", "cut_off"), ("n01", "kill_node")],
)
@pytest.mark.sample(1)
def test_a_lost_node_with_no_spare_requeues_the_job_without_it(cgroups, node, fault):
    """n01 is the batch host."""
    cgroups.use("long_job")
    line = "trampoline --max-requeues 3 --node-timeout 4 --grace 0 --kill-after 1 p.py"
    result = cgroups.run(f"""
        {submit(line, "-N2 --no-kill", "--no-kill")}
        wait_for up-0-0-2-{{0,1}}; {fault} {node}; wait_for_job ExcNodeList={node}; set_down {node}
        kill_node {node}; run_again 1; wait_for up-1-0-2-{{0,1}}; touch finish; wait_for_job JobState=COMPLETED; {KEEP}
    """).ok()
    assert {host for host, _ in ranks_of(result, 1)} == {"n01", "n02", "n03"} - {node}
    assert result.said.count(f"requeueing the job, without {node}") == 1 and slurm_says(cgroups, "Restarts") == "1"


@pytest.mark.parametrize("options", ["", "--tee 3", "--spare-nodes 1"])
@pytest.mark.full
def test_the_batch_hosts_loss_requeues_a_job_whose_output_blocks(cgroups, options):
    cgroups.program("""
        meet(); wait_for("cut")
        while RANK:
            print("x" * 1000, file=sys.stderr)
        time.sleep(600)
    """)
    result = cgroups.run(f"""
        {submit(f"trampoline --max-requeues 3 --kill-after 1 {options} p.py", "-N3 --no-kill", "--no-kill")}
        wait_for up0 up1; cut_off n01; touch cut; wait_for_job ExcNodeList=n01
        {KEEP}; scancel 1; kill_node n01; sleep 6
    """).ok()
    assert result.said.count("requeueing the job, without n01") == 1 and slurm_says(cgroups, "Restarts") == "1"


@pytest.mark.parametrize("start", ["trampoline --nproc-per-node 2", "mpiexec -n 2 trampoline"])
@pytest.mark.full
def test_a_batch_script_without_srun(cgroups, start):
    cgroups.use("long_job")
    result = cgroups.run(
        f"""
        {SBATCH} -N1 -t1 --wrap '{start} --max-requeues 1 --save-signal USR1@30 p.py --on USR1'
        run_again 1; touch finish; wait_for_job JobState=COMPLETED; {KEEP}
        """,
        timeout=200,
    ).ok()
    assert cgroups.read("saved-0-0") == "part\n" * 4 and result.column("requeues") == [0, 1] * 2


@pytest.mark.full
def test_a_bad_node_with_no_spare_requeues_the_job_without_it(cgroups):
    cgroups.use("long_job")
    cgroups.write("check.sh", '#!/bin/sh\n[ "$SLURMD_NODENAME" != n01 ]')
    result = cgroups.run(f"""
        touch finish; {submit("trampoline --max-requeues 3 --health-check ./check.sh p.py")}
        run_again 1; wait_for_job JobState=COMPLETED; {KEEP}
    """).ok()
    assert result.column("host") == ["n02", "n03"] and "n01 failed its health check" in result.said


@pytest.mark.full
def test_one_task_of_an_array_is_requeued_alone(cgroups):
    """The last task has the array's own id."""
    cgroups.program("mark('up' + os.environ['SLURM_ARRAY_TASK_ID']); time.sleep(600)")
    cgroups.run(f"""
        {SBATCH} --array=0-1 --wrap 'srun trampoline --max-requeues 3 p.py'
        wait_for up0 up1; scancel --signal=USR1 1_1; wait_for_job Restarts=1 1_1; scontrol show job 1_0 >job
        scancel 1; while squeue -h | grep -q .; do sleep 0.2; done
    """).ok()
    assert (slurm_says(cgroups, "JobState"), slurm_says(cgroups, "Restarts")) == ("RUNNING", "0")


@pytest.mark.parametrize("node", ["n02", "n01"])
@pytest.mark.full
def test_with_default_options_slurm_requeues_after_a_silent_node(cgroups, node):
    """The node is named at once, and Slurm gives up on it only after the wrapper has."""
    cgroups.use("long_job")
    cgroups.run(
        f"""
        {submit("trampoline -- python p.py", "-N3", "--kill-on-bad-exit")}
        wait_for up-0-0-3-{{0..2}}; cut_off {node}; SECONDS=0
        wait_for_text '{node} has been silent' err; echo $SECONDS >named
        while pgrep -F up-0-0-3-2 >/dev/null; do sleep 1; done; sleep 10; set_down {node}; wait_for_job Restarts=1
        kill_node {node}; {CANCEL}
        """,
        timeout=300,
    ).ok()
    assert int(cgroups.read("named")) < 60 and not (cgroups.directory / "after-srun").exists()


@pytest.mark.parametrize(
    "flag, sign, state",
    [
        ("--requeue", "waiting for Slurm to set n02 DOWN", "Restarts=1"),
        ("--no-requeue", "srun: Job step aborted", "Restarts=0"),
    ],
)
@pytest.mark.sample(1)
def test_the_step_is_cancelled_only_where_slurm_would_not_requeue(cgroups, flag, sign, state):
    cgroups.use("long_job")
    result = cgroups.run(f"""
        {SBATCH} -N2 {flag} --wrap 'srun trampoline --node-timeout 3 --grace 0 --kill-after 1 p.py'
        wait_for up-0-0-2-{{0,1}}; cut_off n02; wait_for_text '{sign}' err; set_down n02
        wait_for_job 'JobState=\\(PENDING\\|.*FAIL\\)'; {KEEP}; scancel 1
    """).ok()
    assert result.said.count("on n02 failed first") == 1 and state in cgroups.read("job")


@pytest.mark.parametrize("fault", ["exit 1", pytest.param("exec sleep 600", marks=pytest.mark.full)])
def test_an_error_from_slurm_loses_no_status(cgroups, fault):
    cgroups.use("long_job")
    cgroups.write("bin/scontrol", f'#!/bin/sh\n[ "$1" = requeue ] || exec /usr/bin/scontrol "$@"\n{fault}')
    result = cgroups.run(f"""
        PATH=$PWD/bin:$PATH {submit("trampoline --max-requeues 3 --report run.json p.py --on USR1 --status 99")}
        wait_for up-0-0-2-{{0,1}}; scancel --signal=USR1 1; wait_for after-srun; {KEEP}
    """).ok()
    assert cgroups.read("after-srun") == "99\n" and not cgroups.report()["requeued"]
    assert "could not be requeued: scontrol requeue" in result.said and "fix: scontrol requeue 1" in result.said


def test_a_container_with_no_scontrol(cluster):
    cluster.run(f"{submit(f'env PATH={BIN} trampoline --max-requeues 1 python -c pass', '-W -N2')}").ok()
    Result(int(cluster.read("after-srun")), "", cluster.read("err")).refused("needs Slurm's scontrol", status=2)


@pytest.mark.parametrize("path", sorted((ROOT / "slurm").glob("*.sbatch")), ids=lambda path: path.stem)
def test_no_template_restarts_a_program_unasked(path):
    text = "".join(line for line in path.read_text().splitlines(keepends=True) if not line.startswith("# "))
    assert "--resume-args" in text or not re.search("--max-restarts|--spare-nodes|--max-requeues", text)
