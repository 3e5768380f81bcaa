"""What a job leaves for the next morning."""

import json
import re

import pytest
from harness import PROGRAMS, failing

JOBS = ".local/state/trampoline/jobs"
HANG = "loader_hangs.py:20 in __getitem__"
WAIT_FOR_END = "while squeue -h | grep -q .; do sleep 0.2; done"


def records(job):
    return sorted((job.directory / JOBS).iterdir())


def test_a_job_hangs_in_a_loader_and_meets_its_time_limit(slurm):
    """Slurm looks at time limits twice a minute. Under cgroups, srun dies before it can pass on another line."""
    slurm.run(
        f"""
        sbatch -Q -N3 -t10 --wrap 'srun trampoline -- python {PROGRAMS}/loader_hangs.py 2'
        wait_for up0 up1 up2; sleep 23; scontrol update JobId=1 EndTime=now+1
        wait_for_job JobState=TIMEOUT; {WAIT_FOR_END}
        trampoline status 1 >text; trampoline status 1 --json >json
        """,
        timeout=200,
    ).quiet()
    log, record = slurm.read("slurm-1.out"), slurm.report("json")
    assert "DUE TO TIME LIMIT" in log and log.count("had made no progress for 0:00:") == 1, log
    for text in (log, slurm.read("text")):
        assert re.search(rf"(?m)^(trampoline:   )?1 +n02 .*waiting for data: {HANG}", text), text
        assert re.search(r"0,2 +n\[01,03\] .*loader_hangs.py:29 in <module>", text), text
    assert (record["outcome"], record["steps"]) == ("signalled", 20)
    assert [record["failure"][name] for name in ("kind", "rank", "host")] == ["stall", 1, "n02"]
    assert record["logs"] == [str(slurm.directory / "slurm-1.out")]


def test_a_failed_job_and_a_good_one(cluster):
    cluster.program(failing(2, 'raise ValueError(f\'no access for {os.environ["HF_TOKEN"]} at {os.environ["DB"]}\')'))
    result = cluster.run(
        """
        srun -N3 -n3 trampoline --grace 0 --log-dir logs --report run.json python p.py --key hunter2 2>/dev/null
        srun -N2 -n2 trampoline python -c pass
        trampoline status 1 >failed; trampoline status 1.0 --json >json; trampoline status 2 >good
        trampoline status --all >all; trampoline status --all --json >all.json; trampoline status 3 || trampoline status
        """,
        HF_TOKEN="hf_12",
        DB="postgres://me:pw@db",
    )
    assert "'3', and no record" in result.said and "`trampoline status 2.0`" in result.said and result.status == 1
    text, record, report = cluster.read("failed"), cluster.report("json"), cluster.report()
    assert "outcome: failed, with status 1" in text and "rank 2 on n03 failed first" in text, text
    assert "3 ranks on n[01-03]" in text and "peak memory: " in text and f"logs/{report['run']}" in text
    assert re.search(r"(?m)^2 +n03 .* exception +p.py:6 in fault", text) and "SIGTERM" in text, text
    assert report.keys() <= record.keys() and record["ranks"] == report["ranks"]
    assert "outcome: ended well" in cluster.read("good")
    assert [line.split()[0] for line in cluster.read("all").splitlines()] == ["job", "1.0", "2.0"]
    assert [one["outcome"] for one in cluster.report("all.json")["jobs"]] == ["failed", "ok"]
    stored = "".join(path.read_text() for path in records(cluster))
    assert "for $HF_TOKEN at $DB" in stored and not re.search("hf_12|me:pw|hunter2", stored)
    assert {path.stat().st_mode & 0o777 for path in (*records(cluster), cluster.directory / JOBS)} == {0o600, 0o700}


def test_a_rank_that_crashes_after_its_program(cluster):
    cluster.program("""
        import ctypes, time
        libc = ctypes.CDLL(None)
        libc.on_exit(libc.abort, None)
        time.sleep(1.5)
    """)
    result = cluster.run("ulimit -c 0; srun -N2 -n2 trampoline python p.py; trampoline status 1 >text")
    text = cluster.read("text")
    assert "SIGABRT" in result.said and "at the program's end" in text and "p.py:" not in text, text


def test_a_job_that_is_killed_whole(cluster):
    cluster.program("meet(); time.sleep(600)")
    cluster.run(f"""
        srun -N2 -n2 trampoline python p.py 2>/dev/null & wait_for up0 up1
        trampoline status --all >running
        scancel --signal=KILL 1.0; wait; {WAIT_FOR_END}
        trampoline status 1 >text; trampoline status 1 --json >json
    """).quiet()
    assert " running" in cluster.read("running") and cluster.report("json")["outcome"] == "killed"
    assert "killed whole" in cluster.read("text") and "last known state" in cluster.read("text")


