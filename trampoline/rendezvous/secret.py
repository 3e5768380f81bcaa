"""The secret that admits a task to its job: TRAMPOLINE_SECRET, or else a file that only the user can read.

The coordinator keeps a lasting file in the home directory. If a task fails the handshake, that directory may not be
shared. So the coordinator then also writes a secret for this launch alone, wherever else the task may find it.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..errors import LaunchError
from ..system import files

VARIABLE = "TRAMPOLINE_SECRET"

_MAX_LENGTH = 1024
_SHARE_INTERVAL = 0.5  # seconds; each denial asks for it, and a stranger must not keep the file server busy
_MAKE_ONE = f"export {VARIABLE}=$(openssl rand -hex 16) once, before the launch"


@dataclass(frozen=True)
class SecretSource:
    """Where a launch's secret is. With no text and no files, it has none, and every handshake succeeds."""

    text: str = ""
    lasting_file: str | None = None
    launch_files: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "SecretSource(...)"

    def read(self) -> list[str]:
        """The secrets that a task can offer just now."""
        if not self.lasting_file:
            return [self.text]
        texts = (files.read_shared(path, must_be_private=True) for path in (self.lasting_file, *self.launch_files))
        return [text for text in texts if text]

    def refusal(self, who: str) -> LaunchError:
        """The error for a task that no coordinator has let in."""
        cause = f"{who} does not have the secret of the job that it found"
        if self.text:
            return LaunchError(f"{cause}: its {VARIABLE} is another.", f"give all tasks the same {VARIABLE}", 2)
        if not self.lasting_file:
            return LaunchError(f"{cause}: {VARIABLE} is not set here.", f"give all tasks the same {VARIABLE}", 2)
        return LaunchError(
            f"{cause}. That job is another account's, or has a {VARIABLE}, or its first node shares neither the home "
            "directory nor the working directory with this one.",
            f"give all tasks the same {VARIABLE}: {_MAKE_ONE}",
            2,
        )


def from_environment(env: Mapping[str, str]) -> str:
    """The value of TRAMPOLINE_SECRET without the space around it, or "" if it is not set."""
    text = env.get(VARIABLE, "").strip()
    if len(text) > _MAX_LENGTH:
        raise LaunchError(f"{VARIABLE} has more than {_MAX_LENGTH} characters.", _MAKE_ONE, 2)
    return text


def new_secret() -> str:
    return os.urandom(32).hex()


class Keyring:
    """The secrets that a coordinator accepts. Making it makes the lasting file, if there is none."""

    def __init__(self, source: SecretSource) -> None:
        self._source = source
        self._shared_at: float | None = None
        self._from_files: dict[str, str] = {}  # by path
        if source.lasting_file:
            with suppress(OSError):
                os.makedirs(os.path.dirname(source.lasting_file), 0o700, exist_ok=True)
            self._load(source.lasting_file)

    @property
    def secrets(self) -> list[str]:
        return list(self._from_files.values()) if self._source.lasting_file else [self._source.text]

    @property
    def is_sharing(self) -> bool:
        return self._shared_at is not None

    def share_for_this_launch(self) -> None:
        """Makes this launch's own files, for tasks that cannot read the lasting one."""
        is_recent = self._shared_at is not None and time.monotonic() < self._shared_at + _SHARE_INTERVAL
        if self._source.lasting_file and not is_recent:
            self._shared_at = time.monotonic()
            for path in (self._source.lasting_file, *self._source.launch_files):
                self._load(path)

    def withdraw(self) -> None:
        """Removes this launch's own files."""
        if self._shared_at is not None:
            self._shared_at = None
            files.remove(*self._source.launch_files)

    def _load(self, path: str) -> None:
        """Reads a file. One that is missing, or that another account could have read or written, is replaced."""
        with suppress(OSError):
            secret = files.read_shared(path, must_be_private=True)
            if not secret:
                secret = new_secret()
                files.write_shared(path, secret, must_be_private=True)
            self._from_files[path] = secret
