"""This rank's part in the roll call, by whichever rendezvous."""

import json
import os
from contextlib import suppress
from dataclasses import replace

from ..errors import Problem
from ..launchers.identity import Identity
from ..options import Options
from ..rollcall import board, client, network
from ..rollcall.layout import Hello, Seat
from ..rollcall.meeting import arrange, master_of
from ..rollcall.roll import Call
from ..rollcall.wire import Channel
from ..watch import hub
from ..watch.record import Record
from ..watch.spawn import reap


class Attendance:
    """Opens rank 0's ports and the hub, where they fall to this rank. `watch` keeps the hub after the roll call."""

    def __init__(self, identity: Identity, options: Options, hello: Hello, record: Record, watch: bool) -> None:
        self._identity, self._options, self._hello = identity, options, hello
        master, master_port = master_of(options, os.environ)
        self._meeting = arrange(identity, options, master, _shared_folders())
        self.fds: dict[str, int] = {}  # for the rank to hold
        self.hub_pid: int | None = None
        self.notice = ""  # where the hub listens, for a rendezvous to carry
        if hello.rank == 0:
            store, free_port = network.reserve_ports(self._meeting.private and not options.interface, master_port)
            self._hello = replace(hello, ports=(network.port_of(store), free_port))
            self.fds["store"] = store.detach()
        if self._meeting.is_hub:
            self._open_hub(record, watch)

    def answer(self, notice: str = "") -> tuple[Channel, Seat]:
        meeting = self._meeting
        if notice and not meeting.is_hub:
            place = json.loads(notice)
            meeting = replace(meeting, key=place["key"], hosts=tuple(place["hosts"]), ports=(place["port"],))
        try:
            return client.answer(meeting, self._hello, self._options.init_timeout)
        except client.Stopped:
            self.dismiss_hub()  # it still has latecomers to turn away
            raise

    def dismiss_hub(self) -> None:
        """Wait for a hub that ends with the roll call."""
        if self.hub_pid:
            reap(self.hub_pid)
            os.close(self.fds.pop("beacon"))
            self.hub_pid = None

    def close(self) -> None:
        self.dismiss_hub()
        while self.fds:
            os.close(self.fds.popitem()[1])

    def _open_hub(self, record: Record, watch: bool) -> None:
        meeting, options = self._meeting, self._options
        with network.listen_on_any(meeting.ports, meeting.private) as listener:
            port = network.port_of(listener)
            hosts = network.own_hosts(options.interface if self._hello.chosen_address else None)
            self.notice = json.dumps({"key": meeting.key, "hosts": hosts, "port": port})
            refusals = [] if meeting.hosts else board.post(meeting.files, hosts, port)
            if refusals and len(refusals) == len(meeting.files):
                fix = "use a folder that all nodes share, or --rdzv-backend mpi, or --rdzv-endpoint HOST"
                raise Problem(f"cannot post rank 0's address in {' or '.join(refusals)}.", fix)
            beacon = network.listen(0, meeting.private)
            call = Call(
                meeting, self._hello, options.init_timeout, self._identity.tasks, hosts, network.port_of(beacon)
            )
            self.fds["beacon"] = beacon.detach()
            self.hub_pid = hub.start(call, listener, record, options, watch)
        self._meeting = replace(meeting, hosts=(network.LOOPBACK,), ports=(port,), files=())


def _shared_folders() -> list[str]:
    folders = [os.path.expanduser("~")]
    with suppress(OSError):
        folders.append(os.getcwd())
    return list(dict.fromkeys(folders))
