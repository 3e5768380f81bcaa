"""The facts of a run: what `--report` writes, and what the job's record holds."""

import json
import os
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ..diagnosis import pace, places, straggler
from ..diagnosis.records import AttemptRecord, Failure, RankRecord, latest_snapshots
from ..errors import LaunchError, log
from ..launchers.identity import Identity
from ..launchers.job_names import job_names
from ..options import Options
from ..protocol.messages import JobInfo, TaskAssignment
from ..system.files import read_text, write_atomically

if TYPE_CHECKING:  # only the coordinator's task pays for this import
    from .job_records import RecordWriter

REPORT_VERSION = 1

KEPT_OF_A_RUN = ("run", "started", "seconds", "outcome", "requeued", "bad_nodes", "attempts")


class Report:
    """Collects the facts of a run, prints its failures, and saves both: to --report, and as the job's record.

    `as_json` is for `check --json`, which owes its reader an object also when start-up fails. `error_file` is where
    whoever started torchrun expects the root cause.
    """

    def __init__(
        self,
        identity: Identity,
        program: str,
        started: float,
        options: Options,
        as_json: bool = False,
        error_file: str | None = None,
    ) -> None:
        self.program = program
        self.started = started
        self.step = identity.step
        self.size = identity.size
        self.run: str | None = None
        self.restarts = 0
        self.ranks: list[RankRecord] = []  # of the latest attempt
        self.failure: Failure | None = None  # likewise
        self.hang: Failure | None = None  # the job was still when it was ended from outside
        self.signals: list[str] = []
        self.console_files: list[str] = []
        self._record: RecordWriter | None = None
        self._launcher = identity.launcher
        self._options = options
        self._path = options.report
        self._is_json_owed = as_json
        self._error_file = error_file
        self._attempts: list[AttemptRecord] = []
        self._earlier_runs: list[dict[str, Any]] = []  # of the same job, as the file had them
        self._job_id = os.environ.get("SLURM_JOB_ID")
        self._requeues = 0
        self._is_requeued = False
        self._bad_nodes: Mapping[str, str] = {}
        self._straggler: straggler.Straggler | None = None

    @property
    def names(self) -> list[str]:
        """What a user may call this job, the most exact first."""
        return [name for name in (self.step, *job_names(os.environ), self.run) if name]

    @property
    def log_directory(self) -> str | None:
        """Where the ranks' own logs of this run are."""
        return os.path.join(self._options.log_dir, self.run) if self._options.log_dir and self.run else None

    def keep_record(self) -> None:
        """For a watched job. The file is not named after the run, which another coordinator may take over."""
        from .job_records import RecordWriter

        self._record = RecordWriter(f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}")

    def begin_run(self, job: JobInfo, bad_nodes: Mapping[str, str]) -> None:
        """Takes over what the job's earlier runs have written. The caller keeps `bad_nodes` up to date."""
        self.run, self._requeues, self._bad_nodes = job.run, job.requeues, bad_nodes
        earlier = self._read() if job.requeues or job.attempt else {}
        with suppress(LookupError, TypeError):
            if earlier["run"] == job.run or (self._job_id and earlier["job"] == self._job_id):
                self._earlier_runs = [*earlier["earlier_runs"], {name: earlier[name] for name in KEPT_OF_A_RUN}]

    def begin_attempt(self, tasks: Collection[TaskAssignment], ranks: list[RankRecord]) -> None:
        job = next(iter(tasks)).job
        nodes = list(dict.fromkeys(task.node for task in tasks if not task.is_standby))
        spares = dict.fromkeys(task.node for task in tasks if task.is_standby and task.node not in self._bad_nodes)
        self._attempts.append(AttemptRecord(time.time(), nodes, list(spares)))
        self.run, self.size, self.restarts, self.ranks = job.run, job.world_size, job.restarts, ranks
        self.failure = self.hang = None

    def note_work_begun(self) -> None:
        """All ranks have reached the program, which ends the time that the attempt before has lost."""
        if len(self._attempts) > 1:
            last = self._attempts[-2]
            last.lost_seconds = time.time() - (last.stopped or self._attempts[-1].started)
        elif self._earlier_runs:
            with suppress(LookupError, TypeError):
                earlier = self._earlier_runs[-1]["attempts"][-1]
                earlier["lost_seconds"] = time.time() - earlier["start_time"] - earlier["seconds"]

    def note_work_stopped(self, seconds_ago: float = 0) -> None:
        if self._attempts and not self._attempts[-1].stopped:
            self._attempts[-1].stopped = max(self._attempts[-1].started, time.time() - seconds_ago)

    def end_attempt(self, reason: str) -> None:
        self.note_work_stopped()
        self._attempts[-1].reason = reason

    def note_requeued(self, is_requeued: bool) -> None:
        self._is_requeued = is_requeued

    def note_signal(self, name: str) -> None:
        if name not in self.signals:
            self.signals.append(name)

    def closing_remarks(self) -> list[str]:
        """The lines on what has slowed the job down: a straggler, which is recorded too, and its loaders."""
        waits = {record.rank: record.waits for record in self.ranks if record.waits}
        self._straggler = straggler.find(waits, [record.host for record in self.ranks])
        data = "" if self.hang or self.failure else pace.data_remark(pace.of(latest_snapshots(self.ranks).values()))
        return [line for line in (str(self._straggler or ""), data) if line]

    def add_to_summary(self, text: str) -> None:
        """Prints what has shown only after the summary, and adds it to that."""
        log(text)
        if self.failure:
            longer = replace(self.failure, summary=f"{self.failure.summary}\n{text}")
            if self._attempts[-1].failure is self.failure:
                self._attempts[-1].failure = longer
            self.failure = longer

    def fail(self, failure: Failure, is_printed: bool = True) -> None:
        """Records this attempt's failure, and prints its summary."""
        self.failure = failure
        if self._attempts and not self._attempts[-1].reason:
            self._attempts[-1].failure = failure
        if not is_printed:
            return
        log(failure.summary)
        if self._is_json_owed and failure.kind != "exit":  # a check that exits has printed its own
            cause, _, fix = failure.summary.partition("\nfix: ")
            problem = {"fatal": True, "cause": cause, "fix": fix}
            os.write(1, json.dumps({"ok": False, "nodes": [], "problems": [problem]}).encode() + b"\n")

    def fail_rendezvous(self, error: LaunchError) -> None:
        self.fail(Failure("start-up", None, None, error.status, str(error)))
        self.save("failed", final=True)
        options = self._options
        if (self.size > 1 or options.needs_supervisor) and options.watch is not False and not options.dry_run:
            self.keep_record()
            self.save_record("failed", error.status, final=True)

    def amend(self, failure: Failure) -> None:
        """Adds a failure to the file of a coordinator that is gone."""
        fields = self._read()
        with suppress(LookupError, TypeError, AttributeError):
            attempt = fields["attempts"][-1]
            attempt.update(failure=asdict(failure), reason="node-lost", seconds=time.time() - attempt["start_time"])
            fields["bad_nodes"][failure.host] = "is lost, with the job's coordinator"
            self._write(
                {**fields, "outcome": "failed", "failure": asdict(failure), "seconds": time.time() - self.started}
            )

    def amend_requeued(self, is_requeued: bool) -> None:
        if fields := self._read():
            self._write({**fields, "requeued": is_requeued})

    def _read(self) -> dict[str, Any]:
        """The file as another coordinator has left it. Empty if there is none."""
        with suppress(ValueError, TypeError):
            if self._path and not _is_stream(self._path):
                return dict(json.loads(read_text(self._path)))
        return {}

    def _write(self, fields: Mapping[str, Any]) -> None:
        if self._path:
            with suppress(OSError):
                write_atomically(self._path, json.dumps(fields, indent=1) + "\n")

    def save(self, outcome: str, final: bool = False) -> None:
        """Replaces the file with the facts so far. A stream, such as a FIFO, gets the final record alone."""
        if final and self.failure and self._error_file:
            _write_error_file(self._error_file, self.failure)
        if not self._path:
            return
        try:
            if not _is_stream(self._path):
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                write_atomically(self._path, self._as_json(outcome))
            elif final:
                with open(os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK), "w") as stream:
                    os.set_blocking(stream.fileno(), True)  # only the open must not wait for a reader
                    stream.write(self._as_json(outcome))
        except OSError as error:
            log(f"warning: cannot write the report {self._path} ({error.strerror}).")
            self._path = None

    def save_record(self, outcome: str, status: int, final: bool = False) -> None:
        """Replaces the job's record with the facts so far."""
        if self._record:
            from .record_content import head_and_body

            self._record.save(*head_and_body(self, outcome, status, final))

    def _as_json(self, outcome: str) -> str:
        return json.dumps(self.fields(outcome, self.ranks), indent=1) + "\n"

    def fields(self, outcome: str, ranks: Iterable[RankRecord]) -> dict[str, Any]:
        """The report, with an entry for each of these ranks."""
        failure = self.failure or (self.hang if outcome == "signalled" else None)
        never_begun = AttemptRecord(self.started, [], [], self.failure, "failed" if self.failure else None)
        snapshots = latest_snapshots(self.ranks).values()
        speed = pace.of(snapshots)
        peaks = [*(one.peak_memory_bytes or 0 for one in self.ranks), *(one.peak_memory_bytes for one in snapshots)]
        return {
            "version": REPORT_VERSION,
            "run": self.run,
            "launcher": self._launcher,
            "world_size": self.size,
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "seconds": time.time() - self.started,
            "outcome": outcome,
            "signals": self.signals,
            "failure": failure and asdict(failure),
            "steps": speed.steps,
            "time_shares": speed.time_shares,
            "peak_memory_bytes": max(peaks, default=0) or None,
            "straggler": self._straggler and asdict(self._straggler),
            "job": self._job_id,
            "requeues": self._requeues,
            "requeued": self._is_requeued,
            "bad_nodes": self._bad_nodes,
            "attempts": [_attempt_fields(one) for one in self._attempts or [never_begun]],
            "earlier_runs": self._earlier_runs,
            "ranks": [_rank_fields(record) for record in ranks],
        }


