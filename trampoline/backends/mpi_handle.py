"""What the backends need of the rank's MPI. boot/mpi.py provides it."""

from typing import Any, Protocol


class MpiHandle(Protocol):
    family: str  # such as "Open MPI"; known once the library is loaded
    library: str  # the same with its version
    started: bool

    def load(self) -> Any:
        """mpi4py's MPI module, not started by this call. Raises LaunchError if there is none."""

    def require(self) -> Any:
        """mpi4py's MPI module, started."""
