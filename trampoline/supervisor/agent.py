"""Starting a task's ranks for each attempt, under --nproc-per-node, --max-restarts or the options for output."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from ..errors import log
from ..ipc import messages as m
from ..ipc.loop import Loop
from ..launchers.identity import Identity
from ..plan.decide import plan_task
from ..rendezvous.acceptor import raise_file_limit
from . import pmi, spawn
from .output import Output
from .rank import Rank
from .template import Template, unsafe_reason


class Agent:
    """`send` gets the messages that are for the supervisor or the coordinator."""

    def __init__(
        self,
        loop: Loop,
        identity: Identity,
        task: m.TaskAssignment,
        spec: spawn.RankSpec,
        send: Callable[[m.Message], None],
    ) -> None:
        self._loop, self._identity, self._task, self._spec, self._send = loop, identity, task, spec, send
        options = self._options = spec.config.options
        # A launcher offers one PMI slot for each task, and only once.
        fits_launcher = identity.pmi and task.job.world_size == task.job.tasks and not options.max_restarts
        self.serves_pmi = options.is_agent and not fits_launcher
        self._scratch = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"trampoline-{task.job.run}-{identity.rank}")
        self._template: Template | None = None
        self._unborn: list[tuple[Rank, spawn.RankSpec]] = []

    @property
    def template_pid(self) -> int | None:
        return self._template.pid if self._template else None

    def start(self, attempt: int, mask: set[int]) -> list[Rank]:
        """The ranks may get their processes later, once the template has loaded."""
        self._mask = mask
        if not attempt:
            self._prepare()
        self.output = Output(self._loop, self._options, self._send)
        self.pmi = pmi.Server(self._loop, self._task.job, attempt, self._send)
        plans = plan_task(self._identity, self._task, self._options, attempt)
        self._unborn = [self._rank(place, plan, attempt) for place, plan in zip(self._task.ranks, plans, strict=True)]
        ranks, specs = zip(*self._unborn, strict=True)
        if not attempt and self._options.is_agent:
            self._start_template(specs)
        self._fork_ranks()
        self.output.start()
        return list(ranks)

    def end_attempt(self) -> None:
        for _, spec in self._unborn:
            spawn.close_boots_ends(spec)
        self._unborn = []
        self.pmi.close()
        self.output.close()

    def close(self) -> None:
        self.end_attempt()
        if self._template:
            self._template.kill()
        with suppress(OSError):
            os.rmdir(self._scratch)

    def _prepare(self) -> None:
        raise_file_limit(0)
        if self.serves_pmi:
            pmi.hide_launchers(self._identity.pmi_fd)
        if not self._options.log_dir:
            with suppress(OSError):
                os.mkdir(self._scratch, 0o700)
            if self._options.redirects:
                self._send(m.Notice(f"--redirects writes to {self._scratch.rpartition('-')[0]}-* (see --log-dir)."))

    def _rank(self, place: m.RankAssignment, plan: m.Plan, attempt: int) -> tuple[Rank, spawn.RankSpec]:
        options, config, command = self._options, self._spec.config, self._spec.command
        if not options.log_dir:
            plan = replace(plan, log_directory=self._scratch + f"/attempt-{attempt}" * bool(attempt))
        if options.is_agent and (options.log_dir or os.path.isdir(self._scratch)):
            name = f"rank-{place.rank}.error.json"
            path = f"{plan.log_directory}/{name}" if options.log_dir else f"{self._scratch}/{attempt}-{name}"
            plan = replace(plan, variables={**plan.variables, "TORCHELASTIC_ERROR_FILE": path})
        store = config.fds.store if place.rank == 0 else None
        plan, fds = self.output.route(place, plan)
        fds = replace(
            fds,
            store=os.dup(store) if store and options.max_restarts else store,  # the port stays ours between attempts
            pmi=self.pmi.connect() if self.serves_pmi else None,
        )
        config = replace(config, rank=place.rank, size=self._task.job.world_size, plan=plan, fds=fds, attempt=attempt)
        if self.serves_pmi:
            config = replace(config, pmi="supervisor")
        if attempt:
            config = replace(config, started=time.time())
        if options.nproc_per_node:
            config, command = replace(config, is_task=False), command.for_local_rank(place.local_rank)
        spec, channel, dumps = spawn.connect(replace(self._spec, command=command, config=config))
        rank = Rank(self._loop, place.rank, self._send)
        rank.listen(channel, dumps)
        return rank, spec

    def _start_template(self, specs: Sequence[spawn.RankSpec]) -> None:
        if reason := unsafe_reason(specs):
            return self._preloaded(reason)
        with suppress(BlockingIOError):
            template = Template(self._loop, self._preloaded)
            template.start(specs, self._mask)
            self._template = template

    def _preloaded(self, unsafe_reason: str) -> None:
        if unsafe_reason:
            text = f"each rank gets a fresh interpreter: {unsafe_reason}."
            if self._options.preload:
                self._send(m.Notice(f"warning: --preload is not safe here, so {text}"))
            elif self._options.verbose:
                log(text)
        if self._template:
            self._fork_ranks()

    def _fork_ranks(self) -> None:
        template = self._template
        if template and template.is_loading:
            return
        while self._unborn:
            rank, spec = self._unborn.pop(0)
            try:
                if rank.is_alive:
                    rank.born((template and template.fork(spec.config)) or spawn.fork(spec, self._mask), spec.boots)
            except OSError as error:
                rank.never_born(m.End("problem", 1, f"cannot start it ({error.strerror}).\nfix: raise ulimit -u"))
            spawn.close_boots_ends(spec)
        if template:
            template.release_ranks()
        if template and not self._options.max_restarts:
            template.kill()
