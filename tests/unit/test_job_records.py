"""The limits on a job's record."""

import json
import os
import threading
import time

import pytest

from trampoline.coordinator import job_records
from trampoline.coordinator.report import Report
from trampoline.diagnosis.records import AttemptRecord, Failure, RankRecord
from trampoline.launchers import job_names
from trampoline.launchers.identity import Identity
from trampoline.options import Options
from trampoline.protocol import messages as m
from trampoline.tools.status import status


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    report = Report(Identity("slurm", "n0", step="7.0"), "train.py", time.time(), Options())
    report.keep_record()
    return report


def test_a_huge_jobs_record_is_small_and_keeps_the_odd_rank(report):
    report.ranks = [RankRecord(rank, f"n{rank // 8}", rank % 8, rank // 8, "", "program") for rank in range(50_000)]
    for record in report.ranks:
        stack = f'File "train.py", line {7 if record.rank == 44_444 else 30} in main'
        record.snapshot = m.Snapshot(0, record.rank, "running", stack, 0, 0)
    nodes = [f"n{number}" for number in range(6250)]
    report._attempts = [AttemptRecord(1, nodes, [], Failure("exit", 0, "n0", 1, "x" * 50_000))] * 300
    report.save_record("failed", 1, final=True)
    (path,) = job_records.heads()
    assert os.path.getsize(path) <= 1 << 20 and json.loads(status("7.0", True, False, False))["is_shortened"]
    lines = status("7.0", False, False, False).splitlines()
    assert lines[-2].startswith("44444") and lines[-2].endswith("train.py:7 in main") and lines[-5].startswith("299 ")


def test_a_home_that_hangs_holds_up_no_job(report, monkeypatch):
    answers, writes = threading.Event(), []
    monkeypatch.setattr(job_records, "_LAST_WAIT", 0)
    monkeypatch.setattr(job_records.files, "write_shared", lambda *_, **__: answers.wait(60) and writes.append(1))
    report.save_record("running", 0)
    report.save_record("ok", 0, final=True)
    assert not writes
    answers.set()


@pytest.mark.parametrize(
    "env, expanded",
    [
        ({"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "9-7-002-%j-%z-5%"),
        ({"PBS_JOBID": "9.host"}, "9.host-9.host-000-%j-%z-5%"),
        ({}, "%j-%A-%3a-%%j-%z-5%"),
    ],
)
def test_patterns_in_a_path(env, expanded):
    assert job_names.expand("%j-%A-%3a-%%j-%z-5%", env) == expanded
