"""The variables that the wrapper sets, and how a wrapper further in tells them from the user's."""

import json
import os
from collections.abc import Mapping, MutableMapping
from contextlib import suppress

_PUBLISHED = "_TRAMPOLINE_PUBLISHED"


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
