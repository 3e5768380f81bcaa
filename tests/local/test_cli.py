"""Options, as flags and as variables."""

import re

import pytest

from trampoline.cli import params


@pytest.mark.parametrize(
    "variables, field, value",
    [
        ({"TRAMPOLINE_BACKEND": " NCCL\r\n"}, "backend", "nccl"),
        ({"TRAMPOLINE_BACKEND": " "}, "backend", "auto"),
        ({"TRAMPOLINE_DIST_INIT": "Off "}, "dist_init", False),
        ({"TRAMPOLINE_NO_MPI_INIT": "1"}, "mpi_init", False),
        ({"TRAMPOLINE_MPI_INIT": "YES"}, "mpi_init", True),
        (
            {"TRAMPOLINE_LAUNCHER": "Open MPI", "OMPI_COMM_WORLD_RANK": "0\r", "OMPI_COMM_WORLD_SIZE": " 1"},
            "launcher",
            "openmpi",
        ),
    ],
)
def test_variables(job, variables, field, value):
    assert job.run("trampoline python", TRAMPOLINE_DRY_RUN="true", **variables).quiet().column(field) == [value]


def test_a_flag_beats_its_variable(job):
    result = job.run(
        "trampoline --dry-run --backend gloo --dist-init python", TRAMPOLINE_BACKEND="mpi", TRAMPOLINE_DIST_INIT="0"
    )
    assert result.column("backend") == ["gloo"] and result.column("dist_init") == [True]


@pytest.mark.parametrize(
    "command, words",
    [
        ("trampoline", "no command"),
        ("trampoline --", "no command"),
        ("trampoline --bakend gloo true", "--backend"),
        ("trampoline --timeout 0 true", "above 0"),
        ("trampoline --timeout nan true", "'nan'"),
        ("trampoline --init-timeout 9999h true", "2000000"),
        ("trampoline --round-robin 0 true", "1 to 64"),
        ("trampoline --launcher pbs true", "slurm"),
        ("trampoline --backend 'a;b' true", "backend's name"),
        ("trampoline --import ../x true", "module"),
        ("trampoline --rdzv-conf timeout true", "KEY=VALUE"),
        ("trampoline --rdzv-endpoint host:99999 true", "65535"),
        ("trampoline --world-size 2 true", "--rank"),
        ("trampoline --world-size 2 --rank 1 true", "--rdzv-endpoint"),
        ("trampoline --world-size 2 --rdzv-backend c10d true", "--rdzv-endpoint"),
        ("trampoline --backend mpi --no-mpi-init python", "--no-mpi-init"),
        ("trampoline --rdzv-backend mpi true", "innermost"),
        ("trampoline --no-watch --stall-timeout 5 true", "--no-watch"),
        ("trampoline bench --b 1m --e 8", "first size"),
        ("trampoline bench --e 1T", "64G"),
        ("trampoline bench --collective gossip", "all_reduce"),
        ("TRAMPOLINE_WATCH=maybe trampoline true", "TRAMPOLINE_WATCH"),
        ("MASTER_PORT=http trampoline true", "MASTER_PORT"),
    ],
)
def test_bad_input(job, command, words):
    assert job.run(command).refused(words, status=2).out == ""


def test_the_commands_words_are_its_own(job):
    assert job.run("trampoline echo --dry-run -- -v '$HOME;' check").quiet().out == "--dry-run -- -v $HOME; check\n"


@pytest.mark.parametrize("name", ["check", "bench"])
def test_kept_words(job, name):
    job.write(f"bin/{name}", "#!/bin/sh\necho mine")
    assert job.run(f"PATH=bin:$PATH trampoline -- {name}").quiet().out == "mine\n"
    assert f"Usage: trampoline {name}" in job.run(f"PATH=bin:$PATH trampoline -v {name} --help").quiet().out


