"""The rank's end of the connection to its supervisor."""

import faulthandler
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal

from ..errors import log
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..system import handover, linux
from . import native
from .process.descriptors import PrivateFd
from .process.threads import start_thread
from .stdlib import _thread, os, select, socket, time

_RELEASE_WAIT = 10.0


class SupervisorClient:
    """Reports the rank's phases and its end, and takes the supervisor's messages.

    Once the program runs, nothing waits on this connection, so the program may close it.
    """

    def __init__(self, config: m.BootConfig) -> None:
        self._config = config
        self._socket, self._dumps, self.stdout, self.stderr = (
            PrivateFd(fd) if fd else None
            for fd in (config.fds.supervisor, config.fds.dumps, config.fds.stdout, config.fds.stderr)
        )
        self._phase, self._since = "python", time.monotonic()
        self._seconds = {"wrapper": time.time() - config.started}
        self.has_ended = False
        self.are_several_alone = False  # they take optimizer steps, and have no group
        self.lock = _thread.RLock()  # for sending, and for reading once the program runs
        self._job_failed = False
        self._is_group_wanted: bool | None = None
        self._reinits = 0  # rank 0's
        self._requests: list[m.SnapshotWanted] = []
        self._released = _thread.allocate_lock()
        self._has_enabled_faulthandler = False
        self._before_end: Callable[[], None] | None = None
        os.register_at_fork(after_in_child=self._disconnect)

    @property
    def is_connected(self) -> bool:
        return bool(self._socket and self._socket.get())

    @property
    def is_in_program(self) -> bool:
        return self._phase == "program"

    def send(self, message: m.Message, fds: Sequence[int] = ()) -> bool:
        with self._channel() as channel:
            if not channel:  # before the lock, which a forked child may find held
                return False
            with self.lock:
                return channel.send(message, fds)

    def send_after_shutdown(self, message: m.Message) -> None:
        """Sends a message once Python has shut down, or now where that cannot be done."""
        fd = self._socket and self._socket.get()
        if not (fd and native.write_after_shutdown(fd, m.encode(message))):
            self.send(message)

    def phase(self, name: str, hint: str = "") -> str:
        """Enter a phase, and return the last one. `hint` is shown if the rank dies in it."""
        last = self._phase if name == self._phase else self._close_phase()
        self._phase = name
        self.send(m.PhaseChanged(self._config.rank, name, hint, self._seconds))
        return last

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A phase of start-up. Once the program runs, the rank stays in `program`, and only the time is noted."""
        if not self.is_in_program:
            self.phase(name)
            yield
            return
        start = time.monotonic()
        self.send(m.Loading(self._config.options.init_timeout if name == "torch" else 0))
        try:
            yield
        finally:
            self.send(m.Loading(0))
        spent = time.monotonic() - start
        self._since += spent
        self._add_time(name, spent)

    def loaded(self, library: Literal["torch", "mpi"], version: str) -> None:
        self.send(m.Loaded(self._config.rank, library, version))

    def log_once(self, text: str) -> None:
        """Prints a line once for the job, however many ranks log it."""
        if not self.send(m.Notice(text)) and self._config.rank == 0:
            self.log(text)

    def log(self, text: str) -> None:
        log(text, (self.stderr and self.stderr.get()) or 2)

    def join(self, endpoint: m.Endpoint) -> m.Plan:
        """Have the supervisor join the rendezvous at an endpoint that MPI has carried."""
        self.send(endpoint)
        with self._channel() as channel, suppress(OSError):
            match channel and channel.receive_one():
                case m.Plan() as plan:
                    return plan
                case m.Stop(status):
                    raise SystemExit(status)
        raise SystemExit(1)

    def exit_on_stop(self, leave: Callable[[int], object]) -> None:
        """For a rank that is its launcher's own task: if start-up fails elsewhere, exit with that failure's status."""

        def listen() -> None:
            with self._channel() as channel, suppress(OSError):
                while channel:
                    if isinstance(message := channel.receive_one(), m.Stop) and not self.has_ended:
                        time.sleep(0.25)  # Slurm clears the node, and the summary must be out by then
                        leave(message.status)
            self._released.release()

        self._released.acquire()
        if not start_thread(listen):
            self._released.release()

    def ready(self) -> None:
        """Reports that the program is about to run. An unwatched rank then parts with its supervisor."""
        self.phase("program")
        if not self._config.watched:
            self._report(m.End("unwatched"))
            return
        with self._channel() as channel:
            if channel:  # the supervisor may run py-spy, also on a loader's workers
                allow = partial(linux.allow_reading_by, handover.peer(channel.socket).pid)
                allow()
                os.register_at_fork(after_in_child=allow)
        if self._dumps and (dumps := self._dumps.get()) and not faulthandler.is_enabled():
            faulthandler.enable(dumps)  # with all threads, since gloo aborts in one of its own
            self._has_enabled_faulthandler = True

    def call_before_end(self, function: Callable[[], None]) -> None:
        self._before_end = function

    def end(self, end: m.End, groups: Sequence[m.GroupState] = ()) -> bool:
        """Report how the program has ended. Returns whether a supervisor was there to hear it."""
        self._close_phase()
        return self._report(end, groups)

    def job_failed(self) -> bool:
        self._read()
        return self._job_failed

    def is_group_wanted(self) -> bool | None:
        """Whether another rank waits for this one to join the wrapper's group. None while that is open."""
        self._read()
        return False if self._job_failed else self._is_group_wanted

    def wait_for_reinit(self, count: int, seconds: float) -> None:
        """Waits until rank 0 has begun that many calls of `init_process_group` after its first."""
        self.wait_for(lambda: self._reinits >= count, seconds)

    def wait_for(self, has_come: Callable[[], bool], seconds: float) -> None:
        """Waits for what a message may bring, unless the job fails."""
        deadline = time.monotonic() + seconds
        while not has_come() and self.is_connected and not self._job_failed and time.monotonic() < deadline:
            self.wait(0.02)

    def wait(self, seconds: float) -> None:
        """Waits until a message may have come."""
        poll = select.poll()
        if fd := self._socket and self._socket.get():
            poll.register(fd, select.POLLIN)
        for _, events in poll.poll(seconds * 1000):
            if events == select.POLLIN:
                self._read()
            else:  # the supervisor is gone
                time.sleep(seconds)

    def take_requests(self) -> list[m.SnapshotWanted]:
        requests, self._requests = self._requests, []
        return requests

    def _read(self) -> None:
        """Takes the messages that have come, without waiting."""
        with self._channel() as channel, self.lock, suppress(OSError):
            while channel and channel.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                match channel.receive_one():
                    case m.Stop():
                        self._job_failed = True
                    case m.GroupWanted(is_wanted):
                        self._is_group_wanted = is_wanted
                    case m.SeveralAlone():
                        self.are_several_alone = True
                    case m.Reinitializing():
                        self._reinits += 1
                    case m.SnapshotWanted() as request:
                        self._requests.append(request)

    def _report(self, end: m.End, groups: Sequence[m.GroupState] = ()) -> bool:
        with self.lock:
            if self._before_end and not self.has_ended:
                self._before_end()
            self.has_ended = True
        sent = self.send(m.RankEnded(self._config.rank, end, self._seconds, groups=groups))
        if sent and not self._config.watched:  # the launcher may kill the detached supervisor with this rank
            self._released.acquire(timeout=_RELEASE_WAIT)
            self._disconnect()
        return sent

    def _close_phase(self) -> str:
        now = time.monotonic()
        spent, self._since = now - self._since, now
        self._add_time(self._phase, spent)
        return self._phase

    def _add_time(self, phase: str, seconds: float) -> None:
        self._seconds[phase] = self._seconds.get(phase, 0) + seconds
        if self._config.options.verbose:
            self.log(f"rank {self._config.rank}: {phase} took {seconds:.3f} s")

    @contextmanager
    def _channel(self) -> Iterator[Channel | None]:
        """The channel, if the program has not closed its descriptor."""
        fd = self._socket and self._socket.get()
        if not fd:
            yield None
            return
        connection = socket.socket(socket.AF_UNIX, fileno=fd)
        try:
            connection.setblocking(True)  # whatever the program's default timeout
            yield Channel(connection)
        finally:
            connection.detach()

    def _disconnect(self) -> None:
        """Closes this process's ends. A forked child does so too, since it is not the rank."""
        if self._has_enabled_faulthandler:
            self._has_enabled_faulthandler = False
            faulthandler.disable()
        for fd in filter(None, (self._socket, self._dumps)):
            fd.close()
