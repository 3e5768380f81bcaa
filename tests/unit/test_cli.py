"""Options, as flags and as variables."""

import pytest

from trampoline.cli import values
from trampoline.cli.parse import parse
from trampoline.errors import LaunchError
from trampoline.plan import command, prefixes


@pytest.mark.parametrize("text, seconds", [("90", 90), (" 1.5\r\n", 1.5), ("5m", 300), ("2 H", 7200), ("1e3", 1000)])
def test_times(text, seconds):
    assert values.seconds()(text) == seconds


@pytest.mark.parametrize(
    "text, size", [("8", 8), ("64K", 65536), ("1m", 1 << 20), (" 1.5 MiB", 3 << 19), ("2gb", 1 << 31)]
)
def test_sizes(text, size):
    assert values.SIZE(text) == size


@pytest.mark.parametrize(
    "text, value",
    [("1:30:00", 5400), ("1-00:00:00", 86400), ("1h30m", 5400), (" 1 H 30 min\r\n", 5400), ("1d", 86400), ("5:30", 330)]
    + [("1-2", 93600), ("1-2:30", 95400), ("1e2", 100), (".5m", 30)],
)
def test_times_with_units_and_colons(text, value):
    assert parse(["--timeout", text, "true"])[0].timeout == value


@pytest.mark.parametrize("text", ["1:2:3:4", "1h30", "1 2", "-1", "30-00:00:00", "h"])
def test_bad_times(text):
    with pytest.raises(LaunchError, match="is not a time"):
        parse([f"--timeout={text}", "true"])


@pytest.mark.parametrize(
    "line, interpreter",
    [
        ("env -u A X=1 python x.py", "env -u A X=1 python"),
        (
            "taskset -c 0-1 numactl -N 0 --membind=0 nice -n 5 python x.py",
            "taskset -c 0-1 numactl -N 0 --membind=0 nice -n 5 python",
        ),
        ("env python x.py", ""),
        ("env -i X=1 python x.py", ""),
        ("taskset -c 0 sh x.sh python", ""),
    ],
)
def test_prefixes(line, interpreter):
    assert " ".join(command.find(line.split()).interpreter) == interpreter


def test_uv_adds_the_python_itself():
    assert prefixes.split(["uv", "run", "-p", "python3.12", "-m", "a"])[1:] == (["python", "-m", "a"], True)


@pytest.mark.parametrize("name", ["timeout", "init-timeout", "node-timeout", "health-timeout", "kill-after"])
def test_a_limit_that_is_off_is_the_longest(name):
    assert getattr(parse([f"--{name}", "OFF", "true"])[0], name.replace("-", "_")) == values.MAX_SECONDS


def test_stalls_can_be_left_alone():
    options = parse(["--stall-timeout", "off", "--stall-warning", "never", "true"])[0]
    assert not options.stall_timeout and not options.stall_warning
