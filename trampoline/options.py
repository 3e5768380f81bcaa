"""The wrapper's options, as one value. cli/params.py declares the flags that fill it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

MAX_RANKS = 1 << 20

_SHARED = (
    "mpi_init backend imports round_robin timeout init_timeout dry_run rdzv_backend "
    "watch grace kill_after node_timeout stall_timeout"
)


@dataclass(frozen=True)
class Options:
    dist_init: bool | None = None  # None: on, without the user having said so
    mpi_init: bool | None = None  # None: on where the library fits the launcher
    backend: str | None = None
    imports: Sequence[str] = ()
    round_robin: int = 1
    timeout: float = 1800
    init_timeout: float = 600
    launcher: str | None = None
    interface: str | None = None
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: dict[str, str] | None = None
    rank: int | None = None
    world_size: int | None = None
    watch: bool = True
    grace: float = 10
    kill_after: float = 30
    node_timeout: float = 120
    stall_timeout: float | None = None
    log_dir: str | None = None
    report: str | None = None
    bind: str = "none"
    virtual_local_rank: bool = False
    dry_run: bool = False
    verbose: bool = False

    def shared(self) -> dict[str, Any]:
        """The options on which all ranks must agree, by flag."""
        values = {name: getattr(self, name) for name in _SHARED.split()}
        values["dist_init"] = self.dist_init is not False
        values["import"] = list(values.pop("imports"))
        return {"--" + name.replace("_", "-"): value for name, value in values.items()}

    def stays_watched(self, size: int) -> bool:
        """Whether the helpers stay after start-up. A lone rank has no peer to wait for or to end."""
        return self.watch and bool(size > 1 or self.stall_timeout or self.report or self.log_dir)
