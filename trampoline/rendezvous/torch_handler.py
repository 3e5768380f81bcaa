"""A rendezvous of torch's (c10d, etcd-v2), run in a helper process so that the wrapper never imports torch."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from ..errors import LaunchError
from ..protocol.channel import Channel
from ..protocol.messages import Endpoint, EndpointWanted, TorchError, TorchRank, TorchRendezvous
from ..system import handover

T = TypeVar("T")

_POLL = 0.25


class TorchHandler:
    """Talks to the helper. That may host the rendezvous's store, so it must stay until all tasks have joined."""

    def __init__(self, request: TorchRendezvous, advice: str) -> None:
        self._request = request
        self._advice = advice

    def start(self, boot: Sequence[str], verbose: bool) -> None:
        """Starts the helper with the command `boot`, and has it join the rendezvous."""
        listener, name = handover.listen()
        with listener:
            self._process = subprocess.Popen(
                boot,
                env={**os.environ, "_TRAMPOLINE_HANDLER": name},
                stdin=subprocess.DEVNULL,
                stdout=2,
                stderr=None if verbose else subprocess.DEVNULL,
            )
            listener.settimeout(_POLL)
            ours = None
            while not ours:
                if self._process.poll() is not None:
                    raise self._died()
                with suppress(TimeoutError):
                    ours = handover.accept(listener)
        ours.settimeout(self._request.timeout)
        self._channel = Channel(ours)
        self._channel.send(self._request)

    def rank(self) -> int:
        """Waits for all tasks, and returns the rank that torch gives this one."""
        return self._reply(TorchRank).rank

    def share(self, endpoint: Endpoint | None) -> Endpoint:
        """The coordinator's task passes its endpoint, and all tasks get it."""
        self._channel.send(endpoint or EndpointWanted())
        return self._reply(Endpoint)

    def close(self) -> None:
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def _died(self) -> LaunchError:
        return LaunchError(f"the helper for the {self._request.backend} rendezvous died.", "pass -v to see its output")

    def _reply(self, kind: type[T]) -> T:
        request = self._request
        name = f"the {request.backend} rendezvous at {request.endpoint}"
        try:
            reply = self._channel.receive_one()
        except TimeoutError:
            cause = f"{name} did not gather {request.size} ranks within {request.timeout:g} s."
            fix = "start every rank with the same endpoint, id and world size; one must run on the endpoint's host"
            raise LaunchError(cause, self._advice or fix) from None
        except OSError:
            raise self._died() from None
        if isinstance(reply, TorchError):
            raise LaunchError(reply.text)
        assert isinstance(reply, kind)
        return reply
