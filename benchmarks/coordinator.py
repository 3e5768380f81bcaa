"""The real coordinator and the real client at sizes that no test cluster holds. Each node is a connection on loopback.

Usage: python benchmarks/coordinator.py
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import socket
import subprocess
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from trampoline.coordinator.driver import Coordinator
from trampoline.coordinator.report import Report
from trampoline.coordinator.server import Server
from trampoline.launchers.identity import Identity
from trampoline.options import Options
from trampoline.protocol import messages as m
from trampoline.protocol.channel import Channel
from trampoline.protocol.connection import Connection
from trampoline.rendezvous import client
from trampoline.rendezvous.dialer import Dialer
from trampoline.rendezvous.endpoint import Location
from trampoline.rendezvous.secret import SecretSource, new_secret
from trampoline.system import network
from trampoline.system.commands import Commands
from trampoline.system.loop import Loop

PER_NODE = 8
PER_PROCESS = 512
OPEN_FILES = 1024
TIMEOUT = 600
ENDS = (m.End("exit"), m.End("exit", 99), m.End("signal", 143), m.End("exception", 1, secondary=True))

STACK = "\n".join(f'File "/opt/lib/python3.11/site-packages/torch/m{depth}.py", line 9 in f' for depth in range(20))
WAITS = m.Waits(m.WaitShares(40, 0.1, 0.2, 0.3), m.WaitShares(20, 0.1, 0.2, 0.3), 0)
WORK = m.Work(900, 900, 0.51234, 0.21234, 460.12345, 10.12345, 50.12345)
SNAPSHOT = m.Snapshot(m.UNASKED, 0, "running", "", 9, 8, work=WORK, cpu=1.0, memory_bytes=1 << 30, waits=WAITS)
ASKS = ((), ("--stacks",), ("--json",))

FORK = multiprocessing.get_context("fork")


def request(task: int, tasks: int) -> m.JoinRequest:
    node, options = f"node{task:05}", Options().shared()
    ports = m.Ports(10001, 10000) if task == 0 else None
    return m.JoinRequest(
        task, tasks, node, options=options, address=network.LOOPBACK, cpus="0-127", ports=ports, nproc=PER_NODE
    )


def ranks_of(task: int) -> range:
    return range(task * PER_NODE, (task + 1) * PER_NODE)


def say_all(channel: Channel, task: int, signalled: bool) -> None:
    """What a supervisor sends in a job that ends well, or on the scheduler's SIGTERM with mixed endings."""
    ranks = ranks_of(task)
    messages: list[m.Message] = [
        m.AttemptBegun(0),
        *(m.PhaseChanged(rank, phase, "", {phase: 1.0}) for phase in ("mpi", "program") for rank in ranks),
        m.TaskStarted(),
        *(m.Loaded(rank, "torch", "2") for rank in ranks),
        *(m.GroupUse(rank, "joins") for rank in ranks),
        *([m.Signalled("SIGTERM")] if signalled else []),
        *(m.RankEnded(rank, ENDS[rank % len(ENDS) if signalled else 0]) for rank in ranks),
        *(replace(SNAPSHOT, rank=rank) for rank in ranks),
        *(m.Usage(rank, 1 << 30, WAITS) for rank in ranks),
        m.TaskExited(stays=False),
    ]
    channel.send(b"".join(map(m.encode, messages)))


def snapshots(task: int, number: int) -> bytes:
    stacks = {rank: f'File "train.py", line {7 if rank == 77 else 30} in main\n{STACK}' for rank in ranks_of(task)}
    return b"".join(m.encode(replace(SNAPSHOT, round=number, rank=rank, stack=stack)) for rank, stack in stacks.items())


def ask_for_place(location: Location, task: int, tasks: int) -> Channel:
    """As `client.join`, but without the wait for the assignment, so that one process can be many tasks."""
    with closing(Dialer(location, TIMEOUT)) as dialer:
        channel, greeting = next(dialer.greetings())
    assert client.authenticate(channel, greeting, location.secret, TIMEOUT)
    channel.send(request(task, tasks))
    return channel


