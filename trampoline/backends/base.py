"""What a process group written in Python owes torch."""

from types import FunctionType

import torch.distributed as dist

from .. import torch_compat

# torch renamed several of these in 2.13, and calls whichever name it knows.
COLLECTIVES = """
    allreduce allreduce_coalesced reduce broadcast gather gather_single scatter
    allgather allgather_coalesced all_gather_single _allgather_base
    all_gather_single_coalesced allgather_into_tensor_coalesced
    reduce_scatter reduce_scatter_single _reduce_scatter_base
    reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
    alltoall all_to_all_single alltoall_base
""".split()  # noqa: SIM905
TRANSFERS = ("send", "recv", "recv_anysource")


class BadCall(ValueError, RuntimeError):
    """A collective's arguments are wrong. It has two bases, since torch's own backends raise one or the other."""


def _hide_methods(cls: type) -> None:
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            torch_compat.hide_from_dynamo(method)


class PythonGroup(dist.ProcessGroup):
    """The base of our groups. It keeps the names that torch would keep in a native backend."""

    def __init_subclass__(cls) -> None:
        _hide_methods(cls)

    def __init__(self, backend: str, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._backend, self._name, self._description = backend, "", ""

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


_hide_methods(PythonGroup)
