"""The supervisor's side of --preload. boot/preload/ is the process that does the imports and forks the ranks."""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ..errors import log
from ..plan.gpus import MASKS
from ..protocol import messages as m
from ..protocol.channel import Channel
from ..protocol.connection import Connection
from ..system.loop import Loop
from . import spawn
from .spawn import RankSpec

_FORK_WAIT = 60.0
_PER_ATTEMPT = ("TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "MASTER_PORT")
_PER_PLACE = (  # these change when a rank moves to another node, or the world changes its size
    *("RANK", "WORLD_SIZE", "NODE_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "SLURM_PROCID", "SLURM_NODEID", "SLURM_NTASKS", "SLURM_NNODES"),
)
_OPENMP_PLACES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}


def unsafe_reason(specs: Sequence[RankSpec]) -> str:
    """Why these ranks cannot come from one process, as far as can be told before it starts. Empty if they can."""
    first, options = specs[0], specs[0].config.options
    if options.preload is False:
        return "--no-preload"
    if not first.boots:
        return "the command is not a Python program"
    if len(specs) == 1 and not (options.has_attempts or options.preload):
        return "there is one rank, and no restart"
    if first.command.forks or options.wrap:
        return "a command before Python stays as its parent"
    if options.bind != "none" and len(first.command.interpreter) > 1:
        return "a command before Python may overrule --bind"
    if any(spec.command != first.command for spec in specs):
        return "the ranks' commands differ"
    read_at_import = ["OMP_NUM_THREADS"]
    if not os.path.exists("/dev/nvidiactl"):  # CUDA reads its mask later
        read_at_import += MASKS
    plans = _plans(specs)
    if differ := sorted(name for name in read_at_import if len({plan.variables.get(name) for plan in plans}) > 1):
        return f"torch reads {' and '.join(differ)} at import, and the ranks' values differ"
    if options.bind != "none" and not _OPENMP_PLACES.isdisjoint(os.environ):
        return "OpenMP takes its places from the CPUs at import, and --bind gives each rank others"
    return ""


class Template:
    """A process that has the variables which all these ranks share, and forks them on request.

    `loaded` gets the reason why it cannot be used, or "" once it can. `mask` is the ranks' signal mask.
    """

    def __init__(self, loop: Loop, specs: Sequence[RankSpec], mask: set[int], loaded: Callable[[str], None]) -> None:
        self.pid: int | None = None
        self._loop = loop
        self._mask = mask
        self._loaded = loaded
        self._is_ready = False
        config, plans = specs[0].config, _plans(specs)
        common = dict(set.intersection(*({*plan.variables.items()} for plan in plans)))
        if config.options.has_attempts:
            changing = _PER_ATTEMPT + _PER_PLACE if config.options.moves_ranks else _PER_ATTEMPT
            common = {name: value for name, value in common.items() if name not in changing}
        self._rank_variables = sorted({name for plan in plans for name in plan.variables} - common.keys())
        plan = replace(plans[0], variables=common, cpus=None, logged=())
        self._spec = replace(specs[0], config=replace(config, plan=plan, is_resumed=False))

    def start(self) -> None:
        self._load(m.Preload(self._rank_variables))

    def fork(self, config: m.BootConfig) -> int | None:
        """The pid of a new rank, which waits for `end_batch`. None if there is no template to ask."""
        if not self._is_ready:
            return None
        channel = self._connection.channel
        channel.socket.settimeout(_FORK_WAIT)
        channel.send(config, config.fds.numbers())
        with suppress(OSError):
            if isinstance(reply := channel.receive_one(), m.Forked):
                return reply.pid
        self.kill()
        return None

    def end_batch(self) -> None:
        """Ends the batch: the intermediate process exits, and the supervisor adopts the ranks."""
        if self._is_ready:
            self._connection.channel.send(m.ReleaseRanks())

    def kill(self) -> None:
        if self.pid:
            self._connection.close()
            with suppress(ChildProcessError):
                if os.waitpid(self.pid, os.WNOHANG)[0] == 0:  # else it is gone, and its pid may be another's
                    os.kill(self.pid, signal.SIGKILL)
                    os.waitpid(self.pid, 0)
        self.pid = None
        self._is_ready = False

    def _load(self, preload: m.Preload) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            config = replace(self._spec.config, fds=m.Descriptors(supervisor=theirs.fileno()), preload=preload)
            try:
                self.pid = spawn.fork(replace(self._spec, config=config), self._mask)
            except BlockingIOError:
                self._loaded("there is no room for another process")
                return
        self._connection = Connection(self._loop, Channel(ours), self._answered, self._died)

    def _answered(self, answer: m.Message) -> None:
        assert isinstance(answer, m.Preloaded)
        self._connection.detach()
        if answer.unsafe_reason:
            self.kill()
        else:
            self._is_ready = True
            if self._spec.config.options.verbose:
                log(answer.shared)
        if not answer.retry:
            self._loaded(answer.unsafe_reason)
            return
        if self._spec.config.options.verbose:
            log(f"preloading starts again with fewer imports: {answer.unsafe_reason}.")
        self._load(answer.retry)

    def _died(self, _: OSError) -> None:
        self.kill()
        self._loaded("the template died")


def _plans(specs: Sequence[RankSpec]) -> list[m.Plan]:
    return [spec.config.plan for spec in specs if spec.config.plan]