def _rank_fields(record: RankRecord) -> dict[str, object]:
    sighting = places.last(record)
    return {
        "rank": record.rank,
        "host": record.host,
        "local_rank": record.local_rank,
        "node_rank": record.node_rank,
        "address": record.address,
        "versions": record.versions,
        "phases": record.seconds,
        "end": record.end and record.end.kind,
        "status": record.end.status if record.end and record.end.kind != "unwatched" else None,
        "peak_memory_bytes": record.peak_memory_bytes,
        "steps": sighting.counted and sighting.counted.work.steps,
        "where": sighting.where,
    }


def _attempt_fields(attempt: AttemptRecord) -> dict[str, object]:
    return {
        "failure": attempt.failure and asdict(attempt.failure),
        "nodes": attempt.nodes,
        "spares": attempt.spares,
        "reason": attempt.reason,
        "start_time": attempt.started,
        "seconds": (attempt.stopped or time.time()) - attempt.started,
        "lost_seconds": attempt.lost_seconds,
    }


def _write_error_file(path: str, failure: Failure) -> None:
    """Writes the root cause in the format of torch's `@record`."""
    extra = {"py_callstack": failure.summary, "timestamp": str(int(time.time()))}
    message = {"message": failure.summary.partition("\n")[0], "extraInfo": extra, "errorCode": failure.status}
    with suppress(OSError):
        write_atomically(path, json.dumps({"message": message}))


def _is_stream(path: str) -> bool:
    """Whether the path must be appended to, and not replaced. Standard output may be a regular file."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(fd)) for fd in (1, 2)) or not os.path.isfile(path)
    return False
