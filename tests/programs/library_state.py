"""Follows a test's imports. In the second attempt, it writes the plain values that the loaded libraries hold."""

import json
import os
import random
import sys
import time
import uuid
import zlib
from contextlib import suppress
from types import FunctionType, ModuleType

DEPTH = 3
seen, state = set(), {}


def is_address_or_time(number):
    return abs(number - time.time()) < 1000 or 1 << 40 < abs(number) < 1 << 47


def note(path, value, depth):
    kind = type(value)
    if kind in (str, bytes, bool, type(None), uuid.UUID) or issubclass(kind, os.PathLike):
        if " at 0x" not in (text := repr(value)):
            state[path] = text if len(text) < 200 else zlib.crc32(text.encode())
    elif kind in (int, float):
        if kind is float or value < 1 << 200:
            state[path] = "a number" if is_address_or_time(value) else repr(value)
    elif kind in (list, tuple) and all(type(part) is str for part in value):  # it may be in the order of a set
        note(path, " ".join(sorted(value)), depth)
    elif kind is random.Random:
        state[path] = hash(value.getstate()[1])
    elif kind.__name__ == "RandomState" or kind.__module__ == "numpy.random._generator":
        state[path] = value.random()
    elif kind.__name__ == "SemLock":
        state[path] = os.getpid() if not FORKED else "shared"
    elif depth < DEPTH and id(value) not in seen and not issubclass(kind, ModuleType):
        seen.add(id(value))
        for name, part in parts_of(value):
            note(f"{path}.{name}", part, depth + 1)


def parts_of(value):
    if type(value) is dict:
        return [(key, part) for key, part in list(value.items())[:300] if type(key) is str]
    if type(value) in (list, tuple):
        return enumerate(value[:50])
    with suppress(Exception):
        names = object.__getattribute__(value, "__dict__")
        defaults = [("defaults", value.__defaults__)] if type(value) is FunctionType else []
        return [*defaults, *((key, part) for key, part in names.items() if not key.startswith("__"))]
    return []


if "--resume" not in sys.argv:
    sys.exit(1)
FORKED = "--no-preload" not in os.environ["FLAGS"]
for name, module in sorted(sys.modules.items()):
    if name.partition(".")[0] not in {
        *sys.stdlib_module_names,
        "__main__",
        "__mp_main__",
        "_trampoline_boot",
        "mpi4py",
    }:
        for key, value in parts_of(module):
            if not (key.islower() and type(value) is str and value.isidentifier()):  # left by a loop over a set
                note(f"{name}.{key}", value, 0)
torch = sys.modules["torch"]
state["settings"] = [
    torch.backends.cudnn.benchmark,
    torch.get_float32_matmul_precision(),
    str(torch.get_default_dtype()),
]
state["seed"], state["threads"] = torch.initial_seed(), torch.get_num_threads()
state["variables"] = sorted(name for name in os.environ if not name.startswith("_"))
with open(f"{'forked' if FORKED else 'fresh'}-{os.environ['RANK']}", "w") as file:
    json.dump(state, file)
