"""The helper process that rendezvous/torch_handler.py starts."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ... import torch_compat
from ...errors import LaunchError
from ...protocol.channel import Channel
from ...protocol.messages import Endpoint, TorchError, TorchRank, TorchRendezvous, decode, encode
from ...rendezvous.endpoint import C10D_PORT
from ...system import handover, linux, network
from ..patches.torch_import import import_torch
from .wrappers import tcp_store


def serve(name: str) -> None:
    linux.die_with_parent(os.getppid())
    channel = Channel(handover.connect(name))
    request = channel.receive_one()
    assert isinstance(request, TorchRendezvous)
    try:
        *_keep, info = _meet(request)
        channel.send(TorchRank(info.rank))
        if isinstance(endpoint := channel.receive_one(), Endpoint):
            info.store.set("trampoline/endpoint", encode(endpoint))
        channel.send(decode(info.store.get("trampoline/endpoint"), Endpoint))
    except LaunchError as error:
        channel.send(TorchError(str(error)))
    except Exception as error:
        reason = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
        cause = f"the {request.backend} rendezvous at {request.endpoint} failed: {reason}"
        channel.send(TorchError(str(LaunchError(cause, "check --rdzv-endpoint and --rdzv-conf; -v shows more"))))
    with suppress(OSError):
        channel.receive_one()
    os._exit(0)


def _meet(request: TorchRendezvous) -> tuple[Any, ...]:
    import_torch("--rdzv-backend " + request.backend)
    from torch.distributed.elastic import rendezvous

    backend, size, seconds = request.backend, request.size, int(request.timeout) + 5
    known = torch_compat.rendezvous_names()
    if backend not in known:
        names = ", ".join(sorted({*known, "file", "mpi"}))
        raise LaunchError(f"there is no rendezvous named {backend!r}.", f"give --rdzv-backend one of {names}")
    # The coordinator finds rank 0's address, so torch need not start a second store there.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    conf = {"join_timeout": seconds, "read_timeout": seconds, "timeout": seconds, **request.conf}
    server = None
    if backend == "c10d" and "is_host" not in conf and conf.get("store_type", "tcp") == "tcp":
        # torch goes by the host's name, and so misses a node's second name. Of a node's ranks, one gets the port.
        conf["is_host"] = False
        host, port = network.split_endpoint(request.endpoint)
        if network.is_local(host):
            with suppress(RuntimeError):
                server = tcp_store(host, port or C10D_PORT, is_master=True, timeout=timedelta(seconds=seconds))
    parameters = rendezvous.RendezvousParameters(backend, request.endpoint, request.run_id, size, size, **conf)
    handler = rendezvous.rendezvous_handler_registry.create_handler(parameters)
    return server, handler, handler.next_rendezvous()
