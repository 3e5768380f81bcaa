"""The wrapper's options, as one value. cli/params.py declares the flags that fill it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

MAX_RANKS = 1 << 20
MAX_NPROC = 1024

OWN_RENDEZVOUS = (None, "static", "file", "mpi")  # any other --rdzv-backend is torch's

RECOVERY_NODE_TIMEOUT = 10.0  # the default of --node-timeout in a job that can go on after a node's loss

_SHARED = (
    "mpi_init backend imports round_robin timeout init_timeout dry_run rdzv_backend "
    "grace kill_after node_timeout stall_timeout signal_window nnodes max_restarts spare_nodes max_requeues "
    "independent"
)


@dataclass(frozen=True)
class Setting:
    """An option or a variable, as `--dry-run` and `check` show it."""

    name: str
    value: str
    source: str  # "command line", a variable's name, "environment" or a file
    applies: bool = True  # False for a default that this launch passes over


@dataclass(frozen=True)
class Options:
    """Each field is the flag of the same name, with the wrapper's own default."""

    dist_init: bool | None = None  # None: the group starts at its first use
    mpi_init: bool | None = None  # None: on where the library fits the launcher
    backend: str | None = None
    imports: Sequence[str] = ()
    round_robin: int = 1
    timeout: float = 1800
    init_timeout: float = 600
    launcher: str | None = None
    interface: str | None = None  # of a list, the first that this node has
    prefers_interface: bool = False  # no flag: it gives way to the user's GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME
    rdzv_backend: str | None = None
    rdzv_endpoint: str | None = None
    rdzv_id: str | None = None
    rdzv_conf: dict[str, str] | None = None
    rank: int | None = None
    world_size: int | None = None
    watch: bool | None = None  # None: on for a Python program that has peers
    grace: float = 10
    kill_after: float = 30
    node_timeout: float = 120
    stall_timeout: float | None = None
    stall_warning: float = 600  # 0: never
    independent: bool = False
    signal_window: float = 1800
    log_dir: str | None = None
    report: str | None = None
    bind: str = "none"
    virtual_local_rank: bool = False
    dry_run: bool = False
    verbose: bool = False
    nproc_per_node: str | None = None  # a number, "gpu", "xpu", "cpu" or "auto"; None: the task is the one rank
    nnodes: int | None = None  # of a range, its upper end
    min_nodes: int | None = None  # its lower end
    node_rank: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    local_addr: str | None = None
    role: str = "default"
    max_restarts: int = 0
    spare_nodes: int = 0
    health_check: Sequence[str] = ()
    health_timeout: float = 60
    max_requeues: int = 0
    save_signal: int | None = None  # None: SIGTERM, for the ranks that have a handler for it
    save_time: float = 300  # the TIME of --save-signal
    resume_args: Sequence[str] = ()
    rejoins: bool = False  # no flag: the tasks are started one by one, so a lost one may be started again
    in_pod: bool = False  # no flag: Kubernetes runs the job
    preload: bool | None = None  # None: on where it is safe
    redirects: Mapping[str, int] | None = None  # for a local rank or "*": 1 is standard output, 2 is error, 3 both
    tee: Mapping[str, int] | None = None
    log_line_prefix_template: str | None = None
    local_ranks_filter: str | None = None  # "0-1,8"
    show_ranks: str | None = None
    wrap: Sequence[str] = ()
    wrap_ranks: str | None = None
    warnings: Sequence[str] = ()  # about the command line
    typed: Sequence[str] = ()  # the fields that a flag or a variable has set
    defaulted: Sequence[str] = ()  # the fields that a file of defaults has set
    settings: Sequence[Setting] = field(default=(), compare=False)  # this and the next only for --dry-run and check
    variables: Sequence[Setting] = field(default=(), compare=False)  # those of the files' [env] tables

    def is_set(self, name: str) -> bool:
        """Whether a field has its value from anywhere but the wrapper's own default."""
        return name in self.typed or name in self.defaulted

    @property
    def is_agent(self) -> bool:
        """Whether the ranks are this wrapper's own, as torchrun's are. The launcher then knows nothing of them."""
        return bool(self.nproc_per_node or self.has_attempts)

    @property
    def has_attempts(self) -> bool:
        """Whether a task may start its ranks more than once."""
        return bool(self.max_restarts or self.moves_ranks)

    @property
    def moves_ranks(self) -> bool:
        """Whether a rank may be on another node in the next attempt."""
        return bool(self.spare_nodes or self.min_nodes or self.rejoins)

    @property
    def replaces_nodes(self) -> bool:
        """Whether the job restarts after a node's loss."""
        return self.moves_ranks and self.max_restarts > 0

    @property
    def can_recover(self) -> bool:
        """Whether the job goes on after a node's loss, in this allocation or the next."""
        return self.replaces_nodes or self.max_requeues > 0

    @property
    def has_own_rendezvous(self) -> bool:
        """Whether the tasks meet without torch. Its c10d would take no newcomer later, so ours stands in for that."""
        return self.rdzv_backend in OWN_RENDEZVOUS or self.rejoins

    @property
    def follows_time_limit(self) -> bool:
        return bool(self.max_requeues or self.save_signal)

    @property
    def needs_supervisor(self) -> bool:
        """Whether these options cannot work in a task that execs the program."""
        picks_output = self.redirects or self.tee or self.local_ranks_filter or self.show_ranks
        return bool(self.is_agent or self.health_check or self.follows_time_limit or self.independent or picks_output)

    @property
    def progress_interval(self) -> float:
        """The seconds between two looks at a rank's progress."""
        limits = [limit for limit in (self.stall_timeout, self.stall_warning) if limit]
        return max(0.05, min([4.0, *limits]) / 4)

    def out_of_restarts(self) -> str:
        """Says why a job that has reached --max-restarts gets no further attempt."""
        if not self.max_restarts:
            return "--max-restarts is 0"
        return f"the job has had {self.max_restarts} restart{'s' if self.max_restarts > 1 else ''} (--max-restarts)"

    def shared(self) -> dict[str, str]:
        """The options on which all ranks must agree, by flag, in the words of the error that compares them."""
        values = {name: getattr(self, name) for name in _SHARED.split()}
        for name in ("backend", "mpi_init"):  # a default for these may apply on some nodes only
            values[name] = values[name] if name in self.typed else None
        values |= {"dist_init": self.dist_init is not False, "watch": self.watch is not False}
        values |= {"nproc_per_node": bool(self.nproc_per_node), "health_check": "health_check" in self.typed}
        if self.min_nodes:
            values["nnodes"] = f"{self.min_nodes}:{self.nnodes}"
        values["import"] = ",".join(values.pop("imports")) or None
        return {"--" + name.replace("_", "-"): _in_words(value) for name, value in values.items()}


@dataclass(frozen=True)
class Tool:
    """`check` or `bench`, which runs in the program's place. All but the first two fields are bench's."""

    name: str
    json: bool | None = None
    collective: Sequence[str] = ()
    begin_size: int = 0
    end_size: int | None = None
    step_factor: int = 0
    warmup_iters: int = 0
    num_iters: int = 0
    blocking: str = ""
    check: str = ""
    data_types: Sequence[str] = ()
    device: str | None = None
    compare: Sequence[str] | None = None
    plot: str | None = None


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "it on" if value else "it off"
    if value is None:
        return "it unset"
    return f"{value:.10g}" if isinstance(value, float) else str(value)
