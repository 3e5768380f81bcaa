"""Passing over the defaults from files that the program's Python cannot act on. cli/defaults.py judges the others."""

import importlib.util
from dataclasses import replace
from typing import Any

from ..options import Options
from ..protocol.messages import BootConfig
from .mpi.world import Mpi


def for_mpi(config: BootConfig) -> BootConfig:
    """The config by which MPI starts. No default makes it a condition for a job that cannot have it."""
    options = config.options
    unusable = ["backend"]
    if options.mpi_init and (config.pmi in (None, "supervisor") or not _is_installed("mpi4py")):
        unusable.append("mpi_init")
    return _without(config, unusable)


def for_torch(config: BootConfig, mpi: Mpi) -> BootConfig:
    """The config by which groups are made, once MPI has started or has been left alone."""
    options = config.options
    unusable = []
    if "dist_init" in options.defaulted and options.dist_init and not _is_installed("torch"):
        unusable.append("dist_init")
    if "imports" in options.defaulted and not all(map(_is_installed, options.imports)):
        unusable += ["imports", "backend"]
    if "backend" in options.defaulted and not _has_backend(options.backend or "", mpi):
        unusable.append("backend")
    if options.backend in ("nccl", "xccl"):  # the wrapper chooses these itself, if the program's torch can use the GPU
        config = _without(config, ["backend"])
    keys = [name.replace("_", "-").replace("imports", "import") for name in unusable if name in options.defaulted]
    settings = [replace(one, applies=one.applies and one.name not in keys) for one in options.settings]
    return _without(replace(config, options=replace(config.options, settings=settings)), unusable)


def _has_backend(backend: str, mpi: Mpi) -> bool:
    names = {part.rpartition(":")[2] for part in backend.split(",")}
    if "ucc" in names and mpi.started:
        from ..backends.ucc import is_built_in

        return is_built_in(mpi.load())
    return mpi.started or not names & {"mpi", "ucc"}


def _is_installed(module: str) -> bool:
    """It looks for the top package alone, since the search for a submodule would import its parent."""
    return importlib.util.find_spec(module.partition(".")[0]) is not None


def _without(config: BootConfig, names: list[str]) -> BootConfig:
    options = config.options
    own: dict[str, Any] = {name: getattr(Options, name) for name in names if name in options.defaulted}
    defaulted = [name for name in options.defaulted if name not in own]
    return replace(config, options=replace(options, **own, defaulted=defaulted))
