"""The site's and the user's files of defaults."""

import json
import re

import pytest
from harness import ALL_REDUCE, ROOT, TORCH

SITE, USER = "site.toml", ".config/trampoline.toml"


def run(job, line, site="", user=None, **variables):
    job.write(SITE, site)
    if user is not None:
        job.write(USER, user)
    return job.run(line, TRAMPOLINE_CONFIG=SITE, **variables)


def options(result):
    """Each option of a dry run as (value, source), with paths from the test's directory on."""
    found = result.quiet().rows[0]["options"]
    return {name: (one["value"], re.sub(r"^/.*/\.config", ".config", one["source"])) for name, one in found.items()}


def test_precedence(job):
    names = ["timeout", "init-timeout", "grace", "kill-after", "node-timeout", "signal-window"]

    def from_on(first, value):
        return "".join(f"{name} = {value}\n" for name in names[first:])

    site = f"{from_on(0, 1)}[partition.gpu]\n{from_on(1, 2)}[partition.cpu]\n{from_on(0, 9)}"
    user = f"{from_on(2, 3)}[partition.gpu]\n{from_on(3, 4)}"
    variables = {"SLURM_JOB_PARTITION": "gpu", "TRAMPOLINE_NODE_TIMEOUT": "5", "TRAMPOLINE_SIGNAL_WINDOW": "5"}
    found = options(run(job, "trampoline --dry-run --signal-window 6 python", site, user, **variables))
    assert [found[name] for name in names] == [
        ("1s", SITE),
        ("2s", f"{SITE} [partition.gpu]"),
        ("3s", USER),
        ("4s", f"{USER} [partition.gpu]"),
        ("5s", "TRAMPOLINE_NODE_TIMEOUT"),
        ("6s", "command line"),
    ]


def test_xdg_config_home(job):
    job.write("other/trampoline.toml", "grace = 2")
    result = run(job, "trampoline --dry-run true", user="grace = 1", XDG_CONFIG_HOME=f"{job.directory}/other")
    assert options(result)["grace"] == ("2s", f"{job.directory}/other/trampoline.toml")


def test_a_default_takes_effect_and_can_be_taken_back(job):
    job.program("time.sleep(4)")
    site = "stall-timeout = 1\ngrace = 0"
    assert run(job, "trampoline p.py", site).status == 124
    run(job, "trampoline --stall-timeout off p.py", site).quiet()
    run(job, "trampoline p.py", site, user="stall-timeout = false").quiet()


def test_the_env_table(job):
    site = "[env]\nA = 'site'\nB = 'site'\nC = 'site'\nD = 1\nOMP_NUM_THREADS = 3\nHF_TOKEN = 'hunter2'"
    user = "[env]\nB = '$HOME; user'\nhttps_proxy = 'http://me:hunter2@proxy'"
    line = "trampoline -- printenv A B C D OMP_NUM_THREADS HF_TOKEN"
    assert run(job, line, site, user, C="").quiet().out == "site\n$HOME; user\n\n1\n3\nhunter2\n"
    result = run(job, "trampoline --dry-run true; trampoline check", site, user, C="").ok()
    sources = result.rows[0]["sources"]
    assert [sources[name] for name in ("A", "C", "OMP_NUM_THREADS")] == [SITE, "environment", SITE]
    assert "hunter2" not in result.out and re.search(rf"\nA +site +{SITE}\n", result.out)


@pytest.mark.parametrize(
    "text, name, value",
    [
        ("\ufefftimeout = '5m'\r\n", "timeout", "300s"),
        ("timeout = 01:30:00", "timeout", "5400s"),
        ("Init_Timeout = 1.5", "init-timeout", "1.5s"),
        ("--max-restarts = '2'", "max-restarts", "2"),
        ("no-mpi-init = true", "mpi-init", "false"),
        ("preload = 'no'", "preload", "false"),
        ("stall-warning = false", "stall-warning", "0s"),
        ("import = ['json', 'os']", "import", "json,os"),
        ("show-ranks = [0, '2-3']", "show-ranks", "0,2-3"),
        ("health-check = ['true', '--key=a b']", "health-check", "true ..."),
        ("interface = 'ib0, lo'", "interface", "ib0,lo"),
        ("tee = 3", "tee", "3"),
    ],
)
@pytest.mark.sample(4)
def test_values_as_people_write_them(job, text, name, value):
    assert options(run(job, "trampoline --dry-run python", text))[name] == (value, SITE)


