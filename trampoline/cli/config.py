"""Reading the TOML files of defaults: the site's, and then the user's."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import click

from ..errors import LaunchError
from . import params, values

SITE_FILE = "/etc/trampoline.toml"
MAX_CHARACTERS = 1 << 16

# These say where one launch's tasks are, or what it runs. As defaults, they would break every other launch.
_OF_ONE_LAUNCH = """
    launcher rank world_size nnodes node_rank spare_nodes standalone master_addr master_port local_addr
    rdzv_backend rdzv_endpoint rdzv_id rdzv_conf module no_python independent dry_run
"""


@dataclass(frozen=True)
class Default:
    value: Any  # of an option, as its flag would give it
    source: str  # "/etc/trampoline.toml [partition.gpu]"


@dataclass
class Defaults:
    """What the files say for this partition. Of two options, the one that was set later comes later."""

    options: dict[str, Default] = field(default_factory=dict)
    variables: dict[str, Default] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read(env: Mapping[str, str], checks_all_partitions: bool) -> Defaults:
    """Each file's top level comes first, and then its section for the job's partition."""
    defaults = Defaults()
    named = os.path.expanduser(env.get(params.CONFIG_VARIABLE, "").strip())
    for path in (named or SITE_FILE, _users_file(env)):
        if path != named and not os.path.exists(path):
            continue
        try:
            table = _load(path)
        except OSError as error:  # as in a container that has the variable, and not the file
            defaults.warnings.append(f"cannot read the defaults in {path}: {error.strerror}.")
            continue
        partitions = _table(table.pop("partition", {}), "partition", path)
        _read_section(table, path, defaults)
        for name, section in partitions.items():
            source = f"{path} [partition.{name}]"
            if name == env.get("SLURM_JOB_PARTITION"):
                _read_section(_table(section, f"partition.{name}", path), source, defaults)
            elif checks_all_partitions:
                unused = Defaults(dict(defaults.options), warnings=defaults.warnings)
                _read_section(_table(section, f"partition.{name}", path), source, unused)
    return defaults


def _users_file(env: Mapping[str, str]) -> str:
    directory = env.get("XDG_CONFIG_HOME", "")
    return os.path.join(directory if os.path.isabs(directory) else os.path.expanduser("~/.config"), "trampoline.toml")


def _load(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise LaunchError(f"{path} has more than {MAX_CHARACTERS} characters.", "name a file of defaults", 2)
        return dict(tomllib.loads(text))
    except UnicodeError:
        raise LaunchError(f"{path} is not UTF-8.", "save it in that encoding", 2) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        fix = 'correct it; text and times need quotes, as in timeout = "5m"'
        raise LaunchError(f"{path} is not TOML: {error}.", fix, 2) from None


def _table(value: Any, name: str, source: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        fix = "write a header such as [env] or [partition.NAME] above its lines"
        raise LaunchError(f"{source}: {name[:80]} must be a table.", fix, 2)
    return value


def _read_section(section: dict[str, Any], source: str, defaults: Defaults) -> None:
    flags = {name[2:]: flag for flag in params.wrapper() for name in (*flag.opts, *flag.secondary_opts)}
    allowed = [key for key, flag in flags.items() if _can_be_default(flag) and key and "_" not in key]
    variables = _table(section.pop("env", {}), "env", source)
    for written, value in section.items():
        key = written.strip().lower().lstrip("-").replace("_", "-")
        if key in allowed:
            _set_option(flags[key], key, value, source, defaults)
        elif key in flags:
            defaults.warnings.append(f"{source}: {key} cannot be a default.\nfix: put --{key} on the command line")
        else:
            nearest = values.nearest(key, [*allowed, "env", "partition"])
            defaults.warnings.append(f"{source}: {written[:80]!r} is no option. The nearest is {nearest}.")
    for name, value in variables.items():
        if name.startswith("TRAMPOLINE_") or name.replace("_", "-") in flags:
            defaults.warnings.append(f"{source}: [env] cannot set {name[:80]}.\nfix: put options above [env]")
        else:
            defaults.variables[name] = Default(_variable_text(name, value, source), source)
    _check_backend(defaults)


def _can_be_default(flag: click.Option) -> bool:
    return flag.name not in _OF_ONE_LAUNCH.split() and not flag.hidden


def _set_option(flag: click.Option, key: str, value: Any, source: str, defaults: Defaults) -> None:
    """`false`, for an option that has a value, takes back what an earlier file or section has said."""
    assert flag.name
    defaults.options.pop(flag.name, None)
    if value is False and not (flag.is_flag or flag.name == "stall_warning"):
        return
    try:
        converted = flag.type.convert(_option_text(value, flag), None, None)
    except click.BadParameter as error:
        raise LaunchError(f"{source}: {key}: {error.message}", "correct that line", 2) from None
    if f"--{key}" in flag.secondary_opts:
        converted = not converted
    defaults.options[flag.name] = Default([converted] if flag.multiple else converted, source)
    if flag.name == "interface":  # it beats what an earlier file or section has given in other words
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            defaults.variables.pop(name, None)


def _option_text(value: Any, flag: click.Option) -> str:
    """The value as it would be typed."""
    if isinstance(value, list) and flag.type in (values.WORDS, values.ARGUMENTS):
        import shlex

        text = shlex.join(map(str, value))
    elif isinstance(value, list):
        text = ",".join(map(str, value))
    else:
        text = str(value)
    if isinstance(value, dict) or "\0" in text or (value is True and not flag.is_flag):
        raise click.BadParameter("it needs a text, a number or a list.")
    return text


def _variable_text(name: str, value: Any, source: str) -> str:
    text = str(int(value) if isinstance(value, bool) else value)
    if isinstance(value, list | dict) or "\0" in text or not re.fullmatch(r"[^=\0]+", name):
        raise LaunchError(f"{source}: [env] cannot set {name[:80]!r} to that.", 'write NAME = "text"', 2)
    return text


def _check_backend(defaults: Defaults) -> None:
    """A name that is not known is a mistake, unless the files also import a module, which may register it."""
    backend = defaults.options.get("backend")
    if not backend or "imports" in defaults.options:
        return
    for name in (part.rpartition(":")[2] for part in backend.value.split(",")):
        if name not in values.BACKENDS:
            cause = f"{backend.source}: {name!r} is no backend. The nearest is {values.nearest(name, values.BACKENDS)}."
            raise LaunchError(cause, 'correct that line, or add import = "MODULE" for a plug-in', 2)
