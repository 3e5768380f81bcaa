"""One launch, from the options to exec."""

import importlib.util
import json
import os
import sys
import time
from contextlib import closing, suppress
from dataclasses import asdict, replace
from typing import Any, NoReturn

from ..errors import Problem, say
from ..launchers.identity import Identity
from ..options import Options
from ..plan import command as commands
from ..plan import cpus, gpus
from ..plan.apply import LIGHTNING, apply, lightning_prefers_slurm
from ..plan.command import BOOT, Command
from ..plan.decide import Host, decide
from ..plan.plan import Handover, Plan
from ..ranges import fold, unfold
from ..rollcall import network
from ..rollcall.layout import Hello, Seat
from ..rollcall.meeting import OWN_BACKENDS, digest
from ..rollcall.wire import Channel
from ..watch import watcher
from ..watch.record import Record
from . import survey
from .attend import Attendance

_STARTED = time.time()
_REFUSAL_WAIT = 5.0  # seconds for which a rank with a problem looks for the others

Joined = tuple[Channel, Seat]


def launch(options: Options, argv: list[str], tool: dict[str, Any] | None) -> NoReturn:
    json_failures = bool(tool and tool["name"] == "check" and tool["json"])
    try:
        identity = survey.who_am_i(options)
        command = commands.find(argv)
        survey.check_command(command, options)
        hello = survey.introduce(replace(identity, rank=identity.rank or 0), options, command)
    except Problem as problem:
        refuse(problem, options, json_failures)
    starts_something = options.dist_init is not False or options.mpi_init is not False
    watch = hello.python and not options.dry_run and (starts_something or options.stays_watched(identity.size))
    record = Record(identity.launcher, identity.size, _STARTED, options.report, json_failures)

    joined: Joined | None = None
    if options.rdzv_backend not in OWN_BACKENDS:
        identity, attendance, joined = _meet_through_torch(identity, options, command, hello, record, watch)
    elif options.rdzv_backend == "mpi" and options.dry_run:
        _describe(identity, options, command, None)
    else:
        attendance = Attendance(identity, options, hello, record, watch)
        joined = None if options.rdzv_backend == "mpi" else attendance.answer()
    plan = joined and _plan(identity, joined[1], options)
    if options.verbose:
        say(f"rank {identity.rank}: roll call took {time.time() - _STARTED:.3f} s, on {identity.node}")

    if joined and plan and (options.dry_run or not joined[1].all_python):
        attendance.close()
        if options.dry_run:
            _describe(identity, options, command, plan)
        _exec_plain(identity, command, plan)
    handover = _hand_over(identity, options, attendance, joined, plan, watch)
    handover = replace(handover, argv0=command.interpreter[-1], tool=tool)
    os.environ["_TRAMPOLINE_HANDOVER"] = json.dumps(asdict(handover))
    commands.execute(command.through_boot())


def refuse(problem: Problem, options: Options | None = None, json_failures: bool = False) -> NoReturn:
    """Take a problem to the roll call, where it is printed once and stops the other ranks too."""
    options = options or Options()
    if options.rdzv_backend not in (None, "static", "file"):
        options = replace(options, rdzv_backend=None, rdzv_endpoint=None)
    options = replace(options, init_timeout=min(options.init_timeout, _REFUSAL_WAIT))
    with suppress(Problem):
        identity = survey.who_am_i(options)
        hello = Hello(identity.rank or 0, identity.size, identity.node, problem=str(problem), status=problem.status)
        record = Record(identity.launcher, identity.size, _STARTED, options.report, json_failures)
        Attendance(identity, options, hello, record, watch=False).answer()
    raise problem


