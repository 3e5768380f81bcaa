"""The hub's process: the roll call, then the watch."""

import os
import socket
import sys
import time

from ..errors import Problem
from ..options import Options
from ..rollcall.door import make_room
from ..rollcall.meeting import Meeting
from ..rollcall.roll import Call, Roll
from .keeper import Keeper
from .record import End, Failure, Member, Record
from .spawn import PARENT_DIED, signal_on_parent_death, spawn, unblock


def start(call: Call, listener: socket.socket, record: Record, options: Options, watch: bool) -> int:
    parent = os.getpid()

    def job() -> None:
        os.setpgid(0, 0)  # mpirun kills a failed rank's process group before the hub could speak
        signal_on_parent_death(PARENT_DIED)
        unblock({PARENT_DIED: lambda *_: sys.exit()})
        if os.getppid() == parent:
            serve(call, listener, record, options, watch)

    return spawn("trampoline-hub", job, [listener.fileno(), *([1] if record.json_failures else [])])


def serve(call: Call, listener: socket.socket, record: Record, options: Options, watch: bool) -> None:
    def failed(problem: Problem) -> None:
        record.fail(Failure("start-up", problem.status, str(problem)))

    began = time.monotonic()
    present = Roll(call, listener, failed).hold()
    if not present:
        return
    signal_on_parent_death(0)
    watch = watch and present[0].seat.all_python
    record.run = present[0].seat.run
    for one in present:
        hello, seat = one.hello, one.seat
        member = Member(hello.rank, hello.node, seat.local_rank, seat.node_rank, seat.address, hello.lifeline)
        member.end = None if watch else End("unwatched")
        record.members.append(member)
        one.channel.send("seat", seat=vars(seat))
    if not watch:
        return record.save()
    keeper = Keeper(record, options, call.hello.rank)
    for one in present:
        keeper.attach(one.hello.rank, one.channel)
    del present
    keeper.run(call.timeout - (time.monotonic() - began))


def inherit(listener: socket.socket, meeting: Meeting, record: Record, options: Options, home: int) -> None:
    def job() -> None:
        os.setpgid(0, 0)
        unblock({})
        make_room(record.size)
        Keeper(record, options, home).take_over(listener, meeting)

    spawn("trampoline-hub", job, [listener.fileno(), *([1] if record.json_failures else [])])
