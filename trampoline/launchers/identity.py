"""What a launcher tells one process."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..errors import LaunchError
from ..options import MAX_RANKS


@dataclass(frozen=True)
class Identity:
    """A task's place in its launch. `rank` and `size` count tasks."""

    launcher: str
    node: str
    rank: int | None = None  # None only until a rendezvous has assigned it
    size: int = 1
    local_rank: int | None = None
    local_size: int | None = None
    key: str = ""  # the same on all ranks of this launch, and on no other's
    step: str | None = None  # Slurm's JOB.STEP
    coordinator_host: str | None = None
    is_coordinator: bool | None = None  # None: the coordinator is rank 0
    pmi: str | None = None  # "pmi", "pmix" or "cray": how MPI_Init can reach the launcher
    pmi_fd: int | None = None
    tasks: Mapping[str, int] = field(default_factory=dict)  # ranks on each node, where the launcher says
    sources: Mapping[str, str] = field(default_factory=dict)
    warning: str = ""
    order: tuple[int, ...] = ()  # if set, `rank` is provisional: the task comes after those with a lower order
    is_hpc: bool = False  # this field and the next two are those of the launcher's row
    sets_torch_variables: bool = False
    kills_on_signal_exit: bool = False
    needs_secret: bool = False  # the nodes have other accounts on them, and a directory in common
    owns_step: bool = False  # this very process is a task of `step`, and not a child of one or a stranger
    lacks_subdomain: bool = False  # a pod's `coordinator_host` is only a guess, for which Kubernetes has no record
    has_own_log: bool = False  # its output goes to a place of its own, as a pod's does
    shares_output: bool = False  # a launcher merges it with the other tasks', and may mix long lines
    advice: str = ""  # this platform's fix for tasks that do not find each other
    notice: str = ""  # a warning that is due if the others have not come within seconds


def number(env: Mapping[str, str], name: str, low: int = 0, high: int = MAX_RANKS) -> int:
    """Reads a variable that must hold a whole number."""
    text = env.get(name, "").strip()
    if not (text.isascii() and text.isdigit() and len(text) < 20 and low <= int(text) <= high):
        cause = f"{name} is {text[:80]!r}, which is not a number from {low} to {high}."
        raise LaunchError(cause, f"correct or unset {name}", 2)
    return int(text)
