"""Node lists and Python's command line, with seeded random cases against an independent answer."""

import itertools
import json
import random
import subprocess
import sys

import pytest

from trampoline import pyargs
from trampoline.errors import Problem
from trampoline.launchers.slurm import task_counts
from trampoline.ranges import fold, fold_hosts, unfold, unfold_hosts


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
    with pytest.raises(Problem) as problem:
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
        except Problem:
            continue
        assert hosts and not set("".join(hosts)) & set("[], ")


def test_slurm_folds_what_we_unfold(cluster):
    chance = random.Random(0)
    hosts = [f"{chance.choice('ab')}{chance.randint(0, 30):0{chance.randint(1, 3)}}" for _ in range(200)]
    assert unfold_hosts(cluster.run(f"scontrol show hostlist {','.join(hosts)}").ok().out) == hosts


def test_number_ranges():
    assert fold([63, 0, *range(2, 63)]) == "0,2-63"
    assert unfold("0-1,8\n") == [0, 1, 8]


@pytest.mark.parametrize("text, counts", [("1(x2)", [1, 1]), ("2,1", [2, 1]), ("2(x3),1", [2, 2, 2, 1])])
def test_task_counts(text, counts):
    assert task_counts(text) == counts


@pytest.mark.parametrize("text", ["2(x", "1(x999999999)", "-1"])
def test_bad_task_counts(text):
    with pytest.raises(Problem, match="SLURM_STEP_TASKS_PER_NODE"):
        task_counts(text)


@pytest.mark.parametrize("seed", range(4))
def test_random_python_commands(tmp_path, seed):
    """Python itself says what the words mean, once as typed and once as we split them."""
    probe = "import json, sys; print(json.dumps([sys.argv[1:], repr(sys.flags), sys.warnoptions, sys._xoptions]))"
    (tmp_path / "probe.py").write_text(probe)

    def run(words):
        done = subprocess.run(
            [sys.executable, *words], cwd=tmp_path, input=probe, text=True, capture_output=True, timeout=60
        )
        return json.loads(done.stdout)

    chance = random.Random(seed)

    def flag(letter="", value=None):
        head = "-" + "".join(chance.choices("bBEOqsSu", k=chance.randint(not letter, 2))) + letter
        return [head] if value is None else chance.choice([[head, value], [head + value]])

    for _ in range(40):
        words = []
        for _ in range(chance.randint(0, 3)):
            words += chance.choice(
                [flag(), flag("W", "ignore"), flag("X", "m=c"), ["--check-hash-based-pycs", "never"]]
            )
        kind, target, program = chance.choice(
            [
                ("script", "probe.py", ["probe.py"]),
                ("script", "probe.py", ["--", "probe.py"]),
                ("module", "probe", flag("m", "probe")),
                ("code", probe, flag("c", probe)),
                ("stdin", "-", ["-"]),
            ]
        )
        words += program + chance.choices(["-c", "-m", "--", "x y", "", "-u", "--help"], k=chance.randint(0, 3))
        parsed, answer = pyargs.parse(words), run(words)
        assert (parsed.kind, parsed.target, list(parsed.args)) == (kind, target, answer[0])
        assert run([*parsed.flags, "probe.py", *parsed.args]) == answer


@pytest.mark.parametrize("words", ["-V", "--version", "-uh", "-c", "-W", "-Z x.py", "--check-hash-based-pycs"])
def test_python_commands_without_a_program(words):
    assert pyargs.parse(words.split()) is None
