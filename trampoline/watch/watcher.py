"""The process beside each Python rank. It tells the hub how the rank ends, and ends the rank when a peer fails."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from ..errors import Problem, say
from ..options import Options
from ..plan.plan import Plan
from ..rollcall.client import Stopped
from ..rollcall.layout import Seat
from ..rollcall.loop import Loop
from ..rollcall.wire import Channel, Message
from . import exit_note, stacks, verdict
from .rank import Rank
from .record import End
from .spawn import PARENT_DIED, signal_on_parent_death, spawn, unblock
from .uplink import Uplink

_SUMMARY_WAIT = 0.75  # seconds in which the hub's summary of a death reaches mpiexec


@dataclass(frozen=True)
class Post:
    options: Options
    rank: int
    host: str
    step: str | None  # Slurm's JOB.STEP
    # Hydra kills the job, and drops its output, the moment a rank's PMI socket closes. So the watcher holds it too.
    pmi_fd: int | None
    joined: tuple[Channel, Seat] | None
    # Where MPI carries the hub's addresses, the watcher answers the roll call once boot has them.
    join: Callable[[str], tuple[Channel, Seat, Plan]] | None = None


def start(post: Post) -> tuple[int, dict[str, int]]:
    """The watcher's pid, and boot's ends of the connections to it."""
    ours, theirs = socket.socketpair()
    dumps, dump_here = os.pipe()
    pid, note = os.getpid(), exit_note.create()
    held = [ours.fileno(), dumps, note, post.pmi_fd, post.joined[0].fileno() if post.joined else None]
    keep = [fd for fd in held if fd is not None]
    watcher = spawn("trampoline-eye", lambda: Watcher(post, Rank(pid, note), Channel(ours), dumps).run(), keep)
    ours.close()
    os.close(dumps)
    return watcher, {"watcher": theirs.detach(), "dumps": dump_here} | ({} if note is None else {"note": note})


class Watcher:
    def __init__(self, post: Post, rank: Rank, boot: Channel, dumps: int) -> None:
        self._post, self._options, self._rank, self._boot, self._dumps = post, post.options, rank, boot, dumps
        self._loop = Loop()
        self._hub = Uplink(self._loop, post.options, post.rank, self._from_hub)
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK)
        self._phase: Message = {"name": "python", "hint": ""}
        self._farewell: Message = {}  # boot's last word
        self._end: End | None = None
        self._failed = False
        self._cancels = False  # srun would wait for a lost node's tasks, so one watcher cancels the step
        self._got_term = False
        self._dump = ""
        self._dumping = False
        self._idle_for = 0.0

    def run(self) -> None:
        os.set_blocking(self._dumps, False)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        signal_on_parent_death(PARENT_DIED)
        noted = [PARENT_DIED, *(signal.Signals[name] for name in verdict.SCHEDULER_SIGNALS)]
        unblock(dict.fromkeys(noted, lambda *_: None))
        self._loop.on_readable(self._signals, self._read_signals)
        self._loop.on_readable(self._dumps, self._read_dump)
        self._loop.listen(self._boot, self._from_boot, self._boot_is_silent)
        if self._post.joined:
            self._hub.connect(*self._post.joined)
        else:
            self._loop.after(self._options.init_timeout, self._give_up_on_mpi)
        if self._options.stall_timeout:
            self._tick()
        self._loop.after(0, self._look_at_rank)
        self._loop.run()

    def _read_signals(self) -> None:
        with suppress(BlockingIOError):
            for number in os.read(self._signals, 256):
                if number == PARENT_DIED:
                    self._loop.after(0, self._look_at_rank)  # after what boot has written
                else:
                    self._got_term |= number == signal.SIGTERM
                    self._hub.send("signalled", name=signal.Signals(number).name)

    def _from_boot(self, message: Message) -> None:
        kind = message.pop("type")
        if kind == "phase":
            self._phase = message
            self._hub.send("phase", **message)
        elif kind == "say" and self._hub.is_up:
            self._hub.send("say", **message)
        elif kind == "say" and self._post.rank == 0:
            say(message["text"])
        elif kind == "progress":
            self._set_idle(0)
        elif kind == "join":
            self._join(message["notice"])
        elif kind == "end":
            self._farewell = message
            self._report(End(**message["end"]), message["seconds"])

    def _join(self, notice: str) -> None:
        assert self._post.join
        try:
            channel, seat, plan = self._post.join(notice)
        except Problem as problem:
            say(str(problem))
            self._stop_soon(problem.status)
        except Stopped as stopped:
            self._stop_soon(stopped.status)
        else:
            self._hub.connect(channel, seat)
            self._boot.send("plan", plan=asdict(plan))

    def _give_up_on_mpi(self) -> None:
        if not self._hub.is_up and self._phase["name"] in ("python", "mpi"):
            where = f"rank {self._post.rank} on {self._post.host}"
            say(f"{where} waited {self._options.init_timeout:g} s for MPI to bring the hub's address.")
            self._stop_soon(1)

    def _boot_is_silent(self, _: OSError) -> None:
        # A program that lives on has closed its descriptors, or replaced itself from native code.
        self._report(self._death() if self._rank.is_dying() else End("unwatched"))

    def _look_at_rank(self) -> None:
        if self._rank.is_gone():
            self._report(self._death())
            if self._post.pmi_fd is not None and self._end and self._end.status:
                self._loop.after(_SUMMARY_WAIT, self._loop.stop)
            elif not self._cancels:
                self._loop.stop()

    def _death(self) -> End:
        end = self._rank.end()
        self._read_dump()
        if crash := stacks.crash_signal(self._dump):
            return End("signal", 128 + crash, stacks.frames(self._dump))
        # An MPI library that gives up may do so with any status.
        return replace(end, status=end.status or 1) if self._phase["hint"] else end

    def _report(self, end: End, seconds: object = None) -> None:
        if self._end:
            return
        self._end = end
        self._read_signals()
        self._hub.send("end", end=asdict(end), seconds=seconds)
        if not self._hub.is_up:
            self._release()
            if end.status and not self._failed and (end.kind in ("problem", "signal") or self._phase["hint"]):
                say(verdict.describe(self._post.rank, self._post.host, end, self._phase["hint"], self._options))

    def _release(self) -> None:
        if self._end:
            self._boot.send("release", excused=self._hub.is_up and not self._failed)
            if self._farewell.get("leave"):
                self._loop.stop()

    def _from_hub(self, message: Message) -> None:
        match message["type"]:
            case "release" | "dismissed":
                self._release()
            case "failed":
                self._cancels = bool(message.get("cancel") and self._post.step)
                self._stop_soon(message["status"])
            case "dump" if not self._end:
                self._ask_for_stack()

    def _stop_soon(self, status: int) -> None:
        if self._failed:
            return
        self._failed = True
        self._boot.send("failed", status=status)
        grace = self._options.grace if self._phase["name"] == "program" else 0
        self._loop.after(grace, self._terminate)
        self._loop.after(grace + self._options.kill_after, self._kill)

    def _terminate(self) -> None:
        if self._end and self._end.kind != "unwatched":  # it is already on its way out
            if self._farewell.get("finalizing"):
                self._rank.send(signal.SIGHUP)  # see boot/mpi.py
        elif not self._rank.handles(signal.SIGTERM):
            if not self._cancels:  # Slurm would clear this node, watcher and all
                self._make_exit(signal.SIGTERM)
        elif not self._got_term:
            self._rank.send(signal.SIGTERM)

    def _kill(self) -> None:
        if self._cancels and self._post.step:
            self._cancels = False
            with suppress(OSError):
                os.posix_spawnp("scancel", ["scancel", "--quiet", self._post.step], os.environ)
            self._loop.after(2, self._kill)
        else:
            self._look_at_rank()
            self._make_exit(signal.SIGKILL)

    def _make_exit(self, number: int) -> None:
        """srun returns the highest status, so boot first gets the chance to exit with the failed rank's."""
        asked = self._boot.send("exit")
        self._loop.after(2 if asked else 0, lambda: self._rank.send(number))

    def _ask_for_stack(self) -> None:
        def answer() -> None:
            self._hub.send("stack", text=stacks.frames(self._dump))
            self._dumping = False

        self._dump, self._dumping = "", True
        self._rank.send(signal.SIGURG)
        self._loop.after(0.5, answer)

    def _read_dump(self) -> None:
        try:
            data = os.read(self._dumps, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            return self._loop.forget(self._dumps)
        self._dump = (self._dump + data.decode(errors="replace"))[-(1 << 16) :]
        if stacks.crash_signal(self._dump):
            # Do not wait for the death: a core dump can take minutes.
            complete = "Extension modules" in self._dump
            self._loop.after(0 if complete else 0.5, lambda: self._report(self._death()))
        elif not self._dumping and b"most recent call first" in data:
            self._hub.send("stacks wanted")

    def _tick(self) -> None:
        assert self._options.stall_timeout
        step = min(1.0, self._options.stall_timeout / 4)
        if self._phase["name"] == "program" and not self._rank.is_suspended():
            self._set_idle(self._idle_for + step)
        self._loop.after(step, self._tick)

    def _set_idle(self, seconds: float) -> None:
        assert self._options.stall_timeout
        # Boot looks for progress once a step, and the first step counts in full: allow for both.
        limit = self._options.stall_timeout + 2 * min(1.0, self._options.stall_timeout / 4)
        if (seconds >= limit) != (self._idle_for >= limit):
            self._hub.send("idle", idle=seconds >= limit)
        self._idle_for = seconds
