"""Commands in front of Python change nothing about what the wrapper does for it."""

import pytest
from harness import ALL_REDUCE, BIN, check_summary, failing, platform

PREFIXES = {
    "env": "env X=1",
    "taskset": "taskset -c 0-1",
    "numactl": "numactl --physcpubind=all",
    "uv": "uv run --offline --no-project",
    "conda": "conda run -p {tools}",
    "pixi": "pixi run",
}


@pytest.fixture(params=PREFIXES)
def python(request, cluster):
    tools = platform("prefixes")
    cluster.write("pixi.toml", '[workspace]\nname = "a"\nchannels = []\nplatforms = ["linux-64", "linux-aarch64"]\n')
    words = PREFIXES[request.param].format(tools=tools)
    return f"{tools}/bin/" * (tools / "bin" / words.split()[0]).exists() + f"{words} {BIN}/python"


@pytest.mark.sample(2)
def test_the_mpi_backend(cluster, python):
    cluster.program(ALL_REDUCE)
    result = cluster.run(f"srun -N2 -n2 --mpi=pmi2 trampoline --backend mpi -- {python} p.py").ok()
    assert result.column("total") == [3, 3] and result.column("backend") == ["mpi"] * 2 and not result.said


@pytest.mark.sample(3)
def test_a_crash(cluster, python):
    cluster.program(failing(2, "import ctypes; ctypes.string_at(0)"))
    result = cluster.run(f"{cluster.launch} trampoline --no-dist-init --grace 0 -- {python} p.py")
    check_summary(cluster, result, 2, 139, "in fault")
