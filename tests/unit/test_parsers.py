"""Node lists and Python's command line, with seeded random cases against an independent answer."""

import itertools
import random

import pytest

from trampoline.errors import LaunchError
from trampoline.launchers.slurm import task_counts
from trampoline.plan import pyargs
from trampoline.system.ranges import fold, fold_hosts, unfold, unfold_hosts


@pytest.mark.parametrize(
    "text, hosts",
    [
        ("a,b[001,003],c", "a b001 b003 c"),
        ("n[1,2]", "n1 n2"),
        ("alpha,beta", "alpha beta"),
        ("gpu-a-[08-10]", "gpu-a-08 gpu-a-09 gpu-a-10"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        (" n[9-10], m\r\n", "n9 n10 m"),
    ],
)
def test_node_lists(text, hosts):
    assert unfold_hosts(text) == hosts.split()


@pytest.mark.parametrize(
    "text", ["n[3-1]", "n[1-2", "n[1-99999999999]", "n]", "n[]", "n[a]", "n[[1]]", "", "a[1-999]b[1-999]", "n[-1]"]
)
def test_bad_node_lists(text):
    with pytest.raises(LaunchError) as problem:
        unfold_hosts(text)
    assert repr(text) in str(problem.value)


@pytest.mark.parametrize("seed", range(5))
def test_random_node_lists(seed):
    """Each list is built together with the hosts that it stands for."""
    chance = random.Random(seed)
    for _ in range(200):
        items, expected = [], []
        for _ in range(chance.randint(1, 4)):
            text, choices = "", []
            for _ in range(chance.randint(1, 3)):
                word = chance.choice(["n", "gpu-a-", "r2c", "x.", "_"])
                spans = [
                    (low := chance.randint(0, 120), low + chance.randint(0, 3), chance.randint(1, 4))
                    for _ in range(chance.randint(0, 2))
                ]
                text += word
                choices.append([word])
                if spans:
                    text += "[" + ",".join(f"{low:0{width}}-{high:0{width}}" for low, high, width in spans) + "]"
                    choices.append([f"{n:0{width}}" for low, high, width in spans for n in range(low, high + 1)])
            items.append(text)
            expected += map("".join, itertools.product(*choices))
        assert unfold_hosts(",".join(items)) == expected
        assert sorted(unfold_hosts(fold_hosts(expected))) == sorted(set(expected))


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_read_or_refused(seed):
    chance = random.Random(seed)
    for _ in range(3000):
        text = "".join(chance.choices("n01-,[] 9", k=chance.randint(0, 12)))
        try:
            hosts = unfold_hosts(text)
        except LaunchError:
            continue
        assert hosts and not set("".join(hosts)) & set("[], ")


def test_number_ranges():
    assert fold([63, 0, *range(2, 63)]) == "0,2-63"
    assert unfold("0-1,8\n") == [0, 1, 8]


@pytest.mark.parametrize("text, counts", [("1(x2)", [1, 1]), ("2,1", [2, 1]), ("2(x3),1", [2, 2, 2, 1])])
def test_task_counts(text, counts):
    assert task_counts(text) == counts


@pytest.mark.parametrize("text", ["2(x", "1(x999999999)", "-1"])
def test_bad_task_counts(text):
    with pytest.raises(LaunchError, match="SLURM_STEP_TASKS_PER_NODE"):
        task_counts(text)


@pytest.mark.parametrize("words", ["-V", "--version", "-uh", "-c", "-W", "-Z x.py", "--check-hash-based-pycs"])
def test_python_commands_without_a_program(words):
    assert pyargs.parse(words.split()) is None
