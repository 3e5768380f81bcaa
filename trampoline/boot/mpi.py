"""Starting MPI where it fits the launcher, and holding it to the launcher's rank and size."""

import ctypes
import importlib.util
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import Problem
from ..files import read_text
from ..plan.plan import Handover, publish
from .imports import around_import
from .link import Link

# The usual builds. Others fit differently, so this only decides what is left alone and what is advised.
_FITS = {
    "Open MPI": ("pmix",),
    "CRAY MPICH": ("cray", "pmi"),
    "Intel(R) MPI": ("pmi",),
    "MVAPICH": ("pmi",),
    "MPICH": ("pmi",),
}
_SLURM_PLUGINS = {"pmix": "pmix", "pmi": "pmi2", "cray": "cray_shasta"}
_NO = ("0", "no", "off", "false")


class Misfit(BaseException):
    """Carries a problem past a program's `except Exception` around its import of mpi4py."""


def identify(version: str) -> tuple[str, str]:
    """The family and full name in "Open MPI v5.0.11, package: ..." or "MPICH Version:  5.0.2"."""
    for family in _FITS:
        if match := re.search(re.escape(family) + r"\w*\D*([0-9][\w.]*)", version):
            return family, f"{family} {match[1]}"
    return "", version.partition("\n")[0][:60].strip("\0 ")


def loaded(name: str) -> list[str]:
    """The paths of this process's shared libraries whose name fits a pattern."""
    return list(dict.fromkeys(re.findall(rf"/\S*/{name}(?:-\w+)?\.so\S*", read_text("/proc/self/maps"))))


def advise(family: str, launcher: str, pmi: str | None) -> str:
    fits = _FITS.get(family, ())
    if launcher != "slurm":
        return "start the job with the mpirun of that library"
    if fits and pmi not in fits:
        return f"srun --mpi={_SLURM_PLUGINS[fits[0]]} ..."
    return "try another of `srun --mpi=list`; a task can start MPI only once"


