"""--tee, --redirects, --local-ranks-filter and --show-ranks."""

import pytest

RUN = "trampoline --nproc-per-node 3"
# Under this limit, older Pythons cache truncated bytecode, and every later import of it fails (CPython issue 126606).
SMALL_FILES = "ulimit -f 8; export PYTHONDONTWRITEBYTECODE=1"


def lines(rank, prefix=""):
    return [f"{prefix}out {rank} line {index}" for index in range(5)]


@pytest.fixture(autouse=True)
def chatter(job):
    job.use("chatter")


def test_prefixed_lines_are_whole_and_also_go_to_files(job):
    result = job.run(f"{RUN} --tee 3 --log-dir logs p.py").ok()
    assert sorted(result.out.splitlines()) == [line for rank in range(3) for line in lines(rank, f"[default{rank}]:")]
    assert sorted(result.err.splitlines()) == [f"[default{rank}]:err {rank}" for rank in range(3)]
    assert job.read("logs/latest/rank-2.out").splitlines() == lines(2)


def test_torchruns_prefix_template_and_streams_by_rank(job):
    template = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${rank}> ", "TMPDIR": str(job.directory)}
    result = job.run(f"{RUN} --tee 1:1 --redirects 0:3,2:1 p.py", **template).ok()
    assert result.out.splitlines() == lines(1, "1> ") and "err 2" in result.err and "err 0" not in result.err
    assert next(job.directory.glob("trampoline-*/rank-0.out")).read_text().splitlines() == lines(0)
    assert "--redirects writes to" in result.said


@pytest.mark.parametrize(
    "start", [f"{RUN} --local-ranks-filter 1", "mpiexec -n 3 trampoline --show-ranks 1-1 --log-dir logs"]
)
def test_only_the_chosen_ranks_are_shown(job, start):
    result = job.run(f"{start} python p.py").ok()
    assert (result.out.splitlines(), result.err) == (lines(1), "err 1\n")


@pytest.mark.parametrize("flags", ["--show-ranks 0", "--log-dir logs"])
def test_the_summary_has_a_hidden_ranks_last_lines(job, flags):
    job.program(
        "os.write(2, b'early\\n' * 999 + f'disk {RANK} \\xff is bad\\n'.encode('latin-1')); sys.exit(3 * (RANK == 2))"
    )
    result = job.run(f"{RUN} {flags} p.py 2>&1 | iconv -c -t UTF-8 >&2")
    assert "disk 2" in result.said and "disk 1" not in result.said and result.said.count("early") < 20


def test_a_progress_bar_moves_before_its_line_ends(job):
    job.program("RANK or os.write(2, b'\\r 50%'); wait_for('seen')")
    job.run(f"{RUN} --tee 3 p.py 2>err & until grep -qs 50% err; do sleep 0.02; done; touch seen; wait $!").quiet()
    assert (job.directory / "err").read_bytes() == b"\r[default0]: 50%\n"


@pytest.mark.parametrize(
    "rest", ["--tee 3 p.py | head -n 1", "--show-ranks 0-2 p.py | true", "--tee 3 p.py >/dev/full"]
)
def test_a_closed_reader_or_a_full_console_ends_no_job(job, rest):
    job.program("for _ in range(5000):\n    print('x' * 99)\nmark(f'done{RANK}')")
    job.run(f"set -o pipefail; {RUN} {rest} && ls done0 done1 done2").quiet()


def test_a_log_that_cannot_grow_ends_no_job(job):
    job.program("for _ in range(500):\n    print('x' * 99)")
    result = job.run(f"{SMALL_FILES}; {RUN} --tee 1 --log-dir logs p.py").ok()
    assert len(result.out.splitlines()) == 1500 and result.said.count("cannot write a log") == 1


def test_latest_is_the_newest_run(job):
    job.program("print(sys.argv[1])")
    job.run(f"{RUN} --log-dir logs p.py first && mpiexec -n 2 trampoline --log-dir logs python p.py second").quiet()
    assert job.read("logs/latest/rank-1.out") == "second\n"


def test_a_reader_that_stalls_holds_up_neither_training_nor_its_log(job):
    job.program("for index in range(100_000):\n    print(index, 'x' * 93)\nmark(f'done{RANK}')")
    reader = "wait_for done0 done1 done2; until [ $(cat logs/latest/*.out | wc -l) = 300000 ]; do sleep 0.1; done"
    compare = "grep -F '[default2]' | cut -d: -f2 | cmp - logs/latest/rank-2.out"
    job.run(f"{RUN} --tee 1 --log-dir logs p.py | ({reader}; {compare})").quiet()


def test_a_reader_that_stalls_holds_up_no_restart(job):
    job.program("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.write(2, b"line\\n" * 100_000); meet(); sys.exit(3)
        mark(f"done{RANK}")
    """)
    result = job.run(f"{RUN} --tee 3 --max-restarts 1 p.py 2>&1 | (wait_for done0 done1 done2; cat >&2)").ok()
    assert result.err.count("]:line\n") == 300_000 and "restarting" in result.said


@pytest.mark.parametrize("exit_code, outcome, status", [(3, "failed", 3), (0, "ok", 143)])
def test_sigterm_ends_the_wait_for_a_reader_and_hides_no_failure(job, exit_code, outcome, status):
    job.program(f"os.write(1, b'line\\n' * 100_000); meet(); sys.exit({exit_code})")
    result = job.run(f"""
        mkfifo console; exec 3<>console
        {RUN} --tee 1 --report run.json p.py >console & wait_for_text '"outcome": "{outcome}"' run.json
        while kill $! 2>/dev/null; do sleep 0.5; done; wait $!
    """)
    assert result.status == status, result.err


def test_with_no_room_for_a_backlog_nothing_is_lost(job):
    job.program("for _ in range(50):\n    os.write(1, (b'x' * 99 + b'\\n') * 1000)")
    assert job.run(f"{SMALL_FILES}; {RUN} --tee 1 p.py | (sleep 2; wc -l)").quiet().out == "150000\n"


@pytest.mark.parametrize("flags, path", [("--tee 3 --log-dir logs", "logs/latest"), ("--tee 3", "trampoline-*")])
def test_a_child_that_outlives_the_job_can_still_print(job, flags, path):
    job.program("RANK or os.system('(until [ -e over ]; do sleep 0.02; done; echo late && echo >finished) &')")
    job.run(f"{RUN} {flags} p.py && touch over && wait_for finished", TMPDIR=str(job.directory)).quiet()
    assert next(job.directory.glob(f"{path}/rank-0.out")).read_text() == "late\n"


def test_a_daemon_that_floods_the_console_holds_up_no_failed_job(job):
    job.program("RANK or os.system('setsid sh -c \\'echo $$ >daemon; exec yes\\' &'); meet(); sys.exit(3)")
    result = job.run(f"{RUN} --tee 1 p.py >/dev/null; s=$?; kill $(<daemon); exit $s", TMPDIR=str(job.directory))
    assert result.status == 3, result.err


def test_a_stream_that_is_opened_anew_loses_nothing(job):
    job.program("print('first'); os.system('echo second >/dev/stdout'); print('third')")
    assert len(job.run(f"{RUN} --tee 1 --log-dir logs p.py").quiet().out.splitlines()) == 9
    assert job.read("logs/latest/rank-0.out") == "first\nsecond\nthird\n"


def test_100_mb_with_no_line_end(job):
    job.program("for _ in range(25_000):\n    os.write(1, b'x' * 4000)")
    result = job.run("trampoline --nproc-per-node 1 --tee 1 p.py | wc -c").quiet()
    assert int(result.out) == len("[default0]:") + 100_000_000 + 1
