"""What the hub knows of a run, and the file that `--report` makes of it."""

import json
import os
import time
from dataclasses import dataclass, field
from typing import Any

from ..errors import say
from ..files import write_atomically

REPORT_VERSION = 1


@dataclass(frozen=True)
class End:
    # "exit", "exception", "problem", "signal", "vanished" (dead, status unknown),
    # "lost" (its node is silent) or "unwatched" (alive, but no longer followed)
    kind: str
    status: int = 0
    detail: str = ""
    echo: bool = False  # it looks like the echo of a peer's failure: a broken connection


@dataclass
class Member:
    rank: int
    host: str
    local_rank: int
    node_rank: int
    address: str
    lifeline: bool
    phase: str = "python"
    hint: str = ""  # what to say if the rank dies in this phase
    seconds: dict[str, float] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    end: End | None = None


@dataclass(frozen=True)
class Failure:
    kind: str  # an End's, or "start-up" or "stall"
    status: int
    summary: str
    rank: int | None = None


@dataclass
class Record:
    launcher: str
    size: int
    started: float
    report: str | None
    json_failures: bool = False  # `check --json` owes its reader an object, also when start-up fails
    run: str = ""
    members: list[Member] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    winding_down: bool = False  # a rank has left in answer to one of those signals
    failure: Failure | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Record":
        members = [Member(**{**one, "end": one["end"] and End(**one["end"])}) for one in fields["members"]]
        return cls(**{**fields, "members": members})

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        say(failure.summary)
        if self.json_failures and failure.kind != "exit":  # a check that exits has printed its own
            cause, _, fix = failure.summary.partition("\nfix: ")
            problem = {"fatal": True, "cause": cause, "fix": fix}
            os.write(1, json.dumps({"ok": False, "nodes": [], "problems": [problem]}).encode() + b"\n")
        self.save()

    def save(self) -> None:
        if not self.report:
            return
        try:
            os.makedirs(os.path.dirname(self.report), exist_ok=True)
            write_atomically(self.report, json.dumps(self._as_report(), indent=1) + "\n")
        except OSError as error:
            say(f"warning: cannot write the report {self.report} ({error.strerror}).")
            self.report = None

    def _outcome(self) -> str:
        ends = [member.end for member in self.members]
        if self.failure:
            return "failed"
        if self.winding_down:
            return "signalled"
        if not all(ends):
            return "running"
        return "unwatched" if any(end and end.kind == "unwatched" for end in ends) else "ok"

    def _as_report(self) -> dict[str, Any]:
        failure = self.failure
        return {
            "version": REPORT_VERSION,
            "run": self.run or None,
            "launcher": self.launcher,
            "world_size": self.size,
            "started": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            "seconds": time.time() - self.started,
            "outcome": self._outcome(),
            "signals": self.signals,
            "failure": failure
            and {
                "kind": failure.kind,
                "rank": failure.rank,
                "host": None if failure.rank is None else self.members[failure.rank].host,
                "status": failure.status,
                "summary": failure.summary,
            },
            "ranks": [
                {
                    "rank": member.rank,
                    "host": member.host,
                    "local_rank": member.local_rank,
                    "node_rank": member.node_rank,
                    "address": member.address,
                    "versions": member.versions,
                    "phases": member.seconds,
                    "end": member.end and member.end.kind,
                    "status": member.end.status if member.end and member.end.kind != "unwatched" else None,
                }
                for member in self.members
            ],
        }
