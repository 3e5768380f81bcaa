"""Every message between the project's processes, in the order in which a job uses them.

A change to one that crosses between nodes needs a new PROTOCOL in handshake.py.
"""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Literal

from ..options import Options, Tool
from .codec import Message as Message
from .codec import decode as decode
from .codec import encode as encode

# The rendezvous.


class Ports(Message):
    """What rank 0's task has reserved for one attempt."""

    store: int
    free: int  # for MASTER_PORT
    is_users_taken: bool = False  # another launch has the MASTER_PORT that the user has asked for


class LastAttempt(Message):
    """What a task that has lost its coordinator tells the next one."""

    run: str
    attempt: int
    restarts: int
    task: int | None  # its place among that attempt's tasks; None for a spare


class JoinRequest(Message):
    """A task asks for its place in the job. `rank` and `size` count tasks."""

    rank: int
    size: int
    node: str
    machine: str = ""  # tells apart two machines that have one host name
    options: Mapping[str, str] = field(default_factory=dict)
    address: str = ""  # that of the connection to the coordinator
    chosen_address: str = ""  # that of --interface
    python: bool = False
    gpu_mask: str = ""
    cpus: str = ""  # "0-31,64-95"
    gpu_cpus: Sequence[str] = ()  # under --bind gpu, the CPUs near each visible GPU
    ports: Ports | None = None  # from each task that may get rank 0
    watch_any_command: bool = False
    error: str | None = None
    status: int = 0
    warnings: Sequence[str] = ()
    nproc: int = 1
    nproc_of: Literal["task", "gpus", "cpus"] = "task"  # tasks that see the same GPUs or CPUs divide their nproc
    gpus: int = 0  # how many the task sees; counted under --nproc-per-node only
    role: str = "default"
    node_rank: int | None = None  # as typed
    master_name: str = ""  # the user's name for rank 0's node, if it is right
    order: Sequence[int] = ()  # an Identity's
    is_node: bool = False  # it counts as a node of its own, even beside others on one host, as a torchrun agent does
    requeues: int = 0  # how often Slurm has requeued the job
    last_attempt: LastAttempt | None = None
    has_own_log: bool = False  # an Identity's


class NoVacancy(Message):
    """The launch has all its tasks. One that comes now belongs to another, such as the next in a job script."""


class DryRun(Message):
    """A task's lines for --dry-run, which the coordinator prints."""

    lines: Sequence[str]


class Abort(Message):
    """The rendezvous has failed. With a reason, the task prints it; otherwise the coordinator's own line will do."""

    status: int
    reason: str = ""


class JobInfo(Message):
    """What all tasks are told of one attempt."""

    run: str  # a name that no other run has
    attempt: int
    world_size: int
    tasks: int
    nodes: int
    master_addr: str
    master_name: str
    ports: Ports
    process_mapping: str  # which ranks share a node, as PMI writes it
    all_python: bool
    watch_any_command: bool
    coordinator_rank: int | None  # the first rank of the coordinator's task, if it has any
    coordinator_node: str
    coordinator_address: str
    backup_reporter: int | None  # the task that reports the loss of the coordinator
    third_parties: Sequence[str]  # addresses of a few nodes besides the coordinator's
    restarts: int = 0  # an attempt that only takes in more nodes is none
    requeues: int = 0
    has_master_moved: bool = False  # rank 0 is not where it was launched, so the user's MASTER_ADDR does not hold


class RankAssignment(Message):
    """One rank's place among the others."""

    rank: int
    local_rank: int
    local_size: int
    role_rank: int
    role_size: int
    gpu_slot: int  # place among the node's ranks that see the same GPUs
    cpu_pool: str
    cpu_slot: int  # place among the node's ranks that draw on the same pool
    cpu_sharers: int


class TaskAssignment(Message):
    """Begins an attempt in one task. Its size does not depend on the world's, so the rendezvous grows linearly.

    A task on standby starts no ranks. Those in its assignment only show what to load a template for.
    """

    job: JobInfo
    task: int  # its place among this attempt's tasks
    node: str
    node_rank: int
    address: str
    ranks: Sequence[RankAssignment]
    is_standby: bool = False


class Endpoint(Message):
    """Where the coordinator listens. A file, MPI or a rendezvous of torch's carries it to the other tasks."""

    hosts: Sequence[str]
    port: int
    key: str = ""
    token: str = ""  # serves as the secret; only set where no other account can read the message


