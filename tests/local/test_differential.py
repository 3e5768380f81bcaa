"""Ordinary programs, under plain Python and under the wrapper with default options.

`check_as_under_torchrun` in the harness compares one that makes its own group with torchrun, on CPUs and on GPUs.
"""

import pytest

STARTS = {"trampoline -- python": 1, "trampoline --nproc-per-node 2": 2, "mpiexec -n 2 trampoline -- python": 2}
WAYS = ["pools", "loaders", "process", "shutdown", "re_exec", "closed_descriptors", "compiled", "raises"]

# Two ranks' lines would mix. A process that the program starts, or becomes by exec, keeps the file.
OWN_FILE = """
if not os.readlink("/proc/self/fd/1").startswith(os.getcwd()):
    os.dup2(os.open(f"stdout-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
"""


def output_of(job, start, way):
    """Runs the program with each rank's standard output in a file of its own. Returns the result, and those texts."""
    for path in job.directory.glob("stdout-*"):
        path.unlink()
    result = job.run(f"{start} p.py {way}", 240)
    return result, [path.read_text() for path in job.directory.glob("stdout-*")]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sample(1)
def test_as_under_plain_python(job, way):
    job.use("ordinary")
    job.write("p.py", job.read("p.py").replace("import __main__\n", f"import __main__\n{OWN_FILE}", 1))
    for start, ranks in STARTS.items():
        if start == "trampoline -- python" or "mpiexec" in start:  # mpiexec has its own signal handlers and limits
            plain, (expected,) = output_of(job, "mpiexec -n 1 python" if "mpiexec" in start else "python", way)
        wrapped, texts = output_of(job, start, way)
        assert (wrapped.status, wrapped.out) == (plain.status, plain.out), wrapped.err
        assert texts == [expected] * ranks, start
        if ranks == 1:
            assert wrapped.err == plain.err
        assert plain.err[-15:] in wrapped.err and (plain.status or not wrapped.err)
