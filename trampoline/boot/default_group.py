"""The wrapper's default group, which is promised to the program and made only at its first use."""

import sys
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, Literal

from .. import torch_compat
from ..errors import LaunchError
from ..protocol.messages import BootConfig, GroupUse, Plan
from . import gpu, group
from .client import SupervisorClient
from .stdlib import _thread, os, time

_IDLE_WAIT = 10.0  # seconds for which a rank that has not used the group waits at its end, in case others do


class State(Enum):
    PROMISED = auto()  # torch has no group, but the program is told that it has
    STARTED = auto()  # torch's default group is the wrapper's
    WITHDRAWN = auto()  # the default group, if there is one, is the program's


class DefaultGroup:
    """Follows the promise from the start to the group, or to its withdrawal. `create` is what `group.start` takes."""

    def __init__(
        self, config: BootConfig, plan: Plan, client: SupervisorClient, create: Callable[[str, Any, str], None]
    ) -> None:
        self._config, self._plan, self._client, self._create = config, plan, client, create
        self._state = State.WITHDRAWN if config.options.dist_init is False else State.PROMISED
        self._pid = os.getpid()
        self._lock = _thread.RLock()
        self._starting_thread: int | None = None
        self._error: Exception | None = None

    @property
    def is_promised(self) -> bool:
        """Whether the program is told of a group that does not exist. The thread that makes it is not."""
        return self._state is State.PROMISED and self._starting_thread != _thread.get_ident()

    @property
    def is_started(self) -> bool:
        return self._state is State.STARTED

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the rank."""
        return os.getpid() != self._pid

    def backend(self) -> str:
        """The backend that the group will have."""
        return self._config.options.backend or group.default_backend(gpu.expected_kind(sys.modules["torch"]))

    def start(self) -> None:
        """Make the group if it is still only promised. Like a barrier, this waits for all ranks."""
        if not self.is_promised:
            return
        if self.is_inherited:
            cause = "a forked child cannot use its parent's process group."
            raise LaunchError(cause, "call init_process_group in the child, with a rank and an address of its own")
        with self._lock:
            if self._error:  # the others have given up on this rank by now
                raise self._error
            if self._state is not State.PROMISED:
                return
            self._starting_thread = _thread.get_ident()
            self._tell("joins")
            try:
                group.start(self._config, self._plan, self._client, self._create)
                self._state = State.STARTED
            except Exception as error:
                self._error = error
                raise
            finally:
                self._starting_thread = None

    def start_if_wanted(self) -> None:
        """For a rank that is done without having used the group: two others may yet send to each other."""
        if not self.is_promised or self.is_inherited or self._error or not self._tell("idle"):
            return
        deadline = time.monotonic() + _IDLE_WAIT
        while self._client.is_group_wanted() is None and time.monotonic() < deadline and self.is_promised:
            self._client.wait(0.02)
        if self._client.is_group_wanted():
            self.start()

    def withdraw(self) -> None:
        """Leave the default group to the program, and destroy the wrapper's if it has been made."""
        state, self._state = self._state, State.WITHDRAWN
        if state is State.PROMISED:
            self._tell("declines")
        elif state is State.STARTED and self.is_inherited:
            torch_compat.forget_groups()
        elif state is State.STARTED and torch_compat.default_group() is not None:
            sys.modules["torch.distributed"].destroy_process_group()

    def _tell(self, use: Literal["joins", "idle", "declines"]) -> bool:
        """Returns whether a coordinator follows the job."""
        config = self._config
        return config.watched and config.size > 1 and self._client.send(GroupUse(config.rank, use))
