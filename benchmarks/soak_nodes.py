"""The soak's jobs with a spare. They cut links, so they run one at a time."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

JOB = str(Path(__file__).with_name("soak_nodes_job.py").resolve())
NODES = ("n01", "n02", "n03")
SRUN = "srun --no-kill -N3 --ntasks-per-node"
LAUNCHERS = {
    "srun, a task for each node": f"{SRUN}=1 trampoline --nproc-per-node 2",
    "srun, a task for each rank": f"{SRUN}=2 trampoline",
    "by hand, c10d": "on {node} trampoline --nnodes 3 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint n01",
    "by hand, static": "on {node} trampoline --nnodes 3 --nproc-per-node 2 --master-addr n01 --node-rank {index}",
}
OPTIONS = "--spare-nodes=1 --max-restarts=3 --node-timeout=4 --grace=1 --report=run.json --resume-args=--resume"
ATTEMPTS = {"silent": 2, "killed": 2, "bad": 2, "twice": 3, "spare silent": 1, "spare killed": 1, "first killed": 2}
RANKS, STEPS = 4, 60  # as in soak_nodes_job.py
LIMIT = 120  # seconds for one job


@dataclass(frozen=True)
class Case:
    launcher: str
    fault: str
    pause: float


def draw(dice: random.Random) -> Case:
    launcher = dice.choice([*LAUNCHERS])
    faults = [fault for fault in ATTEMPTS if "hand" in launcher or fault != "first killed"]
    return Case(launcher, dice.choice(faults), round(dice.random(), 2))


class Run:
    """One job, and what is done to it."""

    def __init__(self, case: Case, directory: Path) -> None:
        self.case, self.directory, self.deadline = case, directory, time.monotonic() + LIMIT
        (directory / "check.sh").write_text('#!/bin/sh\n[ ! -e "bad-$(uname -n)" ]\n')
        (directory / "check.sh").chmod(0o755)
        self.tasks = {node: self.start(node) for node in (NODES if "hand" in case.launcher else NODES[:1])}

    def start(self, node: str) -> subprocess.Popen[bytes]:
        line = LAUNCHERS[self.case.launcher].format(node=node, index=NODES.index(node))
        command = [*line.split(), *OPTIONS.split(), "--health-check=./check.sh", sys.executable, JOB]
        env = {**os.environ, "HOME": str(self.directory), "TMPDIR": str(self.directory)}
        with open(self.directory / "err", "a") as err:
            return subprocess.Popen(command, cwd=self.directory, env=env, stdin=subprocess.DEVNULL, stderr=err)

    def wait_until(self, is_done: Callable[[], object]) -> None:
        while not is_done() and time.monotonic() < self.deadline:
            time.sleep(0.05)

    def wait_for_attempt(self, number: int) -> None:
        self.wait_until(lambda: len(list(self.directory.glob(f"up-{number}-*"))) == RANKS)

    def kill(self, node: str) -> None:
        """Kills this job's supervisors on a node. Their ranks die with them."""
        on_node = set(map(int, subprocess.check_output(["ip", "netns", "pids", node], timeout=LIMIT).split()))
        for process in psutil.process_iter(["name", "cwd"]):
            if process.pid in on_node and process.info == {"name": "trampoline", "cwd": str(self.directory)}:
                process.send_signal(signal.SIGKILL)

    def act(self) -> None:
        self.wait_for_attempt(0)
        (first,) = json.loads((self.directory / "run.json").read_text())["attempts"]
        fault = self.case.fault
        node = "n01" if "first" in fault else first["spares"][0] if "spare" in fault else first["nodes"][1]
        time.sleep(self.case.pause)
        if "silent" in fault:
            subprocess.run(["ip", "link", "set", f"to-{node}", "down"], check=True, timeout=LIMIT)
            self.wait_until(lambda: "has been silent" in (self.directory / "err").read_text())
            subprocess.run(["ip", "link", "set", f"to-{node}", "up"], check=True, timeout=LIMIT)
        elif "killed" in fault:
            self.kill(node)
            if "hand" in self.case.launcher:
                self.tasks.pop(node).wait()
        else:
            if fault == "bad":
                (self.directory / f"bad-{node}").touch()
            (self.directory / f"crash-{node}").touch()
        if "first" in fault:
            self.tasks[node] = self.start(node)
        self.wait_for_attempt(ATTEMPTS[fault] - 1)
        time.sleep(2)  # a node that was cut off finds its way back
        (self.directory / "finish").touch()

    def statuses(self) -> set[int]:
        self.wait_until(lambda: all(task.poll() is not None for task in self.tasks.values()))
        for task in self.tasks.values():
            task.kill()
        return {task.wait() for task in self.tasks.values()}


def mistakes(case: Case, directory: Path) -> list[str]:
    run = Run(case, directory)
    run.act()
    statuses, report = run.statuses(), json.loads((directory / "run.json").read_text())
    attempts = [attempt for one in (*report["earlier_runs"], report) for attempt in one["attempts"]]
    steps = [(directory / f"steps-{rank}").read_text().split() for rank in range(RANKS)]
    said = (directory / "err").read_text()
    srun_saw_a_kill = "killed" in case.fault and "srun" in case.launcher  # it returns its tasks' highest status
    checks = {
        f"statuses {statuses}": statuses == {137 if srun_saw_a_kill else 0},
        f"outcome {report['outcome']}": report["outcome"] == "ok",
        f"{len(attempts)} attempts": len(attempts) == ATTEMPTS[case.fault],
        "steps lost or repeated": all(one == [str(step) for step in range(STEPS)] for one in steps),
        "two holders of one rank": "BlockingIOError" not in said,
        "internal error": "internal error" not in said,
    }
    found = [what for what, is_right in checks.items() if not is_right]
    return [*found, f"said {said!r}"] if found else []
