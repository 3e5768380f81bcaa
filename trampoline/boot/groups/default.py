"""The wrapper's default group, which is made only at its first use."""

import sys
from collections.abc import Callable
from enum import Enum, auto
from types import FrameType
from typing import Any, Literal

from ... import torch_compat
from ...errors import LaunchError
from ...protocol.messages import BootConfig, GroupUse, Plan
from ..client import SupervisorClient
from ..process import gpu
from ..stdlib import _thread, os
from . import wrappers
from .answers import Answers

_IDLE_WAIT = 10.0  # seconds for which a rank that has not used the group waits at its end, in case others do


class State(Enum):
    PENDING = auto()  # there is no default group yet, and answers.py says what the program is told
    STARTED = auto()  # torch's default group is the wrapper's
    WITHDRAWN = auto()  # the default group, if there is one, is the program's


class DefaultGroup:
    """Follows it until it is made or withdrawn. `create` is what `wrappers.start` takes."""

    def __init__(
        self,
        config: BootConfig,
        plan: Plan,
        client: SupervisorClient,
        answers: Answers,
        create: Callable[[str, Any, str], None],
    ) -> None:
        self.answers = answers
        self._config, self._plan, self._client, self._create = config, plan, client, create
        self._state = State.WITHDRAWN if config.options.dist_init is False else State.PENDING
        self._pid = os.getpid()
        self._lock = _thread.RLock()
        self._starting_thread: int | None = None
        self._error: Exception | None = None

    @property
    def is_pending(self) -> bool:
        """Whether a use of the default group can still make this one. In the thread that makes it, none can."""
        return self._state is State.PENDING and self._starting_thread != _thread.get_ident()

    @property
    def is_started(self) -> bool:
        return self._state is State.STARTED

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the rank."""
        return os.getpid() != self._pid

    def backend(self) -> str:
        """The backend that the group will have."""
        return self._config.options.backend or wrappers.default_backend(gpu.expected_kind(sys.modules["torch"]))

    def steps_in(self, caller: FrameType) -> bool:
        """Whether a call that needs the default group gets this one, where torch has none."""
        return self.is_pending and torch_compat.default_group() is None and self.answers.steps_in(caller)

    def start(self) -> None:
        """Make the group if it is pending. Like a barrier, this waits for all ranks."""
        if not self.is_pending:
            return
        if self.is_inherited:
            cause = "a forked child cannot use its parent's process group."
            raise LaunchError(cause, "call init_process_group in the child, with a rank and an address of its own")
        with self._lock:
            if self._error:  # the others have given up on this rank by now
                raise self._error
            if self._state is not State.PENDING:
                return
            self._starting_thread = _thread.get_ident()
            self.answers.settle()
            self._tell("joins")
            try:
                wrappers.start(self._config, self._plan, self._client, self._create)
                self._state = State.STARTED
            except Exception as error:
                self._error = error
                raise
            finally:
                self._starting_thread = None

    def start_if_wanted(self) -> None:
        """For a rank that is done without having used the group: two others may yet send to each other."""
        if not self.is_pending or self.is_inherited or self._error:
            return
        self.answers.warn_if_never_made()
        if not self._tell("idle"):
            return
        self._client.wait_for(lambda: self._client.is_group_wanted() is not None or not self.is_pending, _IDLE_WAIT)
        if self._client.is_group_wanted():
            self.start()

    def withdraw(self) -> None:
        """Leave the default group to the program, and destroy the wrapper's if it has been made."""
        state, self._state = self._state, State.WITHDRAWN
        self.answers.settle()
        if state is State.PENDING:
            self._tell("declines")
        elif state is State.STARTED and self.is_inherited:
            torch_compat.forget_groups()
        elif state is State.STARTED and torch_compat.default_group() is not None:
            sys.modules["torch.distributed"].destroy_process_group()

    def _tell(self, use: Literal["joins", "idle", "declines"]) -> bool:
        """Returns whether a coordinator follows the job."""
        config = self._config
        return config.watched and config.size > 1 and self._client.send(GroupUse(config.rank, use))
