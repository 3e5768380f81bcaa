"""Where each value came from, in the words of `--dry-run` and `check`."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import click

from ..options import Options, Setting
from ..system.signals import signal_name
from . import params, values
from .config import Defaults

_SECRET_NAME = re.compile("SECRET|TOKEN|PASSW|CREDENTIAL|AUTH|(?<!P)KEY")  # but not InfiniBand's NCCL_IB_PKEY
_PASSWORD_IN_URL = re.compile(r"://[^/\s]*@")


def of_options(typed: click.Context, defaults: Defaults, options: Options) -> Iterator[Setting]:
    """Each option that a flag, a variable or a file sets. `typed` has what the first two have given."""
    for flag in params.wrapper():
        assert flag.name
        name = next(name[2:] for name in flag.opts if name.startswith("--"))
        if (value := typed.params[flag.name]) not in (None, ()):
            yield Setting(name, _in_words(flag, value), params.source(typed, flag.name))
        elif default := defaults.options.get(flag.name):
            yield Setting(name, _in_words(flag, default.value), default.source, flag.name in options.defaulted)


def of_variables(sources: Mapping[str, str]) -> Iterator[Setting]:
    for name, source in sources.items():
        value = os.environ[name]
        is_secret = _SECRET_NAME.search(name.upper()) or _PASSWORD_IN_URL.search(value)
        yield Setting(name, "(not shown)" if is_secret else value, source)


def _in_words(flag: click.Parameter, value: Any) -> str:
    """Of a command, a program's arguments or a rendezvous's settings, only the start: the rest may hold a secret."""
    if flag.type in (values.WORDS, values.ARGUMENTS, values.PAIRS):
        return " ".join([word.partition("=")[0] for word in list(value)[:1]] + ["..."])
    if flag.type is values.SAVE_SIGNAL:
        return f"{signal_name(value[0])}@{value[1] or Options.save_time:.10g}s"
    if flag.type is values.NNODES:
        return ":".join(str(end) for end in value if end)
    if flag.type is values.STREAMS:
        return ",".join(f"{rank}:{streams}".removeprefix("*:") for rank, streams in value.items()) or "0"
    if flag.type.name == "time":
        return f"{value:.10g}s"
    if isinstance(value, list | tuple):
        return ",".join(_in_words(flag, item) for item in value)
    return str(value).lower() if isinstance(value, bool) else str(value)
