"""The rank's end of the connection to its watcher."""

import _thread
import faulthandler
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..errors import say
from ..plan.plan import Handover, Plan
from ..rollcall.wire import Channel, Message, encode
from ..watch import exit_note
from ..watch.spawn import reap
from . import progress

_VERDICT_WAIT = 10.0  # seconds that an ending rank waits for the hub's answer
_PROBE_WAIT = 2.0
_DRAIN = 0.25  # once a task has died of SIGKILL, srun drops what is written just before the last one ends


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


class Link:
    """A thread listens to the watcher. It can run while the main thread is inside MPI or gloo."""

    def __init__(self, handover: Handover) -> None:
        self.versions: dict[str, str] = {}
        self.failed_status: int | None = None  # of the job's first failure, once it is known
        self.on_stop: Callable[[int], object] = os._exit
        self._handover, self._options = handover, handover.options
        self._fds = dict(handover.fds)
        self._console = self._fds.get("stderr", 2)
        self._phase, self._since = "python", time.monotonic()
        self._seconds = {"wrapper": time.time() - handover.started}
        self._replies: list[Message] = []
        self._reply_came = _thread.allocate_lock()
        self._reply_came.acquire()
        self._channel: Channel | None = None
        self._dumping = False
        self._catching_crashes = False
        os.register_at_fork(after_in_child=self._forked)
        if "note" in self._fds:
            exit_note.write_at_exit(self._fds.pop("note"))
        if "watcher" in self._fds:
            self._channel = Channel(socket.socket(fileno=self._fds.pop("watcher")))
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals are the program's
            _thread.start_new_thread(self._listen, (self._channel,))
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @property
    def is_watched(self) -> bool:
        return self._channel is not None

    def phase(self, name: str, hint: str = "") -> str:
        """Enter a phase, and return the last one. `hint` is shown if the rank dies in it."""
        last = self._phase if name == self._phase else self._close_phase()
        self._phase = name
        self._send("phase", name=name, hint=hint, seconds=self._seconds, versions=self.versions)
        return last

    def say_once(self, text: str) -> None:
        """Once for the job, however many ranks say it."""
        if not self._send("say", text=text) and self._handover.rank == 0:
            say(text, self._console)

    def say(self, text: str) -> None:
        say(text, self._console)

    def join(self, notice: str) -> Plan:
        reply = self._ask(None, "join", notice=notice)
        if "plan" not in reply:
            raise SystemExit(self.failed_status or 1)
        return Plan(**reply["plan"])

    def ready(self) -> None:
        self.phase("program")
        if not self._channel:
            return
        if not self._options.stays_watched(self._handover.size):
            return self.leave()
        # A Python handler could not run inside an MPI or gloo call. These need no GIL.
        faulthandler.register(signal.SIGURG, self._fds["dumps"], all_threads=False)
        self._dumping = True
        if not faulthandler.is_enabled():
            faulthandler.enable(self._fds["dumps"], all_threads=False)
            self._catching_crashes = True

    def leave(self) -> None:
        """Send the helpers away, while the rank goes on."""
        reply = self._ask(_VERDICT_WAIT, "end", end={"kind": "unwatched"}, seconds=self._seconds, leave=True)
        if self.failed_status is not None:
            raise SystemExit(self.failed_status)
        if reply:
            for pid in self._handover.helpers:
                reap(pid)
        self._let_go()

    def end(self, end: dict[str, Any], finalizing: bool = False) -> bool | None:
        """Say how the rank ends. True if the hub excuses it, and None if nobody listened."""
        if self._channel:
            flush()  # the wait that follows, here or in MPI_Finalize, may end in a kill
        self._close_phase()
        fields = {"end": end, "seconds": self._seconds, "finalizing": finalizing}
        reply = self._ask(_VERDICT_WAIT, "end", **fields)
        if not reply and "hub" in self._fds:  # the watcher is dead, and the hub would take silence for a crash
            with suppress(OSError):
                os.write(self._fds["hub"], encode("end", **fields))
        if "beacon" in self._fds and not reply.get("excused") and self.failed_status is None:
            time.sleep(_PROBE_WAIT)  # the hub may have just died, and peers are about to see if this rank has too
        return bool(reply.get("excused")) if reply else None

    def _close_phase(self) -> str:
        now = time.monotonic()
        spent, self._since = now - self._since, now
        self._seconds[self._phase] = self._seconds.get(self._phase, 0) + spent
        if self._options.verbose:
            self.say(f"rank {self._handover.rank}: {self._phase} took {spent:.3f} s")
        return self._phase

    def _send(self, kind: str, **fields: object) -> bool:
        channel = self._channel
        return bool(channel and channel.send(kind, **fields))

    def _ask(self, timeout: float | None, kind: str, **fields: object) -> Message:
        """The watcher's answer. News of a failure counts as one, and none comes from a dead watcher."""
        if not self._send(kind, **fields):
            return {}
        if self.failed_status is not None:
            return {"type": "failed"}
        self._reply_came.acquire(timeout=timeout or -1)
        return self._replies.pop() if self._replies else {}

    def _answer(self, reply: Message) -> None:
        self._replies.append(reply)
        with suppress(RuntimeError):
            self._reply_came.release()

    def _listen(self, channel: Channel) -> None:
        stall = self._options.stall_timeout
        poll = select.poll()
        poll.register(channel, select.POLLIN)
        seen = None
        try:
            while True:
                if poll.poll(min(1000, stall * 250) if stall else None):
                    for message in channel.receive():
                        self._heard(message)
                elif self._phase == "program" and (now := progress.mark()) != seen:
                    seen = now
                    channel.send("progress")
        except OSError:
            self._channel = None
            channel.socket.detach()  # the program may have closed it, and its number may be in use again
            with suppress(RuntimeError):
                self._reply_came.release()

    def _heard(self, message: Message) -> None:
        if message["type"] in ("failed", "exit"):
            flush()  # mpirun may be about to kill this rank
            time.sleep(_DRAIN)
        if message["type"] == "exit":
            flush()
            self.on_stop(self.failed_status or 1)
        if message["type"] == "failed":
            self.failed_status = message["status"]
        self._answer(message)

    def _forked(self) -> None:
        """A child must not keep a dead rank's connections open."""
        if self._channel:
            self._channel.close()
        self._let_go()

    def _let_go(self) -> None:
        if self._dumping:
            faulthandler.unregister(signal.SIGURG)
        if self._catching_crashes:
            faulthandler.disable()
        self._dumping = self._catching_crashes = False
        self._channel = None
        for name in ("dumps", "hub", "beacon"):
            if name in self._fds:
                with suppress(OSError):
                    os.close(self._fds.pop(name))
