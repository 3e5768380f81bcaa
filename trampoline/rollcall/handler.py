"""A rendezvous of torch's (c10d, etcd-v2), run in a helper process so that the wrapper never imports torch."""

import os
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..errors import Problem
from ..options import Options
from . import network
from .wire import Channel, Message

DEFAULT_PORT = 29400  # c10d's


class Handler:
    """The helper may host the rendezvous's store, so it must stay until the roll call is over."""

    def __init__(self, boot: Sequence[str], options: Options, endpoint: str, run_id: str, size: int) -> None:
        self._options, self._endpoint, self._size = options, endpoint, size
        host, port = network.split_endpoint(endpoint) if options.rdzv_backend == "c10d" else ("", None)
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                boot,
                env={**os.environ, "_TRAMPOLINE_HANDLER": str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                stderr=None if options.verbose else subprocess.DEVNULL,
            )
        ours.settimeout(options.init_timeout)
        self._channel = Channel(ours)
        self._channel.send(
            "meet",
            backend=options.rdzv_backend,
            endpoint=endpoint,
            host=host,
            port=port or DEFAULT_PORT,
            run_id=run_id,
            size=size,
            conf=options.rdzv_conf or {},
            timeout=options.init_timeout,
        )

    def rank(self) -> int:
        return int(self._reply()["rank"])

    def share(self, notice: Any) -> Any:
        """Rank 0 passes a value and the others None. All get rank 0's."""
        self._channel.send("share", notice=notice)
        return self._reply()["notice"]

    def close(self) -> None:
        self._channel.close()
        with suppress(OSError):
            self._process.kill()
        self._process.wait()

    def _reply(self) -> Message:
        name = f"the {self._options.rdzv_backend} rendezvous at {self._endpoint}"
        try:
            reply = self._channel.receive_one()
        except TimeoutError:
            cause = f"{name} did not gather {self._size} ranks within {self._options.init_timeout:g} s."
            fix = "start every rank with the same endpoint, id and world size; one must run on the endpoint's host"
            raise Problem(cause, fix) from None
        except OSError:
            raise Problem(f"the helper for {name} died.", "pass -v to see its output") from None
        if reply["type"] == "problem":
            raise Problem(reply["text"])
        return reply
