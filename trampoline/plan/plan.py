"""What was decided for one rank. Both interpreters read it, so it holds plain values."""

import json
import os
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..options import Options

_PUBLISHED = "_TRAMPOLINE_PUBLISHED"


@dataclass(frozen=True)
class Plan:
    variables: Mapping[str, str]
    sources: Mapping[str, str]
    cpus: Sequence[int] | None  # None: left as the launcher set them
    gpu_slot: int
    address: str
    store_host: str
    store_port: int
    log_folder: str | None


@dataclass(frozen=True)
class Handover:
    """What the wrapper passes to boot across exec."""

    options: Options
    launcher: str
    rank: int
    size: int
    node: str
    pmi: str | None
    plan: Plan | None  # None until MPI has carried the hub's addresses
    warning: str  # from putting the plan into effect
    notice: str  # in that case, on rank 0, those addresses
    fds: Mapping[str, int]
    helpers: Sequence[int]
    started: float
    argv0: str = ""
    tool: Mapping[str, Any] | None = None  # `check` or `bench` with its options, in the program's place


def publish(variables: Mapping[str, str]) -> None:
    """Set variables, and note them, so that a wrapper further in does not take them for the user's."""
    ours = _published(os.environ)
    ours.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
    os.environ.update(variables)
    os.environ[_PUBLISHED] = json.dumps(ours)


def unpublish(env: MutableMapping[str, str]) -> None:
    """Take back what an outer wrapper published, unless torchrun has since made those variables its own."""
    ours = _published(env)
    env.pop(_PUBLISHED, None)
    if env.get("TORCHELASTIC_RUN_ID") in (None, ours.get("TORCHELASTIC_RUN_ID")):
        for name, value in ours.items():
            if env.get(name) == value and not name.endswith(("_DEVICES", "_MASK")):
                del env[name]


def _published(env: Mapping[str, str]) -> dict[str, str]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(env.get(_PUBLISHED, "{}")))
    return {}