@pytest.mark.parametrize(
    "text, words",
    [
        ("bind = 'core'", "the nearest is cores"),
        ("backend = 'nncl'", "The nearest is nccl"),
        ("timeout = 'soon'", "such as 90, 5m"),
        ("timeout = 5m", "need quotes"),
        ("log-dir = true", "needs a text"),
        ("watch = 'maybe'", "watch"),
        ("env = 'A=1'", "must be a table"),
        ("[env]\nA = [1]", "'A'"),
        ("#" * (1 << 16) + "\n", "more than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_value_names_its_file(job, text, words):
    assert run(job, "mpiexec -n 2 trampoline echo ran", text).refused(SITE, words, status=2).out == ""


@pytest.mark.parametrize(
    "text, words",
    [
        ("stall-timout = 5", "The nearest is stall-timeout."),
        ("[partitions.gpu]\ngrace = 1", "The nearest is partition."),
        ("nnodes = 4", "nnodes cannot be a default"),
        ("[env]\ntimeout = 5", "put options above [env]"),
        ("[env]\nTRAMPOLINE_SECRET = 'for all to read'", "cannot set TRAMPOLINE_SECRET"),
    ],
)
def test_a_misspelled_key_names_its_file_and_stops_no_job(job, text, words):
    result = run(job, "mpiexec -n 2 trampoline echo ran", text).ok()
    assert result.out == "ran\n" * 2 and result.said.count(words) == 1 and SITE in result.said


def test_only_a_dry_run_minds_another_partitions_mistake(job):
    run(job, "trampoline true", "[partition.gpu]\nbind = 'core'").quiet()
    job.run("trampoline --dry-run true", TRAMPOLINE_CONFIG=SITE).refused("[partition.gpu]", "cores")


def test_a_named_file_that_is_missing(job):
    assert "cannot read the defaults in absent" in job.run("trampoline true", TRAMPOLINE_CONFIG="absent").ok().said
    job.run("trampoline true", TRAMPOLINE_CONFIG="/dev/null").quiet()


CANNOT_APPLY = """
    interface = ["ib7", "hsn7"]
    backend = "nccl"
    import = "absent_plugin"
    bind = "gpu"
    virtual-local-rank = true
    nproc-per-node = "gpu"
    max-requeues = 3
    save-signal = "USR1@5m"
    health-check = "/absent/check"
    health-timeout = 5
    wrap = "absent-profiler"
    preload = true
    grace = 5
    stall-timeout = "1h"
"""


@pytest.mark.parametrize("flags", ["", "--no-watch", "--independent --log-dir logs", "--nproc-per-node 1"])
def test_defaults_that_cannot_apply_are_passed_over(job, flags):
    job.program(ALL_REDUCE)
    result = run(job, f"mpiexec -n 2 trampoline {flags} p.py", CANNOT_APPLY).ok()
    assert result.status == 0 and set(result.column("backend")) == {"gloo"}
    assert not result.said or "--independent" in flags and "warning" not in result.said


def test_a_command_that_is_not_python_is_left_as_it_is(job):
    site = f"{CANNOT_APPLY}    dist-init = true\n    mpi-init = true\n    log-dir = 'logs'\n    max-restarts = 2"
    result = run(job, "mpiexec -n 2 trampoline sh -c 'echo ran; exit 3'", site)
    assert (result.status, result.out.count("ran"), result.said) == (3, 2, "")
    assert not run(job, "trampoline --dry-run true", site).rows[0]["options"]["log-dir"]["applies"]


def test_a_python_with_neither_torch_nor_mpi4py(job):
    site = "dist-init = true\nmpi-init = true\nbackend = 'mpi'"
    assert run(job, "mpiexec -n 2 trampoline python -S -c 'print(1)'", site).quiet().out == "1\n1\n"


def test_a_default_backend_holds_where_it_can_start(job):
    job.program(f"{TORCH}dist.barrier(); show(backend=dist.get_backend())")
    for line, backend in (("mpiexec -n 2 trampoline", "mpi"), ("trampoline --nproc-per-node 2", "gloo")):
        assert run(job, f"{line} p.py", "backend = 'mpi'").quiet().column("backend") == [backend] * 2
    checked = json.loads(run(job, "trampoline --no-mpi-init check --json", "backend = 'ucc'").out)
    assert checked["backend"] == "gloo" and not checked["options"]["backend"]["applies"]


def test_a_default_never_overrules_the_program(job):
    job.program(f"""{TORCH}import datetime
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=77) if sys.argv[1:] else None)
timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
show(backend=dist.get_backend(), timeout=timeout.total_seconds())""")
    for own, timeout in (("own", 77), ("", 300)):
        result = run(job, f"mpiexec -n 2 trampoline p.py {own}", "backend = 'mpi'\ntimeout = '5m'").quiet()
        assert result.column("backend") == ["gloo"] * 2 and result.column("timeout") == [timeout] * 2


def test_nproc_per_node_is_for_lines_in_torchruns_form(job):
    job.program("show()")
    assert run(job, "trampoline p.py", "nproc-per-node = 2").quiet().column("rank") == [0, 1]
    assert run(job, "trampoline -- python p.py", "nproc-per-node = 2").quiet().column("rank") == [0]


def test_the_toml_reader_is_loaded_only_for_a_file(job):
    line = "python -X importtime -m trampoline true"
    assert "toml" not in job.run(line).ok().err and "toml" in run(job, line, "grace = 1").ok().err


def test_the_manuals_example(job):
    example = (ROOT / "examples/site/trampoline.toml").read_text()
    assert example in (ROOT / "docs/defaults.md").read_text().replace("\n    ", "\n")
    row = run(job, "trampoline --dry-run true", example, SLURM_JOB_PARTITION="gpu").quiet().rows[0]
    assert row["env"]["NCCL_IB_TIMEOUT"] == "22"