class TorchRendezvous(Message):
    """To the helper that runs a rendezvous of torch's."""

    backend: str
    endpoint: str
    run_id: str
    size: int
    conf: Mapping[str, str]
    timeout: float


class TorchRank(Message):
    rank: int


class EndpointWanted(Message):
    pass


class TorchError(Message):
    text: str


# From the wrapper to boot.


class Plan(Message):
    """A rank's variables, CPUs, GPU and log files."""

    variables: Mapping[str, str]
    sources: Mapping[str, str]
    cpus: Sequence[int] | None  # None: left as the launcher set them
    gpu_slot: int
    address: str
    store_host: str
    store_port: int
    log_directory: str | None
    logged: Sequence[int]  # those of descriptors 1 and 2 that go straight to the rank's files
    latest_link: str | None  # one rank of each node points it at the log directory


class Descriptors(Message):
    """The open files that a rank gets from the wrapper."""

    store: int | None = None  # rank 0's listener
    port_claim: int | None = None  # an unwatched rank 0 holds the launch's claim on MASTER_PORT
    supervisor: int | None = None
    dumps: int | None = None  # a pipe to the supervisor, for faulthandler
    stdout: int | None = None  # the console, under --log-dir
    stderr: int | None = None
    pmi: int | None = None
    new_stdout: int | None = None  # a pipe to the supervisor, or /dev/null
    new_stderr: int | None = None
    launchers_pmi: int | None = None  # only in a handover

    def numbers(self) -> list[int]:
        return [fd for fd in vars(self).values() if fd]

    def renumbered(self, numbers: Sequence[int]) -> "Descriptors":
        """The same files, as another process has received them."""
        return Descriptors(**dict(zip((name for name, fd in vars(self).items() if fd), numbers, strict=True)))


class Preload(Message):
    """What a template may import."""

    rank_variables: Sequence[str]  # those whose value differs between the ranks or the attempts
    max_imports: int | None = None  # of those in the program's beginning
    with_dynamo: bool = True


class BootConfig(Message):
    """All that boot knows when it starts."""

    options: Options
    launcher: str
    rank: int
    size: int
    node: str
    pmi: str | None  # an Identity's, or "supervisor"
    started: float
    argv0: str
    tool: Tool | None
    plan: Plan | None  # None until MPI has carried the endpoint
    endpoint: Endpoint | None  # in that case, on rank 0
    watched: bool  # if not, the supervisor leaves after start-up
    fds: Descriptors = Descriptors()
    warning: str | None = None  # from putting the plan into effect
    is_task: bool = True  # the launcher's variables, such as SLURM_PROCID, describe this rank
    is_resumed: bool = False  # the program gets --resume-args
    preload: Preload | None = None  # set for a template
    handover: str | None = None  # if set, the descriptors are not inherited, but offered under this name


class Preloaded(Message):
    """From the template. It forks a rank for each BootConfig that it gets from then on."""

    unsafe_reason: str = ""
    retry: Preload | None = None  # the part of the imports that was safe, if torch is in it
    shared: str = ""  # what it has imported, and up to which line, for -v


class ReleaseRanks(Message):
    """To the template: that was the attempt's last rank."""


class Forked(Message):
    """From the template; or from boot, where a command in between has started it."""

    pid: int


# From boot to its supervisor, which passes most of them on to the coordinator.


class End(Message):
    """How a rank ended. The kinds are those of the report."""

    kind: Literal["exit", "exception", "problem", "signal", "vanished", "lost", "unwatched"]
    status: int = 0
    detail: str = ""
    secondary: bool = False  # a broken connection, which a peer's end usually causes
    timed_out: bool = False  # a collective's timeout, which a peer's absence usually causes
    aborted: bool = False  # it has called MPI_Abort, or has left from native code as that does
    out_of_memory: str = ""  # the limit, if the kernel has killed it or a child of it for that
    stack: str = ""  # where it has raised, called `sys.exit` or crashed
    is_early: bool = False  # it has raised before it began to train, so its peers may not have come this far yet
    is_scripts: bool = False  # the exit of a command that is not Python, which tells nothing of the Python below


