"""Random generators across the fork. As after a fresh start, each rank has its own, unless an import seeded it."""

import gc
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

from ..patches.import_hooks import after_import
from .watch import replaced


class Generators:
    """Finds the generators that the template's imports have left unseeded, and seeds them anew in each rank."""

    def __init__(self) -> None:
        self._unseeded: dict[int, random.Random] = {}  # by id
        self._unseeded_in_numpy: list[Any] = []
        self._entropy: set[int] = set()  # what numpy has drawn from the system
        self._shared_state: Any = None  # of the module `random`, if an import has seeded it
        self._first_torch_seed = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes which generators the imports seed from the system."""
        real_seed, real_urandom = random.Random.seed, vars(random)["_urandom"]
        real_shared_seed = random.seed
        seeds_of_shared: list[Any] = []

        def seed(generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> None:
            self._unseeded.pop(id(generator), None)
            if a is None:
                self._unseeded[id(generator)] = generator
            real_seed(generator, a, *args, **kwargs)

        def seed_shared(a: Any = None, *args: Any, **kwargs: Any) -> None:
            seeds_of_shared[:] = [a]
            real_shared_seed(a, *args, **kwargs)

        def urandom(size: int) -> Any:
            data = real_urandom(size)
            self._entropy.add(int.from_bytes(data, "big"))
            return data

        after_import("torch", self._note_torch_seed)
        with (
            replaced(random.Random, "seed", seed),
            replaced(random, "seed", seed_shared),
            replaced(random, "_urandom", urandom),
        ):
            yield
        if seeds_of_shared and seeds_of_shared[0] is not None:
            self._shared_state = random.getstate()
        self._unseeded_in_numpy = self._find_in_numpy()

    def reseed(self) -> None:
        """Call it in each rank."""
        for generator in self._unseeded.values():
            generator.seed()
        for bit_generator in self._unseeded_in_numpy:
            bit_generator.__init__()
        if self._shared_state:  # `random` reseeds itself after every fork
            random.setstate(self._shared_state)
        generator = sys.modules["torch"].default_generator
        if generator.initial_seed() == self._first_torch_seed:
            generator.seed()

    def _note_torch_seed(self) -> None:
        self._first_torch_seed = sys.modules["torch"].default_generator.initial_seed()

    def _find_in_numpy(self) -> list[Any]:
        if "numpy.random" not in sys.modules:
            return []
        numpy = sys.modules["numpy.random"]
        found = [numpy.get_bit_generator()]
        if self._entropy - {_entropy_of(found[0])}:  # there may be others, and only a slow search finds those
            kinds, objects = set(numpy.BitGenerator.__subclasses__()), gc.get_objects()
            found = list(compress(objects, map(kinds.__contains__, map(type, objects))))
        return [one for one in found if _entropy_of(one) in self._entropy]


def _entropy_of(bit_generator: Any) -> int | None:
    entropy = getattr(bit_generator._seed_seq, "entropy", None)
    return entropy if isinstance(entropy, int) else None
