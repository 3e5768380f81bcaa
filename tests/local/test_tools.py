"""`trampoline check` and `trampoline bench`."""

import pytest


@pytest.mark.parametrize(
    "flags, words", [("--device xpu", "no such GPU"), ("--plot out.doc", ".png"), ("--collective pt2pt", "two ranks")]
)
@pytest.mark.sample(1)
def test_bench_refuses_early(job, flags, words):
    assert job.run(f"trampoline bench {flags}").refused(words, status=2).out == ""


def test_check_warns_of_a_world_of_one_and_of_a_library_that_does_not_load(job):
    out = job.run("trampoline check", MPI4PY_LIBMPI="/absent/libmpi.so").ok().out
    assert "world of one" in out and "a program that uses mpi4py would stop" in out
