"""Starting a watched task's ranks. It is the same for one rank or eight, and for the first attempt or a later one."""

import errno
import os
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..errors import log
from ..plan.decide import plan_task
from ..protocol import messages as m
from ..system import linux, network, processes
from ..system.loop import Loop
from . import spawn
from .join import Rendezvous
from .output.routes import Routes
from .pmi.relay import LauncherPmi
from .spawn import Process, RankSpec

if TYPE_CHECKING:  # only a task that needs them pays for these imports
    from .pmi.server import PmiServer
    from .template import Template

_TASK_NUMBERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")  # a sweep may pick its trial by these
_SPARE_FILES = 20  # descriptors for starting one more rank, and then for stopping them all


class RankStarter:
    """For each attempt: `prepare`, then `spawn` for each rank, and then `end_batch`.

    `ready` is called once the ranks can be spawned, which may be after a template has loaded. `send` gets messages for
    the coordinator. `aborted` gets a rank that has called MPI_Abort, and its status.
    """

    def __init__(
        self,
        loop: Loop,
        rendezvous: Rendezvous,
        spec: RankSpec,
        send: Callable[[m.Message], None],
        ready: Callable[[], None],
        aborted: Callable[[int, int], None],
    ) -> None:
        self._loop = loop
        self._rendezvous = rendezvous
        self._identity = rendezvous.identity
        self._spec = spec
        self._options = spec.config.options
        self._send = send
        self._ready = ready
        self._aborted = aborted
        self._mask: set[int] = set()
        self._file_limit = 0
        self._specs: dict[int, RankSpec] = {}  # by rank, without descriptors
        self._places: dict[int, m.RankAssignment] = {}
        self._routes = Routes(loop, self._options, send)
        self._launchers_pmi = LauncherPmi(loop, self._identity, partial(aborted, spec.config.rank))
        self._serves_pmi = self._options.is_agent and not (self._options.independent or self._fits_launchers_pmi())
        self._trial_ports: list[socket.socket] = []  # each keeps other launches off one trial's MASTER_PORT
        self._pmi_server: PmiServer | None = None
        self._template: Template | None = None
        self._has_tried_template = False
        self._is_loading = False
        self._is_standby = False

    @property
    def template_pid(self) -> int | None:
        return self._template.pid if self._template else None

    def open(self, mask: set[int]) -> None:
        """Call it once, before the first attempt. `mask` is the signal mask that the ranks start with."""
        self._mask = mask
        self._file_limit = linux.raise_file_limit()
        if self._options.independent:
            self._launchers_pmi.hide(but=_TASK_NUMBERS)
        elif self._serves_pmi:
            self._launchers_pmi.hide()
        else:
            self._launchers_pmi.offer()

    def withdraw(self) -> None:
        """Undoes `open`, for a task that becomes its rank after all."""
        self._launchers_pmi.withdraw()

    def prepare(self, task: m.TaskAssignment | None) -> None:
        """Plans an attempt's ranks. With no assignment, the task's one rank starts without a plan.

        A task on standby only loads its template, and gets no call of `ready`.
        """
        if task is None:
            self._specs = {self._spec.config.rank: self._spec}
            self._ready()
            return
        self._is_standby = task.is_standby
        if task.is_standby and self._has_tried_template:
            return
        self._routes.begin_attempt(task)
        if self._serves_pmi and not task.is_standby:
            self._serve_pmi(task)
        plans = plan_task(self._identity, task, self._options, self._spec.command)
        self._places = {place.rank: place for place in task.ranks}
        self._specs = {
            place.rank: self._rank_spec(task.job, place, plan) for place, plan in zip(task.ranks, plans, strict=True)
        }
        if self._options.is_agent and not self._has_tried_template:
            self._load_template()
        else:
            self._call_ready()

    def late_plan(self, task: m.TaskAssignment) -> m.Plan:
        """The plan for a rank that has started without one."""
        (plan,) = plan_task(self._identity, task, self._options, self._spec.command)
        return plan

    def spawn(self, rank: int) -> Process:
        """Opens a rank's descriptors, and forks it: from the template if there is one, and else from this process."""
        if processes.count_open_files() + _SPARE_FILES > self._file_limit:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        spec = self._with_descriptors(self._specs[rank])
        with spawn.connected(spec) as (spec, channel, dumps):
            pid = self._template.fork(spec.config) if self._template else None
            process = Process(pid or spawn.fork(spec, self._mask), channel, dumps)
        return process

    def end_batch(self) -> None:
        """Lets the ranks run that the template has forked. Without restarts, it is then of no more use."""
        if self._rendezvous.ports:
            self._rendezvous.ports.close_store()
        if self._template:
            self._template.end_batch()
            if not self._options.has_attempts:
                self._template.kill()

    def leave_pmi_barrier(self, barrier: m.PmiBarrier) -> None:
        if self._pmi_server:
            self._pmi_server.leave_barrier(barrier)

    def plan_of(self, rank: int) -> m.Plan | None:
        return self._specs[rank].config.plan

    def error_log(self, rank: int) -> tuple[str, str]:
        return self._routes.error_log(rank)

    def report_backlog(self) -> None:
        self._routes.report_backlog()

    def close(self, has_started_mpi: bool) -> None:
        """Call it before the exit. It returns once all of the ranks' output is written."""
        if self._template:
            self._template.kill()
        self._routes.close()
        if has_started_mpi and not (self._serves_pmi or self._options.independent):
            self._launchers_pmi.finalize()

    def _fits_launchers_pmi(self) -> bool:
        """A launcher offers one PMI slot for each task, and only once."""
        joined = self._rendezvous.joined
        has_one_rank_a_task = joined is not None and joined.assignment.job.world_size == joined.assignment.job.tasks
        return bool(self._identity.pmi) and has_one_rank_a_task and not self._options.has_attempts

    def _serve_pmi(self, task: m.TaskAssignment) -> None:
        from .pmi.server import PmiServer

        if self._pmi_server:
            self._pmi_server.close()
        self._pmi_server = PmiServer(self._loop, task, self._send, self._aborted)

    def _rank_spec(self, job: m.JobInfo, place: m.RankAssignment, plan: m.Plan) -> RankSpec:
        command = self._spec.command
        if self._options.independent:
            plan = self._with_own_port(plan)
        config = replace(self._spec.config, rank=place.rank, size=job.world_size, plan=self._routes.plan(place, plan))
        if self._serves_pmi:
            config = replace(config, pmi="supervisor")
        if self._options.independent:
            config = replace(config, pmi=None, is_task=False)
        if job.attempt > 0:
            config = replace(config, started=time.time(), is_resumed=True)
        if self._options.nproc_per_node or self._options.moves_ranks:
            config = replace(config, is_task=False)
        if self._options.nproc_per_node:
            command = command.for_local_rank(place.local_rank)
        return replace(self._spec, command=command, config=config)

    def _with_own_port(self, plan: m.Plan) -> m.Plan:
        listener, port = network.reserve_ports(private=True, avoid=None)
        self._trial_ports.append(listener)
        return replace(plan, variables={**plan.variables, "MASTER_PORT": str(port)})

    def _with_descriptors(self, spec: RankSpec) -> RankSpec:
        """Opens the rank's ends of its pipes and sockets. One rank's at a time, since `ulimit -n` may be low."""
        config, ports = spec.config, self._rendezvous.ports
        fds = self._routes.open(self._places[config.rank], config.plan) if config.plan else m.Descriptors()
        if config.rank == 0 and ports and not self._options.independent:
            fds = replace(fds, store=ports.copy_store())
        if self._pmi_server:
            fds = replace(fds, pmi=self._pmi_server.connect(config.rank))
        return replace(spec, config=replace(config, fds=fds))

    def _load_template(self) -> None:
        from .template import Template, unsafe_reason

        self._has_tried_template = self._is_loading = True
        specs = list(self._specs.values())
        if reason := unsafe_reason(specs):
            self._template_loaded(reason)
            return
        self._template = Template(self._loop, specs, self._mask, self._template_loaded)
        self._template.start()

    def _template_loaded(self, unsafe_reason: str) -> None:
        if unsafe_reason:
            text = f"each rank gets a fresh interpreter: {unsafe_reason}."
            if self._options.preload and "preload" in self._options.typed:
                self._send(m.Notice(f"warning: --preload is not safe here, so {text}"))
            elif self._options.verbose:
                log(text)
        self._is_loading = False
        self._call_ready()

    def _call_ready(self) -> None:
        if not (self._is_loading or self._is_standby):
            self._ready()
