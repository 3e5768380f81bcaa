"""Ranks that are forked from a template, and then start CUDA."""

import pytest
from harness import GPU_SUM, TORCH

# One GPU serves both ranks, if NCCL takes them to be on two hosts.
APART = "os.environ.update(NCCL_HOSTID=f'rank{RANK}', NCCL_SOCKET_IFNAME='lo')\n"
START = "NCCL_MULTI_RANK_GPU_ENABLE=1 trampoline -v --nproc-per-node 2"


@pytest.mark.parametrize("init", ["", "dist.init_process_group('nccl')"])
def test_forked_ranks_use_nccl_and_restart(gpu, init):
    gpu.program(f"""{TORCH}{APART}{init}{GPU_SUM}
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    meet()
    sys.exit(3) if RANK else time.sleep(600)
dist.destroy_process_group()
""")
    result = gpu.run(f"{START} --max-restarts 1 --grace 0 p.py").ok()
    assert result.column("total") == [3] * 4 and "the ranks share torch" in result.said


def test_a_library_that_asks_for_a_gpu_as_it_loads(gpu):
    """diffusers does. If that started the driver in the template, no rank could be forked from it."""
    gpu.write("site-packages/diffusers.py", "import os, torch\nSEEN = torch.cuda.is_available(), os.getpid()")
    gpu.program(f"{TORCH}import diffusers\n{APART}{GPU_SUM}show(seen=diffusers.SEEN, pid=os.getpid())")
    result = gpu.run(f"PYTHONPATH=$PWD/site-packages:$PYTHONPATH {START} p.py").ok()
    rows = [row for row in result.rows if "seen" in row]
    assert [(row["seen"][0], row["seen"][1] != row["pid"]) for row in rows] == [(True, True)] * 2, result.err
