"""Temporary directories across the fork. wandb makes two as it loads, which the first rank to exit would remove."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .watch import GiveUp, replaced


class TemporaryDirectories:
    """Removes those that the template's imports have made, and makes each anew in each rank."""

    def __init__(self) -> None:
        self._made: list[tuple[tempfile.TemporaryDirectory[Any], Callable[[], None]]] = []

    @contextmanager
    def watching(self, give_up: GiveUp) -> Iterator[None]:
        """A bare `mkdtemp` leaves only a name, which cannot be changed in a rank."""
        real_init, real_mkdtemp = tempfile.TemporaryDirectory.__init__, tempfile.mkdtemp
        is_watching = True

        def init(directory: Any, *args: Any, **kwargs: Any) -> None:
            make = partial(real_init, directory, *args, **kwargs)
            with replaced(tempfile, "mkdtemp", real_mkdtemp):
                make()
            self._made.append((directory, make))

        def mkdtemp(*args: Any, **kwargs: Any) -> Any:  # a library may keep it, by `from tempfile import`
            return give_up("makes a temporary directory") if is_watching else real_mkdtemp(*args, **kwargs)

        with replaced(tempfile.TemporaryDirectory, "__init__", init), replaced(tempfile, "mkdtemp", mkdtemp):
            yield
        is_watching = False
        self._made = [(directory, make) for directory, make in self._made if os.path.isdir(directory.name)]
        for directory, _ in self._made:
            directory.cleanup()

    def make_anew(self) -> None:
        for _, make in self._made:
            make()