class PhaseChanged(Message):
    """A rank has reached a step of start-up, or the program."""

    rank: int
    name: str
    hint: str = ""  # for the summary, if the rank dies in this phase
    seconds: Mapping[str, float] = field(default_factory=dict)


class Loading(Message):
    """The program is at a step of start-up, whose first seconds count toward no stall. Sent again with 0 at its end."""

    seconds: float


class Loaded(Message):
    """A rank has imported torch, or is starting MPI."""

    rank: int
    library: Literal["torch", "mpi"]
    version: str


class Notice(Message):
    """Printed once for the job, however many ranks send it."""

    text: str


class MpiStarted(Message):
    """MPI_Init has returned. It comes with the rank's PMIx socket, if there is one."""


class Monitoring(Message):
    """Boot has started the thread that answers SnapshotWanted."""


class Work(Message):
    """What a rank has done so far. The last three fields count from its first step; see boot/monitor/time_meter.py."""

    steps: int = 0
    batches: int = 0
    step_seconds: float | None = None  # the mean of the latest steps
    seconds_since_step: float | None = None
    seconds: float = 0
    data_seconds: float = 0
    communication_seconds: float | None = 0  # None on NCCL, unless the user has switched its timing on


class Stillness(Message):
    """For how many seconds a rank has made no progress, and for how many of them it was seen not to be at work."""

    seconds: float = 0
    blocked: float = 0  # in a collective or a loader, or stopped
    asleep: float = 0  # it has not run, and nor have its children
    usual_step: float = 0  # the usual time from one sign of progress to the next


class GpuUse(Message):
    """What NVML says of a rank's GPU as a whole. A MIG device has no figure for its use."""

    memory_bytes: int | None
    total_memory_bytes: int | None
    percent: int | None


class WaitShares(Message):
    """Quartiles, over windows of a second or more, of the share of its usual step that a rank waits in collectives."""

    windows: int
    low: float
    median: float
    high: float


class Waits(Message):
    """How much a rank waits for the others, over the whole run and lately."""

    whole: WaitShares
    recent: WaitShares
    starved: float = 0  # the share of the time for which the rank has waited for a core; the supervisor adds it


class GroupState(Message):
    """How far a rank has come in one process group."""

    name: str
    ranks: str  # "0-7"; empty once the group is destroyed
    entered: int
    is_waiting: bool
    recent: Sequence[str] = ()  # the last collectives, up to number `entered`


RankState = Literal["running", "stopped", "holds the GIL"]

UNASKED = -1  # the round of a snapshot that answers no SnapshotWanted


class Snapshot(Message):
    """Where a rank is. Boot sends one each second, and the supervisor passes on the latest at a signal and at the exit.

    The supervisor fills in the fields from `cpu` on, and the first ones for a rank that cannot answer.
    """

    round: int
    rank: int
    state: RankState
    stack: str
    entered: int
    completed: int
    groups: Sequence[GroupState] = ()
    work: Work = Work()
    moves: int = 0  # it grows whenever boot has seen progress
    is_blocked: bool = False
    has_counts: bool = True  # a command that is not Python gives none
    cpu: float = 0  # in cores
    memory_bytes: int = 0
    peak_memory_bytes: int = 0
    waits: Waits | None = None
    stillness: Stillness = Stillness()
    gpu: GpuUse | None = None


class Initializing(Message):
    """The program's own `init_process_group` waits for rank 0 at this address."""

    rank: int
    host: str
    port: int
    is_local: bool


class RankClaimed(Message):
    """The program has given `init_process_group` its SLURM_PROCID for a rank, which a task's ranks all share."""

    rank: int
    claimed: int
    host: str
    port: int


class Initialized(Message):
    rank: int


class Reinitializing(Message):
    """Rank 0 has let go of its store, and calls `init_process_group` again. All ranks get this."""


class GroupUse(Message):
    """What a rank does about the wrapper's group. An idle one has no use for it, but joins if another rank has."""

    rank: int
    use: Literal["joins", "idle", "declines", "steps alone"]


class GroupDestroyed(Message):
    rank: int


class HostsStore(Message):
    """From rank 0, with a pipe. The supervisor closes it once no other rank needs the store."""


class Overdue(Message):
    """An NCCL collective is about to time out. With no groups, it has completed after all."""

    rank: int
    groups: Sequence[GroupState]


