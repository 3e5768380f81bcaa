"""Sends and receives over MPI. These overtake collectives, as in torch's own backends."""

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..torch_compat import hide_from_dynamo
from .base import BadCall
from .polling import wait_until
from .staging import Staging
from .work import ONE_AT_A_TIME

_SWEEP = 2e-3


class Transfers:
    """A group's transfers. MPI moves data only while it is called, so a thread tests those that nobody waits for.

    torch's tags go up to 2^31, and MPI's may end at 32767. A larger one travels in a message of its own.
    """

    def __init__(self, module: Any, comm: Any, timeout: Callable[[], float]) -> None:
        self.mpi, self.memory, self.timeout, self._comm = module, Staging(module), timeout, comm
        self.completed = 0
        self._threads_allowed = module.Query_thread() == module.THREAD_MULTIPLE
        self.lock = threading.RLock() if self._threads_allowed else ONE_AT_A_TIME
        self.open: dict[Transfer, None] = {}  # MPI uses their memory, whether or not the program keeps them
        self._unmatched: dict[Transfer, Callable[[], Any]] = {}  # receives that MPI cannot be asked to match
        self._tag_of_tags = module.COMM_WORLD.Get_attr(module.TAG_UB)
        self._wide_tag = self._tag_of_tags - 1
        self._arrived: dict[tuple[int, int], deque[Any]] = {}  # by sender and wide tag
        # MPICH 5.0.2 over UCX never matches MPI_ANY_SOURCE with a message from another node.
        self._matches_any_source = "ch4:ucx" not in module.Get_library_version()
        self._sweeper: threading.Thread | None = None
        self._wanted, self._closed = threading.Event(), False

    def send(self, tensor: Tensor, peer: int, tag: int) -> "Transfer":
        self._check(peer, tag)
        transfer = Transfer(self, self.memory.stage(tensor), None)
        with self.lock:
            transfer.requests = [self.memory.post(self._comm.Isend, transfer.staged, peer, min(tag, self._wide_tag))]
            if tag >= self._wide_tag:
                transfer.requests.append(self._comm.Isend(array("q", [tag]), peer, self._tag_of_tags))
            return self._follow(transfer)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> "Transfer":
        self._check(peer or 0, tag)
        transfer = Transfer(self, self.memory.stage_output(tensor), tensor)
        with self.lock:
            if tag < self._wide_tag and (peer is not None or self._matches_any_source):
                source = self.mpi.ANY_SOURCE if peer is None else peer
                transfer.requests = [self.memory.post(self._comm.Irecv, transfer.staged, source, tag)]
            else:
                peers = range(self._comm.size) if peer is None else [peer]
                self._unmatched[transfer] = lambda: next(filter(None, map(partial(self._probe, tag), peers)), None)
            return self._follow(transfer)

    def match(self) -> None:
        """Posts those receives that MPI could not be asked to match, once their message has come."""
        for transfer, probe in list(self._unmatched.items()):
            if message := probe():
                del self._unmatched[transfer]
                transfer.requests = [self.memory.post(message.Irecv, transfer.staged)]

    def close(self) -> None:
        self._closed = True
        self._wanted.set()
        if self._sweeper:
            self._sweeper.join()

    def _check(self, peer: int, tag: int) -> None:
        if not 0 <= peer < self._comm.size or tag < 0:
            raise BadCall(f"expected a rank below {self._comm.size} and a tag from 0 up, but got {peer} and {tag}")

    def _probe(self, tag: int, peer: int) -> Any:
        if tag < self._wide_tag:
            return self._comm.Improbe(peer, tag)
        while label := self._comm.Improbe(peer, self._tag_of_tags):
            label.Recv(found := array("q", [0]))
            self._arrived.setdefault((peer, found[0]), deque()).append(self._comm.Mprobe(peer, self._wide_tag))
        messages = self._arrived.get((peer, tag))
        if messages and len(messages) == 1:
            del self._arrived[peer, tag]
        return messages.popleft() if messages else None

    def _follow(self, transfer: "Transfer") -> "Transfer":
        self.open[transfer] = None
        if not self._threads_allowed:
            self._sweep()
        elif not transfer.is_completed():
            self._wanted.set()
            if not self._sweeper:
                self._sweeper = threading.Thread(target=self._keep_sweeping, name="trampoline-mpi-p2p", daemon=True)
                self._sweeper.start()
        return transfer

    def _sweep(self) -> None:
        for transfer in list(self.open):
            transfer.is_completed()

    def _keep_sweeping(self) -> None:
        while self._wanted.wait() and not self._closed:
            time.sleep(_SWEEP)
            if self.mpi.Is_finalized():
                return
            self._sweep()
            with self.lock:
                if not (self.open or self._closed):
                    self._wanted.clear()


class Transfer(dist.Work):
    """One send or receive that has been started."""

    def __init__(self, group: Transfers, staged: Tensor, output: Tensor | None) -> None:
        super().__init__()
        self.staged: Any = staged
        self.requests: list[Any] = []
        self._group, self._output, self._status = group, output, group.mpi.Status()
        self._error: Exception | None = None

    def is_completed(self) -> bool:
        group = self._group
        with group.lock:
            if self not in group.open:
                return True
            try:
                group.match()
                if not (self.requests and all(request.Test(self._status) for request in self.requests)):
                    return False
                if self._output is not None:
                    group.memory.unstage(self._output, self.staged)
            except RuntimeError as error:  # such as a message that is longer than the tensor
                self._error = RuntimeError(f"the transfer failed: {error}")
            self._output = self.staged = None
            del group.open[self]
            group.completed += 1
            return True

    @hide_from_dynamo
    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._group.timeout()
        if not wait_until(self.is_completed, lambda: seconds):
            raise RuntimeError(f"the transfer did not complete within {seconds:g} s")
        if self._error:
            raise self._error
        return True

    def _source_rank(self) -> int:
        return int(self._status.source)
