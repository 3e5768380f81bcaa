"""The hub after the roll call: it hears from every watcher, and gives the job's one verdict."""

import os
import socket
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from ..errors import say
from ..options import Options
from ..rollcall.door import Door
from ..rollcall.loop import Loop
from ..rollcall.meeting import Meeting
from ..rollcall.wire import Channel, Message
from . import stacks, verdict
from .record import End, Failure, Member, Record

STALL_STATUS = 124  # as timeout(1)

_LINGER = 1.0  # seconds that the hub's rank waits for the others to end too, before the hub moves
_REJOIN = 10.0  # seconds that watchers have to follow a hub that moved
_STACKS_WAIT = 3.0


class Keeper:
    """It runs beside the rank `home`. Slurm kills it when that node's last task ends, so it moves on before."""

    def __init__(self, record: Record, options: Options, home: int) -> None:
        self._record, self._options, self._home = record, options, record.members[home]
        self._loop = Loop()
        self._channels: dict[int, Channel] = {}
        self._living = {member.rank for member in record.members if not member.end}
        self._starting = {rank for rank in self._living if record.members[rank].phase != "program"}
        self._idle: set[int] = set()
        self._suspects: list[Member] = []
        self._said: set[str] = set()
        self._stacks: dict[int, str] | None = None  # not None while they are being collected
        self._deputy: int | None = None
        self._fresh_signals = 0

    def attach(self, rank: int, channel: Channel) -> None:
        member = self._record.members[rank]
        self._channels[rank] = channel
        channel.keep_alive(self._options.node_timeout)
        self._loop.listen(channel, partial(self._heard, member), partial(self._lost, member))

    def run(self, start_up: float) -> None:
        """`start_up` is the time that is left of --init-timeout."""
        self._loop.after(start_up, self._start_up_is_over)
        self._appoint()
        self._record.save()
        self._loop.run()

    def take_over(self, listener: socket.socket, meeting: Meeting) -> None:
        def admit(channel: Channel, message: Message) -> None:
            self.attach(message["rank"], channel)
            channel.send("welcome")
            if self._record.failure:
                channel.send("failed", status=self._record.failure.status)
            self._appoint()

        def close() -> None:
            door.close()
            for rank in self._living - set(self._channels):
                self._ended(self._record.members[rank], End("unwatched"))

        for member in self._record.members:
            member.lifeline = False
        door = Door(self._loop, listener, meeting, admit)
        self._loop.after(_REJOIN, close)
        self.run(self._options.init_timeout)

    def _send(self, rank: int, kind: str, **fields: object) -> None:
        if rank in self._channels:
            self._channels[rank].send(kind, **fields)

    def _tell_all(self, kind: str, **fields: object) -> None:
        for channel in self._channels.values():
            channel.send(kind, **fields)

    def _heard(self, member: Member, message: Message) -> None:
        match message["type"]:
            case "phase":
                member.phase, member.hint = message["name"], message["hint"]
                member.seconds, member.versions = message["seconds"], message["versions"]
                if member.phase == "program":
                    self._has_started(member)
            case "say":
                self._say_once(message["text"])
            case "signalled":
                self._signalled(message["name"])
            case "end":
                member.seconds = message.get("seconds") or member.seconds
                self._ended(member, End(**message["end"]))
            case "idle":
                (self._idle.add if message["idle"] else self._idle.discard)(member.rank)
                self._look_for_stall()
            case "stacks wanted":
                self._collect(lambda text: say(f"stacks on request: {text}"))
            case "stack" if self._stacks is not None:
                self._stacks[member.rank] = message["text"]
            case "hosting":
                self._move(member, message["port"])

    def _lost(self, member: Member, error: OSError) -> None:
        """With a lifeline, a closed connection means that the rank is gone, and not only its watcher."""
        del self._channels[member.rank]
        if member.end:
            return
        if not isinstance(error, ConnectionError):
            self._ended(member, End("lost", 1))
        else:
            self._ended(member, End("vanished", 137) if member.lifeline else End("unwatched"))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

    def _has_started(self, member: Member) -> None:
        if member.rank in self._starting:
            self._starting.remove(member.rank)
            if not self._starting:
                for warning in verdict.version_warnings(self._record.members):
                    say(warning)

    def _start_up_is_over(self) -> None:
        if late := self._starting & self._living:
            members = [self._record.members[rank] for rank in late]
            self._fail(verdict.late_start(members, self._options.init_timeout))

    def _signalled(self, name: str) -> None:
        def fade() -> None:
            self._fresh_signals -= 1

        self._fresh_signals += 1
        self._loop.after(5, fade)
        if name not in self._record.signals:
            self._record.signals.append(name)

    def _ended(self, member: Member, end: End) -> None:
        if member.end:
            return self._release(member)
        member.end = end
        self._living.discard(member.rank)
        failure = self._record.failure
        if end.status and not failure:
            self._suspects.append(member)
            self._loop.after(verdict.patience(end), partial(self._judge, member))
            return
        if failure and self._is_the_cause_of(failure, end):
            self._record.fail(verdict.blame(member, self._record, self._options))
        self._excuse(member)
        self._release(member)

    def _is_the_cause_of(self, failure: Failure, end: End) -> bool:
        """A rank may close its group in a `finally`, and fail only long after its peers have noticed."""
        blamed = None if failure.rank is None else self._record.members[failure.rank].end
        return bool(blamed and blamed.echo and end.kind == "exception" and not end.echo)

    def _excuse(self, member: Member) -> bool:
        assert member.end
        excused = verdict.is_excused(member.end, self._record, self._fresh_signals > 0)
        self._record.winding_down |= excused
        return excused

    def _judge(self, member: Member) -> None:
        if member not in self._suspects:
            return
        if self._excuse(member):
            self._suspects.remove(member)
            self._release(member)
        else:
            self._fail(verdict.blame(verdict.first_to_fail(self._suspects), self._record, self._options))

    def _fail(self, failure: Failure) -> None:
        if not self._record.failure:
            self._suspects.clear()
            self._record.fail(failure)
            for rank in self._channels:
                self._send(
                    rank, "failed", status=failure.status, cancel=failure.kind == "lost" and rank == self._home.rank
                )
            self._finish_if_done()

    def _release(self, member: Member) -> None:
        """Let a rank that has ended go on to its exit."""
        if self._finish_if_done():
            return
        if member is self._home and not self._record.failure:
            self._loop.after(_LINGER, self._seek_heir)
        else:
            self._send(member.rank, "release")
        if member.rank == self._deputy:
            self._loop.after(0.1, self._appoint)
        self._look_for_stall()

    def _finish_if_done(self) -> bool:
        if self._living or self._suspects:
            return False
        self._record.save()
        self._tell_all("dismissed")
        self._loop.stop()
        return True

    def _appoint(self) -> None:
        """The deputy speaks if the hub is lost, so it is on another node where there is one."""
        if self._deputy not in self._living and (able := self._living.intersection(self._channels) - {self._home.rank}):
            self._deputy = max(able, key=lambda rank: (self._record.members[rank].host != self._home.host, rank))
            self._send(self._deputy, "deputy")

    def _seek_heir(self) -> None:
        if not self._record.failure:
            self._appoint()
            if self._deputy is not None:
                self._send(self._deputy, "host")
            self._loop.after(_LINGER, self._seek_heir)

    def _move(self, heir: Member, port: int) -> None:
        if heir.end or self._suspects or self._record.failure:
            return
        key = os.urandom(12).hex()
        self._send(heir.rank, "inherit", key=key, record=asdict(self._record))
        self._send(self._home.rank, "release")
        self._tell_all("move", key=key, address=heir.address, port=port, rank=heir.rank, host=heir.host)
        self._loop.stop()

    def _look_for_stall(self) -> None:
        def report(text: str) -> None:
            if self._living <= self._idle:
                seconds = self._options.stall_timeout
                summary = f"no rank has completed a collective for {seconds:g} s (--stall-timeout): {text}"
                self._fail(Failure("stall", STALL_STATUS, summary))

        if self._living and self._living <= self._idle and not (self._record.failure or self._record.winding_down):
            self._collect(report)

    def _collect(self, report: Callable[[str], None], waited: float = 0) -> None:
        if not waited:
            if self._stacks is not None:
                return
            self._stacks = {}
            self._tell_all("dump")
        assert self._stacks is not None
        if waited < _STACKS_WAIT and not self._living <= self._stacks.keys():
            return self._loop.after(0.25, partial(self._collect, report, waited + 0.25))
        found, self._stacks = self._stacks, None
        report(stacks.merge({rank: found.get(rank, "") for rank in self._living}))
        self._look_for_stall()
