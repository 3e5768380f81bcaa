"""The process that imports torch once for a task, and forks its ranks."""

import importlib
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

from .. import linux
from ..errors import LaunchError
from ..ipc import messages as m
from ..ipc.channel import Channel
from ..plan.apply import enter
from . import settings
from .imports import import_torch, without_collection
from .patches import guard
from .patches.module_scan import without_module_scan
from .patches.mpi4py_init import held_back

_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg", "/dev/accel", "/dev/infiniband")


def serve(config: m.BootConfig) -> m.BootConfig:
    """Returns in each forked rank, with that rank's configuration."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the supervisor speaks for the job
    supervisor, channel = os.getppid(), Channel(socket.socket(fileno=config.fds.supervisor))
    try:
        _load(config)
        reason = _unsafe_reason()
    except Exception as error:  # each rank meets it again, and reports it
        reason = str(error).partition("\n")[0] if isinstance(error, LaunchError) else f"importing failed ({error!r})"
    channel.send(m.Preloaded(reason))
    request = _fork_on_request(channel)
    while os.getppid() != supervisor and linux.stat(supervisor):
        time.sleep(0.003)
    linux.die_with_parent(supervisor)
    channel.close()
    assert request.plan and config.plan
    # Those that all ranks share are set already, and `env X=1 python` may have changed them since.
    own = {name: value for name, value in request.plan.variables.items() if config.plan.variables.get(name) != value}
    config = enter(replace(request, plan=replace(request.plan, variables=own), fds=request.fds.renumbered(channel.fds)))
    _reseed()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return config


def _load(config: m.BootConfig) -> None:
    with without_collection(), settings.applied(sys.argv[1:]):
        if config.options.mpi_init is not False:  # libmpi must come before torch's libraries
            with suppress(ImportError, RuntimeError, OSError), held_back():
                importlib.import_module("mpi4py.MPI")
        import_torch("--preload")
        guard.install()
        with without_module_scan():
            importlib.import_module("torch._dynamo")  # DDP and every optimizer import it, and it costs as much as torch
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()


def _unsafe_reason() -> str:
    if not (probe := os.fork()):  # OpenBLAS ends its threads before a fork
        os._exit(0)
    os.waitpid(probe, 0)
    for _ in range(20):  # a thread that has been joined may still be listed for a moment
        if len(os.listdir("/proc/self/task")) == 1:
            break
        time.sleep(0.01)
    else:
        return "the imports have started a thread"
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (path := os.readlink(f"/proc/self/fd/{fd}")).startswith(_DEVICES):
                return f"the imports have opened {path}"
    mpi = sys.modules.get("mpi4py.MPI")
    return "the imports have started MPI" if mpi and mpi.Is_initialized() else ""


def _fork_on_request(channel: Channel) -> m.BootConfig:
    """A child forks one attempt's ranks and exits, so that they pass to the supervisor, which is a subreaper."""
    with suppress(OSError):
        while channel.socket.recv(1, socket.MSG_PEEK):
            if middle := os.fork():
                if os.waitpid(middle, 0)[1]:
                    break
                continue
            while isinstance(request := channel.receive_one(), m.BootConfig):
                if not (pid := os.fork()):
                    return request
                channel.send(m.Forked(pid))
                while channel.fds:
                    os.close(channel.fds.pop())
            os._exit(0)
    os._exit(1)


def _reseed() -> None:
    """Forked ranks would all draw the same numbers. Python's `random` reseeds itself."""
    sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
