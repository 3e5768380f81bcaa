"""What the monitor thread does for a rank's NCCL groups, where a timeout raises no exception to learn from."""

from collections.abc import Callable
from typing import Any

from ... import torch_compat
from ...errors import LaunchError
from ...protocol.messages import BootConfig, Overdue
from ..client import SupervisorClient
from ..stdlib import time
from . import frames, progress

_AHEAD = 3.0  # seconds before the timeout at which a rank says where it waits; the monitor looks once a second
_SLACK = 2.0  # seconds after it in which torch may yet raise an error of its own


class NcclWatch:
    """Reports a collective that is about to time out, and limits the wait for a first connection."""

    def __init__(self, config: BootConfig, client: SupervisorClient, abort: Callable[[LaunchError], object]) -> None:
        self._config, self._client, self._abort = config, client, abort
        self._completed, self._waiting_since = 0, time.monotonic()
        self._is_overdue = False
        self._connecting_since: dict[str, float] = {}  # by group

    def check(self, counts: progress.Counts, main_thread: int) -> None:
        backends = torch_compat.nccl_backends() if progress.has_groups() else {}
        self._report_if_overdue(counts, [torch_compat.timeout_seconds(backend) for backend in backends.values()])
        if self._config.options.is_set("timeout") or self._config.tool:
            self._limit_connecting(backends, main_thread)

    def _report_if_overdue(self, counts: progress.Counts, timeouts: list[float]) -> None:
        """Says what the rank waits for, just before its timeout. torch's watchdog then ends it with SIGABRT."""
        now = time.monotonic()
        if not timeouts or counts.enqueued <= counts.completed or counts.completed != self._completed:
            self._completed, self._waiting_since = counts.completed, now
            if self._is_overdue:
                self._is_overdue = False
                self._client.send(Overdue(self._config.rank, ()))
        elif not self._is_overdue and now - self._waiting_since >= min(timeouts) - _AHEAD:
            self._is_overdue = True
            self._client.send(Overdue(self._config.rank, progress.group_states()))

    def _limit_connecting(self, backends: dict[Any, Any], main_thread: int) -> None:
        """Holds a group's first collective to a typed --timeout. NCCL connects there, and would wait for ever."""
        now, before = time.monotonic(), self._connecting_since
        self._connecting_since = {}
        for group, backend in backends.items():
            if progress.is_connecting(group, backend) and progress.is_in_torch(frames.innermost(main_thread)):
                since = self._connecting_since[group.group_name] = before.get(group.group_name, now)
                limit = torch_compat.timeout_seconds(backend)
                if now - since > limit + _SLACK:
                    cause = f"its first collective did not complete within {limit:g} s: NCCL was still connecting."
                    self._abort(LaunchError(cause, "see NCCL_DEBUG=INFO; if a rank is only late, raise --timeout"))