@pytest.mark.full
def test_the_record_of_a_running_job_is_renewed_once_a_minute(cluster):
    watch = f"for _ in {{1..260}}; do stat -c %y {JOBS}/*.jsonl; sleep 0.25; done | uniq >writes"
    cluster.run(
        f"""
        srun -N3 -n3 trampoline python {PROGRAMS}/loader_hangs.py 1 2>/dev/null & wait_for up0 up1 up2
        {watch}; scancel --signal=KILL 1.0; wait; {WAIT_FOR_END}; trampoline status 1 >text
        """,
        timeout=200,
    ).quiet()
    assert len(cluster.read("writes").splitlines()) == 2 and len(records(cluster)) == 1
    assert "killed whole" in cluster.read("text") and HANG in cluster.read("text")


def test_a_requeued_jobs_runs_appear_together(cgroups):
    cgroups.program("""
        mark(f"up{os.environ.get('SLURM_RESTART_COUNT', 0)}-{RANK}")
        wait_for("go")
    """)
    cgroups.run(f"""
        sbatch -Q -N2 --wrap 'srun trampoline python p.py'
        wait_for up0-0 up0-1; scontrol requeue 1; run_again 1; wait_for up1-0 up1-1
        trampoline status 1 >running; touch go; {WAIT_FOR_END}
        trampoline status 1 >text; trampoline status 1 --json >json
    """).quiet()
    for name, last in (("running", "up 0:00:"), ("text", "ended well")):
        assert re.search(rf"(?s)other runs of this job:.*signalled.*{last}", cgroups.read(name)), cgroups.read(name)
    record = cgroups.report("json")
    assert (record["requeues"], [run["outcome"] for run in record["earlier_runs"]]) == (1, ["signalled"])


def test_attempts(job):
    job.program("sys.exit(3 * (RANK == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))")
    job.run("trampoline --nproc-per-node 2 --max-restarts 1 p.py >out 2>&1", SLURM_JOB_ID="7").quiet()
    text = job.run("trampoline status 7").quiet().out
    assert re.search(r"(?m)^0 .* failed +rank 1 .*status 3.\n1 .* finished$", text), text
    assert f"logs: {job.directory}/out\n" in text


def test_a_start_up_that_fails(cluster):
    result = cluster.run("srun -N2 -n2 trampoline no-such-command 2>/dev/null; trampoline status 1").quiet()
    assert "with status 127" in result.out and "command not found" in result.out


@pytest.mark.parametrize(
    "home",
    [
        "export HOME=/proc/none",
        "mkdir full; mount -t tmpfs -o size=4k tmpfs full; head -c 4k /dev/zero >full/file; export HOME=$PWD/full",
    ],
)
@pytest.mark.sample(1)
def test_a_home_that_takes_no_record(cluster, home):
    cluster.program("show()")
    assert len(cluster.run(f"{home}; trampoline --nproc-per-node 2 p.py; exit $?").quiet().rows) == 2


def test_old_records_make_room(job):
    (job.directory / JOBS).mkdir(parents=True)
    for number in range(600):
        job.write(f"{JOBS}/0{number:03}.jsonl", "damaged")
    result = job.run("trampoline --watch true; trampoline status --all").quiet()
    assert len(records(job)) == 500 and len(result.out.splitlines()) == 2


@pytest.mark.parametrize("damage, words", [("2s/places/x/", "damaged"), ('1s/"version": 1/"version": 2/', "later")])
@pytest.mark.sample(1)
def test_a_record_that_cannot_be_read(job, damage, words):
    job.run(f"trampoline --watch true; sed -i '{damage}' {JOBS}/*; trampoline status 7", SLURM_JOB_ID="7").refused(
        words
    )


def test_a_record_of_version_1_opens(job):
    """The file is one that release 0.3.0 has written. It must never be changed."""
    (job.directory / JOBS).mkdir(parents=True)
    stored = (PROGRAMS.parent / "stored" / "record-1.jsonl").read_text()
    job.write(f"{JOBS}/old.jsonl", stored)
    assert "train.py:20 in __getitem__" in job.run("trampoline status 1.0 --stacks").quiet().out
    (shown,) = job.run("trampoline status 1 --json").quiet().rows
    assert json.loads(stored.splitlines()[1]).items() <= shown.items()
