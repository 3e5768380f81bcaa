"""The wrapper's group where it could only hang or crash. The program may never use it, or replace it."""

from datetime import timedelta
from typing import Any, NoReturn

from ..errors import LaunchError
from .base import COLLECTIVES, TRANSFERS, PythonGroup


class Unusable(PythonGroup):
    def __init__(self, unusable_reason: str, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__("unusable", rank, size)
        self._unusable_reason = unusable_reason

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def barrier(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise LaunchError(self._unusable_reason)


for _name in (*COLLECTIVES, *TRANSFERS, "_get_backend"):
    setattr(Unusable, _name, Unusable.barrier)
