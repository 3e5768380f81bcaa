"""The job's record: what `--report` writes, and what `status` shows."""

import json
import os
import time
from contextlib import suppress
from dataclasses import asdict

from ..diagnosis import straggler
from ..diagnosis.records import Failure, RankRecord
from ..errors import LaunchError, log
from ..launchers.identity import Identity
from ..protocol.messages import JobInfo
from ..system.files import read_text, write_atomically

REPORT_VERSION = 1


class Report:
    """Collects the facts of a run, prints its failures, and saves both to `path` if there is one.

    `as_json` is for `check --json`, which owes its reader an object also when start-up fails. `error_file` is where
    whoever started torchrun expects the root cause.
    """

    def __init__(
        self,
        identity: Identity,
        program: str,
        started: float,
        path: str | None,
        as_json: bool = False,
        error_file: str | None = None,
    ) -> None:
        self.program = program
        self.started = started
        self.step = identity.step
        self.size = identity.size
        self.run: str | None = None
        self.ranks: list[RankRecord] = []  # of the latest attempt
        self.failure: Failure | None = None  # likewise
        self._launcher = identity.launcher
        self._path = path
        self._is_json_owed = as_json
        self._error_file = error_file
        self._earlier_failures: list[Failure | None] = []
        self._signals: list[str] = []
        self._straggler: straggler.Straggler | None = None

    @property
    def restarts(self) -> int:
        return len(self._earlier_failures)

    def begin_attempt(self, job: JobInfo, ranks: list[RankRecord]) -> None:
        if job.attempt > 0:
            self._earlier_failures.append(self.failure)
        self.run, self.size, self.ranks, self.failure = job.run, job.world_size, ranks, None

    def note_signal(self, name: str) -> None:
        if name not in self._signals:
            self._signals.append(name)

    def name_straggler(self) -> None:
        """Prints and records the rank that has kept the others waiting, if there is one."""
        waits = {record.rank: record.waits for record in self.ranks if record.waits}
        self._straggler = straggler.find(waits, [record.host for record in self.ranks])
        if self._straggler:
            log(str(self._straggler))

    def fail(self, failure: Failure, is_printed: bool = True) -> None:
        """Records this attempt's failure, and prints its summary."""
        self.failure = failure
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

    def amend(self, failure: Failure) -> None:
        """Add a failure to the file of a coordinator that is gone."""
        if self._path and not _is_stream(self._path):
            with suppress(ValueError, LookupError, OSError):
                fields = json.loads(read_text(self._path))
                fields.update(outcome="failed", failure=asdict(failure), seconds=time.time() - self.started)
                fields["attempts"][-1]["failure"] = asdict(failure)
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

    def _as_json(self, outcome: str) -> str:
        fields = {
            "version": REPORT_VERSION,
            "run": self.run,
            "launcher": self._launcher,
            "world_size": self.size,
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "seconds": time.time() - self.started,
            "outcome": outcome,
            "signals": self._signals,
            "failure": self.failure and asdict(self.failure),
            "straggler": self._straggler and asdict(self._straggler),
            "attempts": [{"failure": one and asdict(one)} for one in (*self._earlier_failures, self.failure)],
            "ranks": [
                {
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
                }
                for record in self.ranks
            ],
        }
        return json.dumps(fields, indent=1) + "\n"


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
