"""Several groups of one backend that take collectives in turn."""

import itertools
from datetime import timedelta
from typing import Any

from .composite import Composite, new_members


class RoundRobin(Composite):
    def __init__(self, backend: str, members: list[Any], rank: int, size: int) -> None:
        super().__init__(f"round_robin_{backend}", members, rank, size)  # DDP takes "gloo" for a native group
        self._turns = itertools.cycle(members)

    def for_collective(self, arguments: Any) -> Any:
        return next(self._turns)

    def for_transfer(self, arguments: Any) -> Any:
        """Only two ranks see a transfer, so a turn taken there would put them out of step with the rest."""
        return self.members[0]

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        return self.barrier_on(self.members, *args, **kwargs)

    @property
    def _device_types(self) -> Any:
        return self.members[0]._device_types

    def _get_backend(self, device: Any) -> Any:
        return self.members[0]._get_backend(device)


def create(name: str, backend: str, count: int, store: Any, rank: int, size: int, timeout: timedelta) -> RoundRobin:
    return RoundRobin(backend, new_members([name] * count, store, rank, size, timeout), rank, size)
