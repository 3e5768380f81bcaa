"""What a process group written in Python owes torch."""

import torch.distributed as dist


class PythonGroup(dist.ProcessGroup):
    """torch keeps a group's names in its native backends, and this kind of group has none."""

    def __init__(self, backend: str, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._backend, self._name, self._description = backend, "", ""

    def completed(self) -> int:
        """Counts collectives, for --stall-timeout."""
        return 0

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
