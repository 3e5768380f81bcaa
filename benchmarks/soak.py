"""Many jobs in mixed layouts, with random faults, signals and lost nodes.

Any wrong outcome, hang, lost byte or leftover counts.
Usage: CGROUP=1 slurm/cluster -N 3 python benchmarks/soak.py
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import soak_nodes

JOB = str(Path(__file__).with_name("soak_job.py").resolve())
LAUNCHERS = {  # each with its number of ranks
    "srun -N1 -n2 trampoline": 2,
    "srun -N3 -n3 trampoline": 3,
    "srun -N2 -n3 --distribution=cyclic trampoline": 3,
    "srun -N3 -n5 --distribution=plane=2 trampoline": 5,
    "srun -N2 -n3 --mpi=pmi2 trampoline": 3,
    "srun -N2 -n2 --kill-on-bad-exit trampoline": 2,
    "srun -N2 --ntasks-per-node=1 trampoline --nproc-per-node 2": 4,
    "mpiexec -n 3 trampoline": 3,
}
FAULTS = {"exception": 1, "exit": 3, "segfault": 139, "kill": 137, "abort": 5, "own-save": 1, "peers-save": 1}
SIGNALS = {"save": "USR1", "cancel": "TERM", "survive": "USR1", "no-witness": "USR1"}
OPTIONS = (
    *("", "--stall-timeout=10m", "--bind=cores", "--rdzv-backend=file"),
    *("--max-restarts=1", "--tee=3", "--max-restarts=1 --tee=3"),
)
# A child that the task has had since before its exec. It lives until the task has exited, reaped or not.
SIDECAR = (
    '(while grep -qs "^State:.[^Z]" /proc/$$/status; do sleep 0.2; done) <&- >&- 2>&- & echo $! >sidecar-$$; exec "$@"'
)
LINES, SAVE_BYTES = 200, 12  # as in soak_job.py
LIMIT = 300  # seconds for one job


@dataclass(frozen=True)
class Case:
    launcher: str
    options: str
    scenario: str
    actor: int
    pause: float
    uses_torch: bool


def draw(dice: random.Random) -> Case:
    launcher = dice.choice([*LAUNCHERS])
    options = dice.choice(OPTIONS)
    scenarios = [*FAULTS, *SIGNALS, "healthy", "healthy", "asked"]
    if not ("pmi2" in launcher or "nproc" in launcher or "restarts" in options):  # else the supervisor has no PMI
        scenarios.remove("abort")
    scenario = dice.choice(scenarios)
    actor, pause = dice.randrange(LAUNCHERS[launcher]), round(dice.random() ** 2, 2)
    return Case(launcher, options, scenario, actor, pause, uses_torch=dice.random() < 0.25)


def run(case: Case, directory: Path) -> subprocess.CompletedProcess[str]:
    words = f"{case.launcher} {case.options} --grace=1 --kill-after=2 --report=run.json".split()
    if "restarts" in case.options and case.scenario in FAULTS:
        words.insert(words.index("trampoline"), str(directory / "sidecar.sh"))
        (directory / "sidecar.sh").write_text(f"#!/bin/sh\n{SIDECAR}\n")
        (directory / "sidecar.sh").chmod(0o755)
    command = [*words, sys.executable, JOB, case.scenario, str(case.actor), str(case.pause)]
    if case.uses_torch:
        command.append("--torch")
    env = {**os.environ, "HOME": str(directory), "TMPDIR": str(directory), "SLURM_JOB_NAME": directory.name}
    pipe, deadline = subprocess.PIPE, time.monotonic() + LIMIT
    job = subprocess.Popen(
        command, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
    )
    if name := SIGNALS.get(case.scenario):
        while len(list(directory.glob("up-*"))) < LAUNCHERS[case.launcher] and time.monotonic() < deadline:
            time.sleep(0.05)
        by_slurm = ["scancel", f"--signal={name}", f"--name={directory.name}"]
        subprocess.run(by_slurm if words[0] == "srun" else ["kill", f"-{name}", str(job.pid)], check=True, timeout=60)
    try:
        out, err = job.communicate(timeout=LIMIT)
    except subprocess.TimeoutExpired:
        job.kill()
        out, err = "", f"still running after {LIMIT} s"
    return subprocess.CompletedProcess(command, job.wait(), out, err)


def leftovers(directory: Path) -> list[str]:
    for _ in range(50):
        found = [one.info for one in psutil.process_iter(["cwd", "cmdline"]) if one.info["cwd"] == str(directory)]
        if not found:
            break
        time.sleep(0.1)
    return [f"left {one}" for one in (*found, *directory.glob(".trampoline*"))]


def mistakes(case: Case) -> list[str]:
    blamed = [case.actor] if case.scenario in FAULTS else []
    outcome, status, line = "ok", 0, "done"
    if case.scenario in ("save", "cancel", "no-witness"):
        outcome, status, line = "signalled", 99, "saved after 1"
    elif case.scenario == "survive":
        outcome = "signalled"  # its ranks end within the window
    elif blamed and "restarts" not in case.options:
        outcome, status, line = "failed", FAULTS[case.scenario] % (128 if "mpiexec" in case.launcher else 256), ""
    with tempfile.TemporaryDirectory() as name:
        result, report = run(case, Path(name)), Path(name, "run.json")
        record = json.loads(report.read_text()) if report.exists() else {"outcome": None, "attempts": []}
        lines = [f"{line} {rank}" for rank in range(LAUNCHERS[case.launcher]) if line]
        printed = re.sub(r"(?m)^\[default\d+\]:", "", result.stdout).splitlines()
        last_words = sorted(text for text in printed if text.startswith(("done", "save")))
        chatter = [f"line {index} {rank}" for rank in range(LAUNCHERS[case.launcher]) for index in range(LINES)]
        checkpoints = [path.read_text() for path in Path(name).glob("checkpoint")]
        checks = {
            f"status {result.returncode}": result.returncode == status,
            f"outcome {record['outcome']}": record["outcome"] == outcome,
            "blame": [one["failure"]["rank"] for one in record["attempts"] if one["failure"]] == blamed,
            f"printed {last_words}": last_words == lines,
            "lost lines": sorted(text for text in printed if text.startswith("line")) == sorted(chatter),
            f"saved {checkpoints}": checkpoints == (["x" * SAVE_BYTES] if case.scenario.endswith("-save") else []),
            "internal error": "internal error" not in result.stderr,
            "summaries": result.stderr.count("failed first") == len(blamed),
            "words": bool(blamed) or case.scenario == "asked" or "trampoline:" not in result.stderr,
        }
        found = [what for what, is_right in checks.items() if not is_right] + leftovers(Path(name))
        return [*found, f"said {result.stderr!r}"] if found else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--node-jobs", type=int, default=40, help="further jobs, which have a spare and lose a node")
    parser.add_argument("--at-once", type=int, default=4, help="enough to load every core")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    dice, bad = random.Random(args.seed), 0
    cases = [draw(dice) for _ in range(args.jobs)]
    with ThreadPoolExecutor(args.at_once) as pool:
        for index, (case, found) in enumerate(zip(cases, pool.map(mistakes, cases), strict=True), 1):
            bad += bool(found)
            print(f"{index}: {' '.join(map(str, vars(case).values()))}: {'; '.join(found) or 'ok'}", flush=True)
    for index in range(args.jobs + 1, args.jobs + args.node_jobs + 1):
        node_case = soak_nodes.draw(dice)
        with tempfile.TemporaryDirectory() as name:
            found = soak_nodes.mistakes(node_case, Path(name)) + leftovers(Path(name))
        bad += bool(found)
        print(f"{index}: {' '.join(map(str, vars(node_case).values()))}: {'; '.join(found) or 'ok'}", flush=True)
    print(f"{bad} of {args.jobs + args.node_jobs} jobs went wrong")
    sys.exit(bool(bad))


if __name__ == "__main__":
    main()
