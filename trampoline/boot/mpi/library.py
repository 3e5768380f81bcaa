"""The MPI library: loading it, telling which it is, and what it needs of a launcher."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...system.files import read_text
from ..patches.mpi4py_init import held_back
from ..stdlib import os, signal

# The usual builds. Others fit differently, so this only decides what is left alone and what is advised.
_FITS = {
    "Open MPI": ("pmix",),
    "CRAY MPICH": ("cray", "pmi"),
    "Intel(R) MPI": ("pmi",),
    "MVAPICH": ("pmi",),
    "MPICH": ("pmi",),
}
_SLURM_PLUGINS = {"pmix": "pmix", "pmi": "pmi2", "cray": "cray_shasta"}


def identify(version: str) -> tuple[str, str]:
    """The family and full name in "Open MPI v5.0.11, package: ..." or "MPICH Version:  5.0.2"."""
    for family in _FITS:
        if match := re.search(re.escape(family) + r"\w*\D*([0-9][\w.]*)", version):
            return family, f"{family} {match[1]}"
    return "", version.partition("\n")[0][:60].strip("\0 ")


def loaded(name: str) -> list[str]:
    """The paths of this process's shared libraries whose name fits a pattern."""
    return list(dict.fromkeys(re.findall(rf"/\S*/{name}(?:-\w+)?\.so\S*", read_text("/proc/self/maps"))))


def interfaces(family: str) -> tuple[str, ...]:
    """The kinds of PMI with which a family of libraries can start."""
    chosen = os.environ.get("I_MPI_PMI") or os.path.basename(os.environ.get("I_MPI_PMI_LIBRARY", ""))
    return ("pmix",) if family == "Intel(R) MPI" and "pmix" in chosen.lower() else _FITS.get(family, ())


def advise(family: str, launcher: str, pmi: str | None) -> str:
    """The fix for a library that has not found its launcher."""
    fits = interfaces(family)
    if pmi == "supervisor":
        start = "srun --mpi=pmix --ntasks-per-node=N" if launcher == "slurm" else "mpirun -n N"
        return (
            f"leave out --nproc-per-node, --max-restarts and --spare-nodes, and write {start} trampoline -- python ..."
        )
    if launcher != "slurm":
        return "start the job with the mpirun of that library"
    if fits and pmi not in fits:
        return f"srun --mpi={_SLURM_PLUGINS[fits[0]]} ..."
    return "try another of `srun --mpi=list`; a task can start MPI only once"


@contextmanager
def keeping_sighup() -> Iterator[None]:
    """Undoes what loading or starting MPI does to SIGHUP, unless the user has configured that.

    UCX catches the signal, even under nohup, and answers it with debug lines on standard output.
    """
    handler = signal.getsignal(signal.SIGHUP)  # None if it is not Python's
    try:
        yield
    finally:
        if handler is not None and "UCX_DEBUG_SIGNO" not in os.environ:
            signal.signal(signal.SIGHUP, handler)


@keeping_sighup()
def load_library() -> None:
    """Load libmpi, if there is one, without starting it or leaving a module that the program has not imported."""
    with suppress(ImportError, RuntimeError, OSError):
        with held_back():
            importlib.import_module("mpi4py.MPI")
        hide_module()


def hide_module() -> None:
    del sys.modules["mpi4py.MPI"], vars(sys.modules["mpi4py"])["MPI"]