def _meet_through_torch(
    identity: Identity, options: Options, command: Command, hello: Hello, record: Record, watch: bool
) -> tuple[Identity, Attendance, Joined]:
    from ..rollcall.handler import Handler

    endpoint = options.rdzv_endpoint
    if not endpoint and identity.rank is None:
        raise Problem(
            f"--rdzv-backend {options.rdzv_backend} has nowhere to meet.", "pass --rdzv-endpoint HOST:PORT", 2
        )
    if not endpoint:  # a free port on rank 0's node, found in the launcher's usual way
        usual = replace(options, rdzv_backend=None, rdzv_id=digest(identity.key, options.rdzv_id))
        with closing(Attendance(identity, usual, hello, replace(record, report=None), watch=False)) as first:
            seat = first.answer()[1]
        host = f"[{seat.master_addr}]" if ":" in seat.master_addr else seat.master_addr
        endpoint = f"{host}:{seat.master_port}"
    python = [*(command.interpreter or [sys.executable]), BOOT]
    run_id = options.rdzv_id or digest(identity.key)
    with closing(Handler(python, options, endpoint, run_id, identity.size)) as handler:
        assigned = handler.rank()
        if identity.rank is None:
            identity = replace(identity, rank=assigned, sources={**identity.sources, "rank": "--rdzv-backend"})
            hello = replace(hello, rank=assigned)
        attendance = Attendance(identity, options, hello, record, watch)
        return identity, attendance, attendance.answer(handler.share(attendance.notice))


def _plan(identity: Identity, seat: Seat, options: Options) -> Plan:
    cores = cpus.cores(unfold(seat.cpu_pool)) if options.bind != "none" else []
    host = Host(network.interfaces().get(seat.address), cores, cpus.quota())
    return decide(identity, seat, options, os.environ, host)


def _hand_over(
    identity: Identity,
    options: Options,
    attendance: Attendance,
    joined: Joined | None,
    plan: Plan | None,
    watch: bool,
) -> Handover:
    """Start the watcher, put the plan into effect, and gather what boot needs."""

    def join(notice: str) -> tuple[Channel, Seat, Plan]:
        channel, seat = attendance.answer(notice)
        return channel, seat, _plan(identity, seat, options)

    assert identity.rank is not None
    fds, helpers = attendance.fds, []
    if watch:
        step = identity.run_id if identity.launcher == "slurm" else None
        held = identity.pmi_fd if (identity.launcher, identity.pmi) == ("hydra", "pmi") else None
        pid, ends = watcher.start(watcher.Post(options, identity.rank, identity.node, step, held, joined, join))
        fds |= ends | ({"hub": joined[0].socket.detach()} if joined else {})
        helpers = [pid, *filter(None, [attendance.hub_pid])]
    else:
        attendance.dismiss_hub()
    if options.log_dir:
        fds |= {"stdout": os.dup(1), "stderr": os.dup(2)}
    for fd in fds.values():
        os.set_inheritable(fd, True)
    return Handover(
        options=options,
        launcher=identity.launcher,
        rank=identity.rank,
        size=identity.size,
        node=identity.node,
        pmi=identity.pmi,
        plan=plan,
        warning=apply(plan, identity.rank) if plan else "",
        notice=attendance.notice,
        fds=fds,
        helpers=helpers,
        started=_STARTED,
    )


def _describe(identity: Identity, options: Options, command: Command, plan: Plan | None) -> NoReturn:
    """srun cuts lines at 1,024 bytes and mixes the pieces, so this one is kept short."""
    python, seen = bool(command.interpreter), gpus.visible(os.environ)
    line = {
        "rank": identity.rank,
        "world_size": identity.size,
        "host": identity.node,
        "launcher": identity.launcher,
        "pmi": identity.pmi,
        "python": python,
        "dist_init": python and options.dist_init is not False,
        "mpi_init": python and ("auto" if options.mpi_init is None else options.mpi_init),
        "backend": options.backend or "auto",
        "gpu": plan.gpu_slot % len(seen) if plan and seen else None,
        "cpus": fold(plan.cpus) if plan and plan.cpus else None,
        "env": plan.variables if plan else {},
        "sources": plan.sources if plan else {},
    }
    os.write(1, json.dumps(line, separators=(",", ":")).encode() + b"\n")
    sys.exit(0)


def _exec_plain(identity: Identity, command: Command, plan: Plan) -> NoReturn:
    if (warning := apply(plan, identity.rank or 0)) and plan.variables["LOCAL_RANK"] == "0":
        say(f"warning: {warning}")
    # Boot hides this variable once Lightning is imported. Behind another command, there is no boot to do so.
    if lightning_prefers_slurm(identity.launcher, os.environ) and any(map(importlib.util.find_spec, LIGHTNING)):
        del os.environ["TORCHELASTIC_RUN_ID"]
    commands.execute(list(command.argv), command.path)
