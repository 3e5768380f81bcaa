"""Which callers of `is_initialized()` guard an init of their own."""

import sys
import textwrap
from types import SimpleNamespace

import pytest

from trampoline.boot.patches.guard import guards_init
from trampoline.boot.settings import leading_settings

HELPERS = """
def setup():
    dist.init_process_group()
def is_up():
    return dist.is_available() and dist.is_initialized()
def is_up_at_length():
    if not dist.is_initialized():
        return False
    return True
def main():
"""


@pytest.mark.parametrize(
    "body, expected",
    [
        ("if not dist.is_initialized(): dist.init_process_group()", True),
        ("if dist.is_available() and not dist.is_initialized(): x = 1; dist.init_process_group()", True),
        ("if dist.is_initialized(): return\ndist.init_process_group()", True),
        ("assert not dist.is_initialized()\ndist.init_process_group()", True),
        ("up = dist.is_initialized()\nif not up: dist.init_process_group()", True),
        ("for _ in [0]:\n  if not dist.is_initialized(): dist.init_process_group()", True),
        ("if not dist.is_initialized(): setup()", True),
        ("if not is_up(): dist.init_process_group()", True),
        ("if not is_up_at_length(): setup()", True),
        ("rank = 1 if dist.is_initialized() else 0", False),
        ("rank = 1 if is_up() else 0", False),
        ("rank = 1 if dist.is_initialized() else 0\nif rank > 5: dist.init_process_group()", False),
        ("if dist.is_initialized(): dist.is_available()\nsetup()", False),
        ("dist.init_process_group()\nprint(dist.is_initialized())", False),
    ],
)
def test_guards(body, expected):
    answers = []

    def is_initialized():
        answers.append(guards_init(sys._getframe(1)))
        return not answers[-1]

    dist = SimpleNamespace(is_initialized=is_initialized, is_available=lambda: True, init_process_group=lambda: None)
    exec(HELPERS + textwrap.indent(body, "    ") + "\nmain()", {"dist": dist, "__name__": "program"})
    assert answers == [expected]


def test_only_constants_above_torch_are_applied():
    source = b"""import os
os.environ["A"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
os.environ["B"] = str(2)
if False: os.environ["C"] = "3"
from torch import nn
os.environ["D"] = "4"
"""
    assert leading_settings(source) == {"A": "1"}
