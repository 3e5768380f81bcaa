"""Node lists and Python's command line, with seeded random cases against an independent answer."""

import json
import random
import subprocess
import sys

import pytest

from trampoline.plan import pyargs


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.sample(1)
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