class Mpi:
    def __init__(self, handover: Handover, link: Link) -> None:
        self.family = self.library = ""  # known once the library is loaded
        self.started = False
        self._handover, self._link = handover, link
        self._pid = os.getpid()
        self._module: Any = None
        self._init_thread: Any = None  # mpi4py's own

    def start(self) -> None:
        handover, options = self._handover, self._handover.options
        required = options.mpi_init or "mpi" in (options.rdzv_backend, options.backend)
        if options.mpi_init is False:
            return
        if options.backend == "ucc":
            settings = {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
            publish({name: value for name, value in settings.items() if name not in os.environ})
        refused = os.environ.get("MPI4PY_RC_INITIALIZE", "").strip().lower() in _NO
        if (
            required
            or options.backend == "ucc"
            or (handover.pmi and not refused and importlib.util.find_spec("mpi4py"))
        ):
            self._link.phase("mpi")
            try:
                self.load()
            except Problem:
                if required:
                    raise
            else:
                if required or handover.pmi in _FITS.get(self.family, ()):
                    self._init()
                    return
                # Left alone. If the program imports it after all, that import runs the hook below.
                del sys.modules["mpi4py.MPI"], vars(sys.modules["mpi4py"])["MPI"]
        if handover.size > 1:
            around_import("mpi4py.MPI", self._imported_by_program)

    def load(self) -> Any:
        """mpi4py's MPI module, not started by this call."""
        if not self._module:
            try:
                with _held_back():
                    self._adopt(importlib.import_module("mpi4py.MPI"))
            except (ImportError, RuntimeError, OSError) as error:
                reason = str(error).partition("\n")[0]
                cause = f"MPI is needed, but {sys.executable} cannot load it through mpi4py ({reason})."
                fix = "install mpi4py and an MPI library for that Python, or point MPI4PY_LIBMPI at your libmpi"
                raise Problem(cause, fix) from None
        return self._module

    def require(self) -> Any:
        """mpi4py's MPI module, started."""
        if not self.load().Is_initialized():
            self._init()
        return self._module

    def advice(self) -> str:
        return advise(self.family, self._handover.launcher, self._handover.pmi)

    def broadcast(self, text: str) -> str:
        """Rank 0's text. mpi4py's `bcast` would pickle it."""
        buffer = bytearray(text.encode().ljust(1 << 14))
        self._module.COMM_WORLD.Bcast(buffer)
        return buffer.decode().rstrip()

    def prepare_to_finalize(self) -> bool:
        """Whether MPI_Finalize is due.

        If a peer fails while this rank waits there, no Python can run, and death by SIGTERM would
        give srun a status of 143. So the watcher sends SIGHUP, whose handler is C's `_exit(1)`.
        """
        if not self.started or self._module.Is_finalized():
            return False
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGHUP, libc._exit)
        return True

    def finalize(self) -> None:
        if self.started and not self._module.Is_finalized():
            self._module.Finalize()

    def take_leave(self) -> None:
        """Slurm kills the whole step at once when a PMIx client vanishes. Saying goodbye waits for no peer."""
        if self.started and (self._handover.launcher, self._handover.pmi) == ("slurm", "pmix"):
            for path in loaded("libpmix"):
                pmix = ctypes.CDLL(path)
                for _ in range(8):  # each PMIx_Init is counted
                    if pmix.PMIx_Initialized():
                        pmix.PMIx_Finalize(None, ctypes.c_size_t(0))

    def finalize_last(self) -> None:
        """Finalize once the interpreter is down, as mpi4py would: by then files are flushed and sockets closed."""
        function = getattr(ctypes.CDLL(self._module.__file__), "MPI_Finalize", None)
        if not function or ctypes.pythonapi.Py_AtExit(function):
            self.finalize()

    def _adopt(self, module: Any) -> None:
        self._module = module
        self.family, self.library = identify(module.Get_library_version())

    @contextmanager
    def _imported_by_program(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            yield
            return
        with _held_back():
            yield
        module = sys.modules["mpi4py.MPI"]
        self._adopt(module)
        wanted = os.environ.get("MPI4PY_RC_INITIALIZE", str(sys.modules["mpi4py"].rc.initialize))
        if wanted.strip().lower() in _NO:
            self._take_over_init()
        elif not self.started:
            self._init()

    def _take_over_init(self) -> None:
        """A program may call MPI.Init() itself, and a second real call would abort."""
        module = self._module

        def init() -> None:
            self._init(module.THREAD_SINGLE)

        self._init_thread = self._init_thread or module.Init_thread
        module.Init, module.Init_thread = init, lambda required=module.THREAD_MULTIPLE: self._init(required)

    def _init(self, level: int | None = None) -> int:
        module, handover = self._module, self._handover
        self._take_over_init()
        if not module.Is_initialized():
            if level is None:
                level = getattr(module, f"THREAD_{sys.modules['mpi4py'].rc.thread_level.upper()}")
            fix = f"{self.advice()}; or, if the program needs no MPI, pass --no-mpi-init"
            hint = str(Problem(f"that was inside MPI_Init of {self.library}.", fix))
            if not self._link.is_watched and handover.size > 1 and handover.pmi not in _FITS.get(self.family, ()):
                self._link.say_once(f"warning: {self.library} may not fit this launcher.\nfix: {fix}")
            self._link.versions["mpi"] = self.library
            last = self._link.phase("mpi", hint)
            try:
                self._init_thread(level)
            except module.Exception as error:
                raise Misfit(Problem(f"MPI_Init of {self.library} failed ({error}).", fix)) from None
            self._link.phase(last)
            self.started = True
            publish({"MPI4PY_RC_INITIALIZE": "0"})  # for spawned workers that import the script again
            self._compare()
        return int(module.Query_thread())

    def _compare(self) -> None:
        handover, world = self._handover, self._module.COMM_WORLD
        if (world.rank, world.size) == (handover.rank, handover.size):
            return
        starter = {"slurm": "srun", "none": "the wrapper"}.get(handover.launcher, handover.launcher)
        if world.size == handover.size:
            cause = f"MPI calls this rank {world.rank}, but {starter} calls it {handover.rank} ({self.library})."
        else:
            ranks = f"{world.size} rank{'s' * (world.size > 1)}"
            cause = f"MPI sees {ranks}, but {starter} started {handover.size} ({self.library} did not reach it)."
        fix = f"{self.advice()}; or, if each rank should be alone in MPI, pass --no-mpi-init"
        raise Misfit(Problem(cause, fix))


@contextmanager
def _held_back() -> Iterator[None]:
    """Import mpi4py.MPI without MPI_Init, and without an MPI_Finalize at exit that a failed rank would wait in."""
    rc = importlib.import_module("mpi4py").rc
    names = {"initialize": "MPI4PY_RC_INITIALIZE", "finalize": "MPI4PY_RC_FINALIZE"}
    settings = {field: (getattr(rc, field), os.environ.get(name)) for field, name in names.items()}
    os.environ.update(dict.fromkeys(names.values(), "0"))
    try:
        yield
    finally:
        for field, (attribute, variable) in settings.items():
            setattr(rc, field, attribute)
            del os.environ[names[field]]
            if variable is not None:
                os.environ[names[field]] = variable
