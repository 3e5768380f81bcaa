"""The template's imports. None can be undone, so after an unsafe one the supervisor starts another template."""

import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NoReturn

from ... import torch_compat
from ...errors import LaunchError
from ...protocol import messages as m
from ...protocol.channel import Channel
from ...system import linux, processes
from ..mpi.library import load_library
from ..patches.import_hooks import after_import
from ..patches.module_scan import without_module_scan
from ..process import gpu
from ..program import Program
from ..source.modules import package_of
from . import dynamo, watch
from .beginning import Beginning
from .generators import Generators
from .scope import Stop
from .settings import Settings
from .temporary import TemporaryDirectories

_DYNAMO = "import torch._dynamo"


class Imports:
    """Runs the imports of the program's beginning, under the watch."""

    def __init__(self, config: m.BootConfig, program: Program, channel: Channel) -> None:
        assert config.preload
        self._config, self._preload, self._program, self._channel = config, config.preload, program, channel
        self._rank_variables = set(config.preload.rank_variables)
        self._settings = Settings(self._rank_variables)
        self._beginning = Beginning(program, self._settings, self._share)
        self._generators = Generators()
        self._directories = TemporaryDirectories()
        self._output: dict[int, bytes] = {}  # what the imports have printed, by descriptor
        self._files: dict[int, str] = {}  # those that were open before the first
        self._statement = "Python's start-up"
        self._is_at_dynamo = False
        self._count = 0
        self._safe_count = 0  # how many have gone well, once torch is among them

    def run(self) -> str:
        """Returns what has been shared, and up to where, in words."""
        for name in self._rank_variables:  # tqdm looks at every variable, in search of its own
            os.environ.pop(name, None)
        gc.disable()
        with self._holding_output(), ExitStack() as undo:
            if self._config.options.mpi_init is not False:  # libmpi must come before torch's libraries
                load_library()
            self._files = processes.open_files()
            undo.enter_context(without_module_scan())
            undo.enter_context(self._generators.watching())
            undo.enter_context(self._directories.watching(self.give_up))
            undo.enter_context(watch.watching(self._rank_variables, self._program.directory, self.give_up))
            undo.enter_context(self._settings.for_a_while())
            after_import("torch", functools.partial(_count_gpus_in_a_child, undo))
            self._check()
            stop = self._beginning.read()
            if "torch" not in sys.modules:
                where = f"{stop} could change an import, and comes before torch's" if stop else ""
                self._decline(where or "the program does not begin by importing torch")
            # Triton reads its variables in C, where dynamo.py cannot follow them, and Dynamo imports it.
            if self._preload.with_dynamo and b"TRITON_" not in self._program.source():
                self._execute(_DYNAMO, is_hidden=True)
        gc.freeze()
        gc.enable()
        return f"the ranks share {', '.join(self._beginning.shared)}" + (f", up to {stop}." if stop else ".")

    def make_own(self) -> None:
        """In a forked rank: give it what it would have after doing the imports itself."""
        self._generators.reseed()
        self._directories.make_anew()
        for fd, data in self._output.items():
            with suppress(OSError):
                os.write(fd, data)

    def give_up(self, what: str) -> NoReturn:
        """Ends the template, because the current import has done `what`."""
        self._decline(f"{self._statement} {what}", self._safe_count)

    def _share(self, statement: str) -> None:
        if self._count == self._preload.max_imports:
            raise Stop
        self._count += 1
        self._execute(statement)

    def _execute(self, statement: str, is_hidden: bool = False) -> None:
        self._statement, self._is_at_dynamo, modules = f"`{statement}`", is_hidden, len(sys.modules)
        try:
            dynamo.preload() if is_hidden else exec(statement, {"__name__": "__main__"})
        except LaunchError as error:  # each rank meets it again, and reports it
            self._decline(str(error).partition("\n")[0])
        except BaseException as error:
            if is_hidden or not _lacks_name(error, statement):
                self.give_up(f"raises {type(error).__name__}")
            raise
        finally:
            if is_hidden or len(sys.modules) != modules:
                self._check()
        if "torch" in sys.modules:
            self._safe_count = self._count

    def _check(self) -> None:
        if what := watch.what_a_fork_would_break(self._files):
            self.give_up(what)
        if name := self._settings.overruled():
            self.give_up(f"changes {name}, which the program has set")

    def _decline(self, reason: str, safe_count: int = 0) -> NoReturn:
        retry = replace(self._preload, max_imports=safe_count, with_dynamo=not self._is_at_dynamo)
        self._channel.send(m.Preloaded(reason, retry if safe_count and retry != self._preload else None))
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


def _lacks_name(error: BaseException, statement: str) -> bool:
    """Whether a library that has loaded whole only lacks what is asked of it, as in another of its versions."""
    package = package_of(statement.split()[1].rstrip(";"))
    if isinstance(error, AttributeError):
        return ";" in statement
    return isinstance(error, ImportError) and package in sys.modules and package_of(error.name or "") == package


def _count_gpus_in_a_child(undo: ExitStack) -> None:
    """diffusers and others ask `torch.cuda.is_available()` as they load. That starts the driver, which no fork has."""
    torch = sys.modules["torch"]
    if gpu.built_for(torch) != "cuda":
        return
    real = getattr(torch._C, torch_compat.CUDA_COUNT)
    count = functools.cache(lambda: int(gpu.ask_in_child(lambda: str(real()))))  # the driver too reads its mask once
    undo.enter_context(watch.replaced(torch._C, torch_compat.CUDA_COUNT, count))