def be_tasks(location: Location, mine: range, tasks: int, mode: str) -> None:
    channels = {task: ask_for_place(location, task, tasks) for task in mine}
    for task, channel in channels.items():
        assignment = channel.receive_one()
        assert isinstance(assignment, m.TaskAssignment) and assignment.ranks[0].rank == task * PER_NODE
    if mode == "status":  # real nodes would encode their answers on their own cores
        for channel in channels.values():
            channel.send(m.AttemptBegun(0))
        for answers in [{task: snapshots(task, number) for task in mine} for number in range(len(ASKS))]:
            for channel in channels.values():
                assert isinstance(channel.receive_one(), m.SnapshotWanted)
            time.sleep(0.2)  # a supervisor measures CPU use for that long
            for task, channel in channels.items():
                channel.send(answers[task])
        time.sleep(5)
    for task, channel in channels.items():
        say_all(channel, task, mode == "signalled")
    for channel in channels.values():
        while not isinstance(channel.receive_one(), m.Release):
            pass


def be_coordinator(location: Location, listener: socket.socket, tasks: int, mode: str) -> None:
    start, before = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF)
    gc.disable()  # as in the wrapper, until the supervisor's loop runs
    server = Server(listener, location, request(0, tasks), Options(), {}, print)
    ours = server.gather(m.Endpoint((), 0), TIMEOUT)
    rendezvous = time.process_time()
    gc.freeze()
    gc.enable()
    loop, report = Loop(), Report(Identity("simulation", "node00000", 0, tasks), "train.py", time.time(), Options())
    Coordinator(loop, Options(), report, server, print).start(True, Commands(loop))
    ours.send(m.AttemptBegun(0))

    def received(message: m.Message) -> None:
        if isinstance(message, m.Release):
            loop.stop()
        elif isinstance(message, m.SnapshotWanted):
            ours.send(snapshots(0, message.round))
            if message.round == len(ASKS) - 1:
                loop.after(5, lambda: say_all(ours, 0, False))

    Connection(loop, ours, received, print)
    if mode != "status":
        say_all(ours, 0, mode == "signalled")
    loop.run()
    assert all(record.end for record in report.ranks)
    wall, cpu = time.monotonic() - start, time.process_time()
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.ru_maxrss) / 1024
    print(f"{tasks:6}{rendezvous:12.2f}{rendezvous / tasks * 1e3:9.2f}", end="")
    print(f"{cpu:11.2f}{cpu / tasks * 1e3:9.2f}{wall:8.1f}{grown:7.1f}{grown * 1024 / tasks:10.1f}", flush=True)


def ask(tasks: int) -> None:
    while not list(Path.home().glob(".local/state/trampoline/*.json")):
        time.sleep(0.1)
    time.sleep(5)
    for options in ASKS:
        start = time.monotonic()
        text = subprocess.check_output(["trampoline", "status", *options], text=True, timeout=TIMEOUT)
        print(f"status {''.join(options):9}{time.monotonic() - start:.2f} s for {tasks * PER_NODE} ranks", flush=True)
        assert "train.py:7" in text and "no answer" not in text


def simulate(tasks: int, mode: str) -> None:
    with network.listen(0, private=True) as listener:
        location = Location(os.urandom(12).hex(), False, (network.port_of(listener),), (network.LOOPBACK,))
        location = replace(location, secret=SecretSource(new_secret()), is_direct=True)
        own = replace(location, is_coordinator=True)
        processes = [FORK.Process(target=be_coordinator, args=(own, listener, tasks, mode))]
        processes[0].start()
    for first in range(1, tasks, PER_PROCESS):
        mine = range(first, min(tasks, first + PER_PROCESS))
        processes.append(FORK.Process(target=be_tasks, args=(location, mine, tasks, mode)))
        processes[-1].start()
    if mode == "status":
        ask(tasks)
    for process in processes:
        process.join()
    if mode == "status":
        start = time.monotonic()
        (record,) = Path.home().glob(".local/state/trampoline/jobs/*")
        name = json.loads(record.read_text().partition("\n")[0])["names"][0]
        subprocess.check_output(["trampoline", "status", name], timeout=TIMEOUT)
        print(f"after its end   {time.monotonic() - start:.2f} s, from a record of {record.stat().st_size >> 10} KiB")
    if any(process.exitcode for process in processes):
        raise SystemExit(f"the simulation of {tasks} tasks failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=(1024, 4096, 16384), help=f"of {PER_NODE} ranks each")
    modes = "healthy: a job from start to end; signalled: it ends on SIGTERM; status: time `trampoline status`"
    parser.add_argument("--mode", choices=("healthy", "signalled", "status"), default="healthy", help=modes)
    args = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print(" nodes  rendezvous  ms/node  whole job  ms/node  wall s    MiB  KiB/node  (seconds of CPU time)", flush=True)
    for tasks in args.nodes:
        with tempfile.TemporaryDirectory() as os.environ["HOME"]:
            simulate(tasks, args.mode)


if __name__ == "__main__":
    main()
