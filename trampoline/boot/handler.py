"""The helper process that rollcall/handler.py starts."""

import os
import signal
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ..errors import Problem
from ..rollcall import network
from ..rollcall.wire import Channel, Message
from ..watch.spawn import signal_on_parent_death
from .imports import import_torch


def serve(fd: int) -> None:
    signal_on_parent_death(signal.SIGKILL)
    channel = Channel(socket.socket(fileno=fd))
    request = channel.receive_one()
    try:
        *_keep, info = _meet(request)
        channel.send("rank", rank=info.rank)
        if notice := channel.receive_one()["notice"]:
            info.store.set("trampoline/hub", notice)
        channel.send("shared", notice=info.store.get("trampoline/hub").decode())
    except Problem as problem:
        channel.send("problem", text=str(problem))
    except Exception as error:
        reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        cause = f"the {request['backend']} rendezvous at {request['endpoint']} failed: {reason}"
        channel.send("problem", text=str(Problem(cause, "check --rdzv-endpoint and --rdzv-conf; -v shows more")))
    with suppress(OSError):
        channel.receive_one()
    os._exit(0)


def _meet(request: Message) -> tuple[Any, ...]:
    torch = import_torch("--rdzv-backend " + request["backend"])
    from torch.distributed.elastic import rendezvous

    backend, size, seconds = request["backend"], request["size"], int(request["timeout"]) + 5
    known = sorted(rendezvous.rendezvous_handler_registry._registry)
    if backend not in known:
        names = ", ".join(sorted({*known, "file", "mpi"}))
        raise Problem(f"there is no rendezvous named {backend!r}.", f"give --rdzv-backend one of {names}")
    # The roll call finds rank 0's address, so torch need not start a second store there.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    conf = {"join_timeout": seconds, "read_timeout": seconds, "timeout": seconds, **request["conf"]}
    server = None
    if backend == "c10d" and "is_host" not in conf and conf.get("store_type", "tcp") == "tcp":
        # torch goes by the host's name, and so misses a node's second name. Of a node's ranks, one gets the port.
        conf["is_host"] = False
        if network.is_local(request["host"]):
            with suppress(RuntimeError):
                server = torch.distributed.TCPStore(
                    request["host"], request["port"], is_master=True, timeout=timedelta(seconds=seconds)
                )
    parameters = rendezvous.RendezvousParameters(backend, request["endpoint"], request["run_id"], size, size, **conf)
    handler = rendezvous.rendezvous_handler_registry.create_handler(parameters)
    return server, handler, handler.next_rendezvous()
