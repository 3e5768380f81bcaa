"""The template's life: it runs the program's leading imports once, and then forks a rank for each request."""

import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import NoReturn

from ...errors import LaunchError
from ...plan.apply import enter
from ...protocol import messages as m
from ...protocol.channel import Channel
from ...system import linux, processes
from ..mpi.library import load_library
from ..patches.dist import DistPatches
from ..process import collector
from ..program import Program
from . import dynamo, watch
from .generators import Generators
from .leading import Libraries, leading_imports


def serve(config: m.BootConfig, program: Program, patches: DistPatches) -> m.BootConfig:
    """Does the imports, and then forks on request. It returns in each forked rank, with that rank's configuration."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # the supervisor speaks for the job
    supervisor, channel = os.getppid(), Channel(socket.socket(fileno=config.fds.supervisor))
    imports = _Imports(config, channel)
    patches.answer_from(lambda: imports.give_up("asks about the process group"))
    imports.run(program)
    channel.send(m.Preloaded())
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


class _Imports:
    """Runs the leading imports. None can be undone, so after an unsafe one the supervisor starts another template."""

    def __init__(self, config: m.BootConfig, channel: Channel) -> None:
        assert config.preload
        self._config, self._preload, self._channel = config, config.preload, channel
        self._generators = Generators()
        self._output: dict[int, bytes] = {}  # what the imports have printed, by descriptor
        self._statement = "Python's start-up"
        self._is_at_dynamo = False
        self._safe_imports = 0  # how many have gone well, once torch is among them

    def run(self, program: Program) -> None:
        for name in self._preload.rank_variables:  # tqdm looks at every variable, in search of its own
            os.environ.pop(name, None)
        gc.disable()
        with self._holding_output():
            if self._config.options.mpi_init is not False:  # libmpi must come before torch's libraries
                load_library()
            libraries, files = Libraries(), processes.open_files()
            with self._generators.watching(), watch.watching(self._preload.rank_variables, libraries, self.give_up):
                self._check(files)
                for count, statement in enumerate(self._statements(program, libraries), 1):
                    self._execute(statement)
                    self._check(files)
                    if "torch" in sys.modules:
                        self._safe_imports = count
        if "torch" not in sys.modules:
            self._decline("the program does something else before it imports torch, or does not import it")
        collector.freeze_all_but_main()
        gc.enable()

    def make_own(self) -> None:
        """In a forked rank: give it what it would have after doing the imports itself."""
        self._generators.reseed()
        for fd, data in self._output.items():
            with suppress(OSError):
                os.write(fd, data)

    def give_up(self, what: str) -> NoReturn:
        """Ends the template, because the current import has done `what`."""
        self._decline(f"{self._statement} {what}", self._safe_imports)

    def _statements(self, program: Program, libraries: Libraries) -> Iterator[str | None]:
        """None stands for Dynamo, which comes last."""
        limit = self._preload.max_imports
        yield from islice(leading_imports(program, libraries), limit)
        # Triton reads its variables in C, where dynamo.py cannot follow them, and Dynamo imports it.
        if "torch" in sys.modules and self._preload.with_dynamo and b"TRITON_" not in program.source():
            yield None

    def _execute(self, statement: str | None) -> None:
        self._statement = f"`{statement or 'import torch._dynamo'}`"
        self._is_at_dynamo = statement is None
        try:
            if statement:
                exec(statement, {"__name__": "__main__"})
            else:
                dynamo.preload()
        except LaunchError as error:  # each rank meets it again, and reports it
            self._decline(str(error).partition("\n")[0])
        except BaseException as error:
            self.give_up(f"raises {type(error).__name__}")

    def _check(self, files_before: dict[int, str]) -> None:
        if what := watch.what_a_fork_would_break(files_before):
            self.give_up(what)

    def _decline(self, reason: str, safe_imports: int = 0) -> NoReturn:
        retry = replace(self._preload, max_imports=safe_imports, with_dynamo=not self._is_at_dynamo)
        self._channel.send(m.Preloaded(reason, retry if safe_imports and retry != self._preload else None))
        os._exit(0)

    @contextmanager
    def _holding_output(self) -> Iterator[None]:
        """Each rank prints it again, to its own logs. A terminal stays, since libraries ask whether they have one."""
        held = {fd: (os.dup(fd), linux.memory_file("output")) for fd in (1, 2) if not os.isatty(fd)}
        for fd, (_, memory) in held.items():
            os.dup2(memory, fd)
        yield
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        for fd, (original, memory) in held.items():
            self._output[fd] = os.pread(memory, os.fstat(memory).st_size, 0)
            os.dup2(original, fd)
            os.close(original)
            os.close(memory)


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
