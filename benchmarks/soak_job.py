"""The job that soak.py launches. It takes a scenario, the rank that acts it out, a pause, and maybe --torch."""

import ctypes
import importlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

scenario, actor, pause = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
signals: list[int] = []

SAVE_BYTES = 12
LINES = 200


def note(text: str) -> None:
    os.write(1, f"{text} {rank}\n".encode())


def wait_for_signal() -> None:
    while not signals:
        time.sleep(0.02)


def save() -> None:
    """It takes longer than the grace and --kill-after together."""
    with open("checkpoint", "wb", buffering=0) as file:
        for _ in range(SAVE_BYTES):
            file.write(b"x")
            time.sleep(0.5)


def kill_witness() -> None:
    supervisor = os.getppid()
    for child in Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split():
        if Path(f"/proc/{child}/comm").read_text() == "cat\n":
            os.kill(int(child), signal.SIGKILL)
    time.sleep(0.5)


def ask_for_stacks() -> None:
    for _ in range(50):
        os.kill(os.getpid(), signal.SIGURG)
        time.sleep(0.01)


def fail() -> None:
    if scenario == "abort":
        mpi.COMM_WORLD.Abort(5)
        note("done although it had aborted:")
    if scenario == "own-save":
        threading.Thread(target=save).start()
    if scenario in ("exception", "own-save", "peers-save"):
        raise ZeroDivisionError
    if scenario == "segfault":
        ctypes.string_at(0)
    if scenario == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(3)


if scenario in ("save", "cancel", "survive", "no-witness"):
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda number, _: signals.append(number))
if scenario == "abort":
    mpi = importlib.import_module("mpi4py.MPI")
dist = importlib.import_module("torch.distributed") if "--torch" in sys.argv else None
if dist:
    dist.barrier()
if attempt == "0":
    for index in range(LINES):
        note(f"line {index}")
elif not all(Path("/proc", path.read_text().strip()).exists() for path in Path().glob("sidecar-*")):
    note("done for: a sidecar is gone, says")
if scenario == "no-witness" and rank == actor:
    kill_witness()
Path(f"up-{attempt}-{rank}").touch()
while len(list(Path().glob(f"up-{attempt}-*"))) < size:
    time.sleep(0.02)

if scenario in ("save", "cancel", "no-witness"):
    wait_for_signal()
    time.sleep(pause + (2 if rank == actor else 0.5))
    note(f"saved after {len(signals)}")
    sys.exit(99)
if scenario == "survive":
    wait_for_signal()
if scenario in ("healthy", "survive", "asked") or attempt != "0":
    if scenario == "asked":
        ask_for_stacks()
    time.sleep(0 if rank == actor else 3 * pause)
    note("done")
    if rank == actor:
        os._exit(0)
    sys.exit()
if rank == actor:
    time.sleep(pause)
    fail()
if scenario == "peers-save" and rank == (actor + 1) % size:
    save()
if dist:
    dist.barrier()
time.sleep(600)
