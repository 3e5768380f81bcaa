"""The real hub and the real client at sizes that no test cluster holds. Each rank is a connection on loopback.

Usage: python benchmarks/roll_call.py
"""

import argparse
import multiprocessing
import os
import resource
import socket
import time
from dataclasses import replace

from trampoline.options import Options
from trampoline.rollcall import client, network
from trampoline.rollcall.layout import Hello
from trampoline.rollcall.meeting import Meeting
from trampoline.rollcall.roll import Call
from trampoline.watch import hub
from trampoline.watch.record import Record

PER_HOST = 8
PER_PROCESS = 512
OPEN_FILES = 1024
TIMEOUT = 300

FORK = multiprocessing.get_context("fork")


def hello(rank: int, size: int) -> Hello:
    host = f"node{rank // PER_HOST:04}"
    return Hello(rank, size, host, Options().shared(), python=True, cpus="0-127", ports=(10001, 10000))


def be_ranks(meeting: Meeting, ranks: range, size: int) -> None:
    """Answer the roll call for each, and then say what a healthy rank's watcher says."""
    channels = [client.report(meeting, hello(rank, size), TIMEOUT) for rank in ranks]
    for rank, channel in zip(ranks, channels, strict=True):
        seat = client.wait_for_seat(channel)
        assert (seat.node_rank, seat.local_rank, seat.nodes) == (*divmod(rank, PER_HOST), size // PER_HOST)
        for phase in ("mpi", "torch", "store", "group", "program"):
            channel.send("phase", name=phase, hint="", seconds={phase: 1.0}, versions={"torch": "2"})
        channel.send("end", end={"kind": "exit"})
    for channel in channels:
        while channel.receive_one()["type"] not in ("release", "dismissed"):
            pass
        channel.close()


def be_hub(meeting: Meeting, listener: socket.socket, size: int) -> None:
    start, before = time.monotonic(), resource.getrusage(resource.RUSAGE_SELF)
    record = Record("simulation", size, time.time(), None)
    hub.serve(Call(replace(meeting, is_hub=True), hello(0, size), TIMEOUT, {}), listener, record, Options(), True)
    assert len(record.members) == size and not record.failure
    wall, cpu = time.monotonic() - start, time.process_time()
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.ru_maxrss) / 1024
    each = f"{cpu / size * 1e3:8.2f}{grown * 1024 / size:9.1f}"
    print(f"{size:6}{size // PER_HOST:7}{wall:8.1f}{cpu:11.2f}{grown:9.1f}{each}", flush=True)


def simulate(size: int) -> None:
    with network.listen(0, private=True) as listener:
        meeting = Meeting(os.urandom(12).hex(), False, (network.port_of(listener),), (network.LOOPBACK,))
        processes = [FORK.Process(target=be_hub, args=(meeting, listener, size))]
        processes[0].start()
    for first in range(0, size, PER_PROCESS):
        ranks = range(first, min(size, first + PER_PROCESS))
        processes.append(FORK.Process(target=be_ranks, args=(meeting, ranks, size)))
        processes[-1].start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit(f"the simulation of {size} ranks failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, nargs="+", default=(128, 512, 2048), help=f"of {PER_HOST} ranks each")
    args = parser.parse_args()

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    print(" ranks  hosts  wall s  hub CPU s  hub MiB  ms/rank  KiB/rank", flush=True)
    for hosts in args.hosts:
        simulate(hosts * PER_HOST)


if __name__ == "__main__":
    main()
