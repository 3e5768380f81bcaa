"""The template's life: it runs the imports of the program's beginning once, and then forks a rank for each request."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace

from ...plan.apply import enter
from ...protocol import messages as m
from ...protocol.channel import Channel
from ...system import linux, processes
from ..patches.dist import DistPatches
from ..program import Program
from .imports import Imports


def serve(config: m.BootConfig, program: Program, patches: DistPatches) -> m.BootConfig:
    """Does the imports, and then forks on request. It returns in each forked rank, with that rank's configuration."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the supervisor speaks for the job
    supervisor, channel = os.getppid(), Channel(socket.socket(fileno=config.fds.supervisor))
    imports = Imports(config, program, channel)
    patches.answer_from(lambda: imports.give_up("asks about the process group"))
    channel.send(m.Preloaded(shared=imports.run()))
    request = _fork_on_request(channel)
    while os.getppid() != supervisor and processes.stat(supervisor):
        time.sleep(0.003)
    linux.die_with_parent(supervisor)
    channel.close()
    assert request.plan and config.plan
    # Those that all ranks share are set already, and `env X=1 python` or an import may have changed them since.
    own = {name: value for name, value in request.plan.variables.items() if config.plan.variables.get(name) != value}
    config = enter(
        replace(request, plan=replace(request.plan, variables=own), fds=request.fds.renumbered(channel.take_fds()))
    )
    if config.is_resumed:
        sys.argv += config.options.resume_args
        sys.orig_argv += config.options.resume_args
    imports.make_own()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return config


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
                for fd in channel.take_fds():
                    os.close(fd)
            os._exit(0)
    os._exit(1)
