"""`trampoline check` and `trampoline bench`."""

import pytest


@pytest.mark.parametrize(
    "flags, words", [("--device xpu", "no such GPU"), ("--plot out.doc", ".png"), ("--collective pt2pt", "two ranks")]
)
def test_bench_refuses_early(job, flags, words):
    assert job.run(f"trampoline bench {flags}").refused(words, status=2).out == ""
