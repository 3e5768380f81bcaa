"""The job scripts in slurm/, submitted as they stand to a Slurm that has GPUs to give."""

from harness import GPU_SUM, ROOT, TORCH, TRAIN, Result

LONG = f"""{TORCH}
import socket
{GPU_SUM}
run = os.environ.get("SLURM_RESTART_COUNT", "0") + os.environ["TORCHELASTIC_RESTART_COUNT"]
show(run=run, host=socket.gethostname(), args=sys.argv[1:])
signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
mark(f"up-{{run}}-{{RANK}}")
if run != "10":
    time.sleep(600)
"""


def test_the_first_job(gpus):
    result = gpus.run(f"sbatch -W -o out -e err {ROOT}/slurm/train.sbatch {TRAIN} --steps 10", 300, GRES="4")
    assert result.status == 0 and gpus.read("err") == "", gpus.read("err")
    assert gpus.read("out").count("ranks 8") == 2


def test_the_long_job_gets_through_a_lost_node_and_a_requeue(gpus):
    gpus.program(LONG)
    gpus.run(
        f"""
        RESUME='--resume latest' sbatch -Q -o out -e err {ROOT}/slurm/long.sbatch p.py
        wait_for up-00-{{0..7}}; kill_node n02
        wait_for up-01-{{0..7}}; set_down n02; on n02 slurmd -N n02
        scancel --signal=USR1 1; run_again 1; wait_for_job JobState=COMPLETED
        """,
        400,
        GRES="4",
    ).ok()
    rows = Result(0, gpus.read("out"), "").rows
    assert {row["total"] for row in rows if "total" in row} == {36}
    runs = {run: [row for row in rows if row.get("run") == run] for run in ("01", "10")}
    assert [row["host"] for row in runs["01"]] == ["n01"] * 4 + ["n03"] * 4
    assert [row["args"] for row in runs["01"] + runs["10"]] == [["--resume", "latest"]] * 16
