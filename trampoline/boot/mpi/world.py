"""Starting MPI where it fits the launcher, and holding it to the launcher's rank and size."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ...errors import PARTIAL_MPI_INIT_FIX, LaunchError, Uncatchable
from ...plan.variables import publish
from ...protocol.messages import BootConfig, End, Finalizing, MpiStarted
from ...system.ranges import count_of
from .. import native
from ..client import SupervisorClient
from ..patches import exits, mpi4py_abort
from ..patches.import_hooks import around_import
from ..patches.mpi4py_init import held_back, redirect_init, setting
from ..stdlib import os, socket
from .library import advise, hide_module, identify, interfaces, keeping_sighup, loaded

_NO = ("0", "no", "off", "false")


class Mpi:
    """MPI in this rank: whether it starts, how it is checked against the launcher, and how it ends."""

    def __init__(self, config: BootConfig, client: SupervisorClient) -> None:
        self.family = self.library = ""  # known once the library is loaded
        self.started = False
        self._is_left_alone = False
        self._config, self._client = config, client
        self._pid = os.getpid()
        self._module: Any = None
        self._init_thread: Any = None  # mpi4py's own
        self._pmi: dict[str, str] = {}

    @property
    def fits(self) -> bool:
        """Whether the launcher offers what this library usually starts with."""
        return ("pmi" if self._config.pmi == "supervisor" else self._config.pmi) in interfaces(self.family)

    @keeping_sighup()
    def start(self) -> None:
        """Starts MPI if it is required or fits. Otherwise the program's own import of mpi4py starts it."""
        config, options = self._config, self._config.options
        required = options.mpi_init or "mpi" in (options.rdzv_backend, options.backend)
        if options.mpi_init is False:
            return
        if config.fds.pmi:  # kept from the program's children, which would take the rank's place in MPI
            self._pmi = {name: os.environ.pop(name) for name in ("PMI_FD", "PMI_RANK", "PMI_SIZE")}
            os.set_inheritable(config.fds.pmi, False)
            exits.install(self._before_exit, self._before_exec)
        if options.backend == "ucc":
            settings = {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
            publish({name: value for name, value in settings.items() if name not in os.environ})
        refused = os.environ.get("MPI4PY_RC_INITIALIZE", "").strip().lower() in _NO
        if required or options.backend == "ucc" or (config.pmi and not refused and importlib.util.find_spec("mpi4py")):
            self._client.phase("mpi")
            try:
                self.load()
            except LaunchError:
                if required:
                    raise
            else:
                # Under torchrun no MPI starts unasked, so it must not be what breaks or slows such a line.
                if required or (self.fits and (config.tool or not self._pmi)):
                    self._init()
                    return
                # Left alone. If the program imports it after all, that import runs the hook below.
                hide_module()
        if config.size > 1 or self._pmi:
            around_import("mpi4py.MPI", self._imported_by_program)

    def load(self) -> Any:
        """mpi4py's MPI module, not started by this call."""
        if not self._module:
            try:
                with held_back():
                    self._adopt(importlib.import_module("mpi4py.MPI"))
            except (ImportError, RuntimeError, OSError) as error:
                reason = str(error).partition("\n")[0]
                cause = f"MPI is needed, but {sys.executable} cannot load it through mpi4py ({reason})."
                fix = "install mpi4py and an MPI library for that Python, or point MPI4PY_LIBMPI at your libmpi"
                raise LaunchError(cause, fix) from None
        return self._module

    def require(self) -> Any:
        """mpi4py's MPI module, started."""
        if not self.load().Is_initialized():
            self._init()
        return self._module

    def leave_alone(self) -> None:
        """The program starts a world of its own, so an MPI that it starts need not match the launcher."""
        self._is_left_alone = True

    def advice(self) -> str:
        return advise(self.family, self._config.launcher, self._config.pmi)

    def broadcast(self, data: bytes) -> bytearray:
        """Returns rank 0's bytes, padded with spaces. mpi4py's `bcast` would pickle them."""
        buffer = bytearray(data.ljust(1 << 14))
        self._module.COMM_WORLD.Bcast(buffer)
        return buffer

    def finalize(self) -> None:
        self._client.send(Finalizing())
        if not self._module.Is_finalized():
            self._module.Finalize()

    def finalize_last(self) -> None:
        """Finalize once the interpreter is down, as mpi4py would: by then files are flushed and sockets closed."""
        if not self.started:
            return
        if self._module.Is_finalized() or not native.finalize_mpi_after_shutdown(self._module.__file__):
            self.finalize()
        else:
            self._client.send_after_shutdown(Finalizing())  # the last exit function to be added is the first to run

    def disconnect(self) -> None:
        """Skip MPI_Finalize. Launchers end a job whose PMIx client vanishes, and PMIx_Finalize is not collective."""
        if self.started and self._config.pmi == "pmix":
            for path in loaded("libpmix"):
                native.finalize_pmix(path)

    def _before_exit(self, status: int) -> None:
        """Call it before `os._exit`. The supervisor takes an exit that it has not been told of for MPI_Abort."""
        if not self.started:
            return
        if status & 0xFF:
            self._client.end(End("exit", status & 0xFF))
            self.disconnect()
        else:
            self.finalize()

    def _before_exec(self) -> dict[str, str]:
        """Ends MPI before an exec, or else returns the variables with which the next program can start it."""
        if not self.started:
            os.set_inheritable(int(self._pmi["PMI_FD"]), True)
            return self._pmi
        cause = "the program had called exec, and MPI cannot start a second time."
        self._client.phase("program", str(LaunchError(cause, "if it uses MPI only after that, pass --no-mpi-init")))
        self.finalize()
        return {}

    def _adopt(self, module: Any) -> None:
        self._module, self._init_thread = module, self._init_thread or module.Init_thread
        self.family, self.library = identify(module.Get_library_version())

    @contextmanager
    def _imported_by_program(self) -> Iterator[None]:
        """The context in which the program imports mpi4py.MPI. The wrapper makes the call of MPI_Init."""
        if os.getpid() != self._pid or self._is_left_alone:
            yield
            return
        with held_back():
            yield
        module = sys.modules["mpi4py.MPI"]
        self._adopt(module)
        if setting("initialize") in _NO:
            redirect_init(module, self._init)
        elif not self.started:
            self._init()

    def _init(self, level: int | None = None) -> int:
        """Calls MPI_Init unless that has been done, and returns the level of thread support."""
        module, config = self._module, self._config
        redirect_init(module, self._init)
        if not module.Is_initialized():
            if level is None:
                wanted = "single" if setting("threads") in _NO else setting("thread_level")
                level = getattr(module, f"THREAD_{wanted.upper()}", module.THREAD_MULTIPLE)
            fix = f"{self.advice()}; or, if the program needs no MPI, pass --no-mpi-init"
            if self._pmi and self.family == "Open MPI" and config.size > 1:
                raise Uncatchable(LaunchError(f"{self.library} starts only in ranks of its own launcher.", fix))
            if self._pmi:
                fix = PARTIAL_MPI_INIT_FIX
            hint = str(LaunchError(f"that was inside MPI_Init of {self.library}.", fix))
            if not self._client.is_connected and config.size > 1 and not self.fits:
                self._client.log_once(f"warning: {self.library} may not fit this launcher.\nfix: {fix}")
            self._client.loaded("mpi", self.library)
            last = self._client.phase("mpi", hint)
            os.environ.update(self._pmi)
            try:
                self._init_thread(level)
                module.COMM_WORLD.Barrier()  # over libfabric's sockets, peers stay in MPI_Init until our next call
            except module.Exception as error:
                raise Uncatchable(LaunchError(f"MPI_Init of {self.library} failed ({error}).", fix)) from None
            for name in self._pmi:
                del os.environ[name]
            self._client.phase(last)
            self.started = True
            if config.watched and config.pmi in ("pmi", "supervisor"):
                mpi4py_abort.never_return(module)
            self._client.send(MpiStarted(), _pmix_sockets() if config.watched else ())
            if not self._pmi:
                exits.install(self._before_exit, self._before_exec)
            publish({"MPI4PY_RC_INITIALIZE": "0"})  # for spawned workers that import the script again
            self._compare()
        return int(module.Query_thread())

    def _compare(self) -> None:
        """Raises unless MPI's rank and size are the launcher's."""
        config, world = self._config, self._module.COMM_WORLD
        if (world.rank, world.size) == (config.rank, config.size):
            return
        starter = {"slurm": "srun", "none": "the wrapper"}.get(config.launcher, config.launcher)
        if world.size == config.size:
            cause = f"MPI calls this rank {world.rank}, but {starter} calls it {config.rank} ({self.library})."
        else:
            ranks = count_of(world.size, "rank")
            cause = f"MPI sees {ranks}, but {starter} started {config.size} ({self.library} did not reach it)."
        fix = f"{self.advice()}; or, if each rank should be alone in MPI, pass --no-mpi-init"
        raise Uncatchable(LaunchError(cause, fix))


def _pmix_sockets() -> list[int]:
    """This rank's connections to the launcher's PMIx server.

    The supervisor holds them open, so that a rank's crash does not make the launcher cut its peers' grace short.
    """
    uris = " ".join(value for name, value in os.environ.items() if name.startswith("PMIX_SERVER_URI"))
    ports, found = set(map(int, re.findall(r"tcp[46]://\S+:(\d+)", uris))), []
    for fd in map(int, os.listdir("/proc/self/fd") if ports else ()):
        with suppress(OSError):
            connection = socket.socket(fileno=fd)
            try:
                if connection.family != socket.AF_UNIX and connection.getpeername()[1] in ports:
                    found.append(fd)
            finally:
                connection.detach()
    return found