def test_help_and_version(job):
    short, full = (job.run(f"trampoline {flag}").quiet().out for flag in ("--help", "--help-all"))
    assert len(short.splitlines()) <= 40 and max(map(len, short.splitlines())) < 80
    listed = set(re.findall(r"--[a-z-]+", full))
    assert set(re.findall(r"--[a-z-]+", short)) - listed == {"--help", "--help-all", "--version"}
    assert all(set(flag.opts) & listed for flag in params.wrapper() if not flag.hidden)
    assert "--timeout TIME" in short and "--grace TIME" in full and "SECONDS" not in full
    assert job.run("python -m trampoline --version").quiet().out.startswith("trampoline, version 0.")


@pytest.mark.parametrize(
    "line, offered",
    [
        ("--max-re", "--max-restarts --max-requeues"),
        ("--bind c", "cores"),
        ("--nproc-per-node g", "gpu"),
        ("sta", "status"),
        ("status --st", "--stacks"),
        ("bench --comp", "--compare"),
        ("python --max-re", ""),
    ],
)
def test_completion_in_bash(job, line, offered):
    setup = re.search(r"eval .*", job.run("trampoline --help-all").out)[0]
    result = job.run(f"""
        {setup}
        COMP_WORDS=(trampoline {line}) COMP_CWORD={len(line.split())}
        _trampoline_completion trampoline 2>/dev/null; echo ${{COMPREPLY[@]}}
    """)
    assert result.quiet().out == f"{offered}\n"


@pytest.mark.parametrize(
    "line",
    [
        "p.py",
        "--nproc-per-node 2 p.py",
        "-- python p.py",
        "-m p",
        "check",
        "check --json",
        "status",
        "--grace 5 \\",
        "-v",
    ],
)
def test_a_job_script_with_windows_line_ends(job, line):
    job.program("")
    (job.directory / "job.sh").write_bytes(f"trampoline {line}\r\n".encode())
    job.run("bash job.sh").refused("Windows line ends", "dos2unix")


def test_a_windows_line_end_in_the_programs_argument(job):
    result = job.run("mpiexec -n 2 trampoline echo $'a\\r'").ok()
    assert result.out.count("a") == 2 and result.said.count("Windows line ends") == 1


def test_the_wrapper_imports_neither_torch_nor_mpi4py(job):
    imports = job.run("mpiexec -n 2 python -X importtime -m trampoline -- true").ok().err
    assert "click" in imports and " torch" not in imports and "mpi4py" not in imports


@pytest.mark.parametrize(
    "line, words",
    [
        ("--backend mpi --timeout 5m -- sh -c true", "--backend and --timeout have no effect on 'sh'"),
        ("--stall-timeout 5m -- sh -c true", "--stall-timeout has no effect on a job that is not watched"),
        ("--import json env python -c pass", "--import has no effect on 'env'"),
        ("--grace 5 true", "--grace has no effect on a job that is not watched"),
        ("--rdzv-conf timeout=5 true", "--rdzv-conf has no effect"),
        ("--interface ib7,ib8 true", "--interface has no effect"),
        ("--preload true", "--preload has no effect"),
    ],
)
def test_no_option_is_dropped_without_a_word(job, line, words):
    assert job.run(f"mpiexec -n 2 trampoline {line}").ok().said.count(words) == 1


def test_a_misspelled_variable(job):
    said = job.run("mpiexec -n 2 trampoline true", TRAMPOLINE_STALL_TIMOUT="5").ok().said
    assert said.count("The nearest is TRAMPOLINE_STALL_TIMEOUT.") == 1


def test_another_launcher_runs_as_it_would_alone(job):
    job.write("show.sh", "env | grep -E '^(OMP_NUM|NODE_RANK|WORLD_SIZE)'; sleep 4")
    line = "torchrun --standalone --nproc-per-node 2 --no-python sh show.sh"
    wrapped = job.run(f"trampoline --stall-timeout 1 -- {line}").ok()
    assert sorted(wrapped.out.split()) == ["OMP_NUM_THREADS=1"] * 2 + ["WORLD_SIZE=2"] * 2
    assert "in place of `trampoline -- torchrun`" in wrapped.said and "--stall-timeout has no effect" in wrapped.said
