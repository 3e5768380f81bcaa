"""The wrapper's group where it could only hang or crash. The program may never use it, or replace it."""

from datetime import timedelta
from typing import Any, NoReturn

from ...errors import Problem
from .base import COLLECTIVES, TRANSFERS, PythonGroup


class Unusable(PythonGroup):
    def __init__(self, objection: str, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__("unusable", rank, size)
        self._objection = objection

    def barrier(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Problem(self._objection)


for _name in (*COLLECTIVES, *TRANSFERS, "_get_backend"):
    setattr(Unusable, _name, Unusable.barrier)
