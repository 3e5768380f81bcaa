"""Only a job's owner can join it, end it or ask about it."""

import pytest
from harness import PROGRAMS

NOBODY = f"unshare --mount python {PROGRAMS}/as_nobody.py"

# What `squeue` tells anyone of the first job of a cluster, as the variables of its task on a node.
IDS = (
    "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n[01-02] SLURM_LOCALID=0 "
    "SLURM_PROCID={rank} SLURMD_NODENAME=n0{node}"
)
LATE_RANK_1 = "[ $SLURM_PROCID = 0 ] || until [ -e visited ]; do sleep 0.02; done; exec trampoline python p.py"
APART = "mkdir -p $SLURMD_NODENAME; cd $SLURMD_NODENAME; HOME=$PWD"


@pytest.fixture
def own(cluster):
    """A cluster on which the test's job is the first."""
    cluster.is_shared = False
    cluster.program("show(uid=os.getuid())")
    cluster.write("task.sh", LATE_RANK_1)
    return cluster


@pytest.mark.parametrize(
    "who, words",
    [
        (NOBODY, "python p.py"),
        (NOBODY, "--timeout 5 python p.py"),
        (NOBODY, "no-such-command"),
        ("env TRAMPOLINE_SECRET=guess", "python p.py"),
    ],
    ids=["joins", "disagrees", "has an error", "a wrong secret"],
)
def test_a_stranger_changes_nothing(own, who, words):
    result = own.run(f"""
        srun -N2 -n2 sh task.sh &
        on n02 {who} env {IDS.format(rank=1, node=2)} trampoline {words} &>stranger; echo $? >status
        touch visited; wait $!
    """)
    assert result.quiet().column("uid") == [0, 0] and own.read("status") != "0\n"
    assert "fix: " in own.read("stranger") and ("no-such" in words or "TRAMPOLINE_SECRET" in own.read("stranger"))


def test_a_stranger_that_is_there_first_gets_no_task(own):
    result = own.run(f"""
        on n01 {NOBODY} env {IDS.format(rank=0, node=1)} trampoline python p.py &>stranger &
        until on n01 ss -ltn | grep -q ':2[0-9]*'; do sleep 0.05; done
        touch visited; srun -N2 -n2 sh task.sh; status=$?
        kill $!; wait; rm -f nobody/.trampoline* .trampoline*; exit $status
    """)
    assert result.quiet().column("uid") == [0, 0] and "uid" not in own.read("stranger")


def test_a_stranger_cannot_ask(own):
    """Not even with a copy of all that the job's file holds besides its token."""
    own.program("meet(); wait_for('asked')")
    result = own.run(f"""
        srun -N2 -n2 trampoline python p.py & wait_for up0 up1
        {NOBODY} env HOME=$PWD trampoline status
        sed 's/"token":"[^"]*"/"token":""/' .local/state/trampoline/*.json >copy
        {NOBODY} sh -c 'install -D -m 600 copy ~/.local/state/trampoline/job.json; trampoline status'
        touch asked; wait $!
    """).ok()
    assert "no running job" in result.said and "does not accept" in result.said and not result.out


def test_a_secret_file_that_others_could_read_is_replaced(cluster):
    path = cluster.write(".local/state/trampoline/secret", "known")
    cluster.run("srun -N2 -n2 trampoline true").quiet()
    assert path.read_text() != "known" and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("home", ["$PWD/$SLURMD_NODENAME", "/proc"])
def test_the_working_directory_serves_where_no_home_is_shared(cluster, home):
    cluster.program("show()")
    assert len(cluster.run(f"srun -N3 -n4 sh -c 'HOME={home} exec trampoline python p.py'").quiet().rows) == 4


def test_one_node_needs_no_directory(cluster):
    cluster.run("srun -N1 -n2 env --chdir /proc HOME=/proc trampoline true").quiet()


def test_with_no_shared_directory_the_variable_is_needed(own):
    command = f"srun -N2 -n2 sh -c '{APART} exec trampoline true'"
    own.run(command).refused("rank 1 on n02", "shares neither", "TRAMPOLINE_SECRET")
    own.run(command, TRAMPOLINE_SECRET=" pass word\r\n").quiet()


@pytest.mark.parametrize("secret, words", [("", "is not set here"), ("wrong", "is another")])
def test_hosts_that_are_started_by_hand(cluster, secret, words):
    cluster.program("show()")
    line = "trampoline --rdzv-endpoint n01:29500 --world-size 2 --rank"
    result = cluster.run(f"""
        on n01 env TRAMPOLINE_SECRET=right {line} 0 python p.py &
        on n02 env TRAMPOLINE_SECRET={secret} {line} 1 python p.py
        on n02 env TRAMPOLINE_SECRET=right {line} 1 python p.py && wait $!
    """).ok()
    assert len(result.rows) == 2 and words in result.said and result.said.count("fix: ") == 1


def test_the_secret_is_never_sent_or_shown(cluster):
    secret = "correct-horse-battery"
    cluster.program("meet(); RANK or os.system('ps -eo args >ps; trampoline status >status'); 1 / RANK")
    trace = "strace -f -o trace$SLURM_PROCID -s 99999 -e trace=write,sendto,sendmsg"
    command = f"srun -N2 -n2 sh -c '{trace} trampoline -v --report run.json --log-dir logs python p.py'"
    result = cluster.run(command, TRAMPOLINE_SECRET=secret)
    assert (
        "failed first" in result.said and '\\"Proof\\"' in cluster.read("trace1") and "p.py" in cluster.read("status")
    )
    written = [path.read_bytes() for path in cluster.directory.rglob("*") if path.is_file()]
    assert secret not in result.out + result.err and not any(secret.encode() in data for data in written)


def test_a_secret_that_is_too_long(job):
    result = job.run("mpiexec -n 2 trampoline true", TRAMPOLINE_SECRET="x" * 1025)
    assert result.status == 2 and "more than 1024" in result.said and "xxx" not in result.err


def test_the_next_launch_of_a_job_script_passes_the_last_ones_listener(cluster):
    """Rank 1's first launch ends long before rank 0's."""
    cluster.program("time.sleep(7 * (sys.argv[1] == 'first' and RANK == 0)); show()")
    launch = "HOME=/proc trampoline python p.py"
    assert len(cluster.run(f"srun -N2 -n3 sh -c '{launch} first && {launch} second'").quiet().rows) == 6