class Finalizing(Message):
    """Python has shut down, and only MPI_Finalize is left. To the coordinator: that holds for the whole task."""


class RankEnded(Message):
    """A rank's program is over. Boot sends it first, and the supervisor again if `wait4` tells otherwise."""

    rank: int
    end: End
    seconds: Mapping[str, float] = field(default_factory=dict)
    stderr: str = ""  # its last lines, if the rank has failed and the console did not get them
    log: str = ""  # the path of its file for those
    groups: Sequence[GroupState] = ()  # after a timeout or a broken connection


# From a supervisor to the coordinator.


class AttemptBegun(Message):
    """The task has its assignment. All that it sends from here on is about this attempt."""

    attempt: int


class TaskStarted(Message):
    """All of the task's ranks have reached the program."""


class Signalled(Message):
    """The task has had a signal that a scheduler may send."""

    name: str


class StoppedAtWork(Message):
    """A rank that has gone on making progress since the failure is getting its SIGTERM."""


class SkippedFinalize(Message):
    """A rank has exited without MPI_Finalize, so its peers would wait there for ever."""


class Saving(Message):
    """A process of the task has just written to a file, while the job is being stopped.

    The coordinator passes it on to all tasks, since a distributed checkpoint is complete only once all have met.
    """

    what: str  # "rank 0 on n01 is still writing /data/ckpt.pt"
    is_holding_up: bool  # the ranks would have been stopped by now


class TaskExited(Message):
    """All of the task's ranks have exited."""

    stays: bool  # the supervisor waits for the end of the job


class OutputBacklog(Message):
    """Whether the console or a log has yet to take some of what the task's ranks wrote before they exited."""

    is_pending: bool


class Ready(Message):
    """The answer to Prepare. No process of the last attempt is left in this task."""

    problem: str = ""  # why its node must run no ranks: "has 7 GPUs, and had 8 at the start"
    ports: Ports | None = None  # for the next attempt, from each task that may get rank 0


class PmiBarrier(Message):
    """The keys that the task's ranks have put since the last barrier. The reply has those of all tasks."""

    keys: Mapping[str, str]


class StacksWanted(Message):
    """The user has sent SIGURG."""


class Usage(Message):
    """A rank's process has exited."""

    rank: int
    peak_memory_bytes: int
    waits: Waits | None


# From the coordinator to a supervisor.


class Stop(Message):
    """The attempt must end. The supervisor passes this on to boot, which then skips the teardown."""

    status: int
    delay: float  # until SIGTERM


class Summary(Message):
    """A failure's summary, for a task that has a log of its own."""

    text: str


class Prepare(Message):
    """The job goes on, in another attempt or another allocation. The task stops all that its ranks have left."""

    runs_health_check: bool  # one task of each node does


class TimeWarning(Message):
    """The time limit is near, so the ranks get --save-signal."""


class Fence(Message):
    """Others may take over this task's ranks at any moment, so it must kill them now."""


class GroupWanted(Message):
    """Some rank waits for the wrapper's group, or none ever will. The supervisor passes it on to boot."""

    is_wanted: bool


class SeveralAlone(Message):
    """Two ranks take optimizer steps, although they were told that they have no group. Boot gets this too."""


class EndHeard(Message):
    """Wakes boot's thread, so that it leaves before Python shuts down."""


class StoreUnused(Message):
    """No other rank needs rank 0's store any more."""


class AbandonFinalize(Message):
    """The ranks in MPI_Finalize wait for one that has skipped it."""


class SnapshotWanted(Message):
    """Asks where each rank is. The supervisor passes it on to boot."""

    round: int
    seconds: float  # within which the answers are due
    groups: bool = False
    gpus: bool = False


class CoordinatorDone(Message):
    """The coordinator's own ranks have exited, so its loss would be no failure."""


class Release(Message):
    """The coordinator no longer follows this task. The supervisor exits once its ranks have."""

    status: int = 0  # the job's, so far


# Between `trampoline status` and the coordinator.


class RunningJob(Message):
    """The file by which `status` finds a job. It may be of another release, so only add fields, with defaults."""

    names: Sequence[str]
    program: str
    size: int
    started: float
    host: str
    endpoint: Endpoint
    machine: str = ""


class StatusWanted(Message):
    json: bool
    stacks: bool


class StatusText(Message):
    text: str
