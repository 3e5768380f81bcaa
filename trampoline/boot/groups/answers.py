"""What the program is told while no default group exists, and the stops for a run that contradicts that."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...errors import LaunchError, Uncatchable
from ...protocol.messages import BootConfig, GroupUse
from ..client import SupervisorClient
from ..patches import before_step
from ..program import Program
from ..stdlib import os

if TYPE_CHECKING:
    from .owner import Owner

_COMPANY_WAIT = 5.0  # seconds for which a rank's first step with no group waits to see whether others take one too
_USE_WRAPPERS = "pass --dist-init, which gives the program the wrapper's group"


class Answers:
    """Its methods are for the time before any default group is made. The source is read at the first call."""

    def __init__(self, config: BootConfig, client: SupervisorClient, program: Program) -> None:
        self._config, self._client, self._program = config, client, program
        self._pid = os.getpid()
        self._reader: Owner | None = None
        self._is_promised: bool | None = None  # whether the program has the wrapper's group
        self._reason = ""
        self._is_final = False
        self._told_yes = self._told_no = ""  # the first line of the program's own code that got that answer
        self._has_stepped = False
        self._step_hook: Any = None

    @property
    def was_asked(self) -> bool:
        return self._is_promised is not None

    def shows_group(self, asker: FrameType) -> bool:
        """The answer to `is_initialized()`."""
        shows = self._is_promised_to(asker)
        if self._owner.is_own(asker):
            self._note(shows, asker)
        return shows

    def makes_group_for_world(self, reader: FrameType) -> bool:
        """Whether a read of `group.WORLD` needs the group. torch takes None for the default one, so most do not."""
        return self._is_promised_to(reader) and not self._owner.is_default_argument(reader)

    def steps_in(self, caller: FrameType) -> bool:
        """For a call that raises with no group: whether it gets the wrapper's instead."""
        caller = self._owner.behind(caller)
        is_promised = self._is_promised_to(caller)
        if self._owner.catches_error(caller):  # then it is a question
            return self.shows_group(caller)
        if is_promised:
            return True
        if self._told_no and self._may_stop:
            cause = f"{self._owner.own_line(caller)} needs a process group, and {self._was_told_no}"
            raise Uncatchable(LaunchError(cause, f"call init_process_group before both lines, or {_USE_WRAPPERS}"))
        self._is_promised = self._is_final = True  # under torchrun, the program would crash here
        return True

    def allow_init(self, caller: FrameType) -> None:
        """Raises if the program has acted on the wrapper's group, and would have acted otherwise under torchrun."""
        if self._told_yes and self._may_stop:
            where = self._owner.line_behind(caller)
            cause = f"{where} calls init_process_group, but {self._told_yes} was told that there is a group already."
            raise Uncatchable(LaunchError(cause, "pass --no-dist-init, which leaves the group to the program"))

    def settle(self) -> None:
        """Call it once a group is being made, by whomever."""
        self._told_no = ""
        if self._step_hook:
            self._step_hook.remove()

    def warn_if_never_made(self) -> None:
        """Call it when the program has ended well."""
        if self._told_no and self._may_stop:
            fix = f"if they should work together, {_USE_WRAPPERS}; --no-dist-init silences this"
            self._client.log_once(f"warning: the ranks have worked alone: {self._was_told_no}\nfix: {fix}")

    @property
    def _owner(self) -> "Owner":
        if not self._reader:
            from .owner import Owner

            self._reader = Owner(self._program)
        return self._reader

    @property
    def _may_stop(self) -> bool:
        """A lone rank gets the same result with either answer, and a forked child is not the rank."""
        return self._config.size > 1 and os.getpid() == self._pid

    @property
    def _was_told_no(self) -> str:
        return f"{self._told_no} was told that there is none, since {self._reason}."

    def _is_promised_to(self, asker: FrameType) -> bool:
        """A library may ask while the program is still loading, so the program's own first question decides anew."""
        is_own = self._owner.is_own(asker)
        if self._is_promised is None or (is_own and not self._is_final):
            verdict = self._owner.decide(asker)
            self._is_promised, self._reason, self._is_final = verdict.is_wrappers, verdict.reason, is_own
            if self._config.options.verbose:
                self._client.log_once(str(verdict))
        return bool(self._is_promised) and not self._owner.is_on_way_to_init(asker)

    def _note(self, has_group: bool, asker: FrameType) -> None:
        if has_group:
            self._told_yes = self._told_yes or self._owner.own_line(asker)
        elif not self._told_no:
            self._told_no = self._owner.own_line(asker)
            if self._may_stop:
                self._step_hook = before_step.call(self._check_step)

    def _check_step(self) -> None:
        """One rank may fit something alone before the init. If several do, they train apart."""
        if not self._may_stop:
            return
        client, rank = self._client, self._config.rank
        if not self._has_stepped:
            self._has_stepped = True
            if client.send(GroupUse(rank, "steps alone")):
                client.wait_for(lambda: client.are_several_alone, _COMPANY_WAIT)
        if client.are_several_alone or (rank and not self._config.watched):
            where = self._owner.own_line(sys._getframe())
            cause = f"several ranks take optimizer steps with no process group, as at {where}: {self._was_told_no}"
            fix = f"{_USE_WRAPPERS}; if the ranks are meant to work alone, pass --independent or --no-dist-init"
            raise Uncatchable(LaunchError(cause, fix))
