"""Which GPU a rank gets, and when CUDA starts."""

import pytest
from harness import BIN, GPU_SUM, TORCH, TRAIN

FORMS = pytest.mark.parametrize("start", ["srun -N1 -n2 trampoline -- python", "trampoline --nproc-per-node 2"])
KIT = f"{TORCH}from gpu_kit import *\n"
SHOW_DEVICE = """
total = torch.tensor([RANK + 1], device="cuda")
dist.all_reduce(total)
show(total=total.item(), device=total.device.index, contexts=contexts(), uuid=uuid(total.device))
"""


@pytest.mark.parametrize(
    "start, devices",
    [
        ("-N2 -n4 -m plane=3 trampoline -- python", [0, 1, 2, 0]),
        ("-N2 -n3 -m cyclic trampoline -- python", [0, 0, 1]),
        (
            "-N2 -n2 sh -c 'CUDA_VISIBLE_DEVICES=$(seq -s, $SLURM_PROCID 2) trampoline --nproc-per-node gpu $0'",
            [0, 1, 2, 0, 1],
        ),
    ],
)
@pytest.mark.sample(1)
def test_uneven_layouts(gpus, start, devices):
    gpus.program(f"{KIT}dist.barrier(){SHOW_DEVICE}")
    result = gpus.run(f"srun {start} p.py", 180).quiet()
    assert result.column("device") == devices and result.column("contexts") == [[device] for device in devices]
    assert set(result.column("total")) == {sum(range(len(devices) + 1))}


@FORMS
@pytest.mark.sample(1)
def test_a_mask_that_the_program_sets(gpus, start):
    gpus.program(f"""{KIT}
assert dist.is_initialized() and dist.get_backend() == "nccl"
os.environ["CUDA_VISIBLE_DEVICES"] = str(3 - int(os.environ["LOCAL_RANK"]))
{SHOW_DEVICE}""")
    result = gpus.run(f"{start} p.py").quiet()
    assert result.column("device") == [0, 0] and len(set(result.column("uuid"))) == 2


@FORMS
@pytest.mark.sample(1)
def test_cuda_in_a_forked_child_and_another_allocator(gpus, start):
    gpus.program(f"""{TORCH}
if not os.fork():
    show(device=torch.tensor([1], device="cuda").device.index)
    os._exit(0)
assert os.wait()[1] == 0
allocator = torch.cuda.memory.CUDAPluggableAllocator("libc.so.6", "malloc", "free")
torch.cuda.memory.change_current_allocator(allocator)
""")
    assert gpus.run(f"{start} p.py").quiet().column("device") == [0, 1]


@FORMS
@pytest.mark.sample(1)
def test_a_device_that_the_program_picks_leaves_no_stray_context(gpus, start):
    gpus.program(f"{KIT}torch.cuda.set_device(2 * int(os.environ['LOCAL_RANK'])){SHOW_DEVICE}")
    assert gpus.run(f"{start} p.py").quiet().column("contexts") == [[0], [2]]


def test_another_thread_starts_cuda(gpus):
    gpus.program(f"""{KIT}
from concurrent.futures import ThreadPoolExecutor
assert ThreadPoolExecutor().submit(torch.tensor, [1], device="cuda").result().device.index == RANK
ThreadPoolExecutor().submit(dist.barrier).result()
{SHOW_DEVICE}""")
    assert gpus.run("trampoline --nproc-per-node 2 p.py").quiet().column("contexts") == [[0], [1]]


@pytest.mark.parametrize("init, end", [("", ""), ("dist.init_process_group('nccl')", "dist.destroy_process_group()")])
@pytest.mark.sample(1)
def test_a_mesh_where_each_task_sees_one_gpu(gpus, init, end):
    gpus.program(f"{KIT}{init}\ndist.init_device_mesh('cuda', (2,)){SHOW_DEVICE}{end}")
    result = gpus.run("srun -N1 -n2 sh -c 'CUDA_VISIBLE_DEVICES=$SLURM_LOCALID exec trampoline python p.py'").quiet()
    assert result.column("device") == [0, 0] and result.column("total") == [3, 3]


def test_no_dist_init_selects_no_gpu(gpus):
    gpus.program(f"{TORCH}show(device=torch.cuda.current_device())")
    assert gpus.run("trampoline --no-dist-init --nproc-per-node 2 p.py").quiet().column("device") == [0, 0]


@pytest.mark.parametrize("rest", ["python p.py", f"python {TRAIN}", "--backend nccl python p.py", "check"])
@pytest.mark.sample(1)
def test_two_ranks_on_one_gpu(gpu, rest):
    gpu.program(f"{TORCH}{GPU_SUM}")
    result = gpu.run(f"srun -N2 -n3 trampoline {rest}").refused("same GPU", "n01")
    assert "Duplicate GPU" not in result.err


def test_two_ranks_on_one_gpu_in_the_programs_own_group(gpu):
    gpu.program(f"{TORCH}dist.init_process_group('nccl'){GPU_SUM}")
    result = gpu.run("trampoline --nproc-per-node 2 p.py")
    assert result.status == 1 and "fix: two ranks have the same GPU" in result.said, result.err


def test_a_node_without_a_gpu(gpu):
    gpu.program(f"{TORCH}dist.barrier()")
    start = "srun -N2 -n2 sh -c '[ $SLURM_PROCID = 0 ] || export CUDA_VISIBLE_DEVICES=; exec trampoline python p.py'"
    gpu.run(start).refused("same kind of device")


def test_a_program_that_shares_a_gpu_over_its_own_gloo(gpu):
    gpu.program(f"{TORCH}dist.init_process_group('gloo'){GPU_SUM}")
    assert gpu.run("srun -N2 -n3 trampoline python p.py").quiet().column("total") == [6] * 3


def test_virtual_local_rank(gpus):
    gpus.program(f"{KIT}torch.cuda.set_device(int(os.environ['LOCAL_RANK'])){SHOW_DEVICE}")
    result = gpus.run("trampoline --preload --nproc-per-node 2 --virtual-local-rank p.py", HIP_VISIBLE_DEVICES="0")
    assert result.quiet().column("total") == [3, 3] and len(set(result.column("uuid"))) == 2


@pytest.mark.parametrize(
    "rest", ["trampoline --nproc-per-node gpu p.py", "trampoline check", "trampoline --nproc-per-node gpu check"]
)
@pytest.mark.parametrize(
    "variables, words",
    [({"STAND_IN_DRIVER": "12040"}, "driver on your system is too old"), ({}, "built for CPUs only")],
)
@pytest.mark.sample(2)
def test_gpus_that_torch_cannot_use(stand_in, rest, variables, words):
    stand_in.program(f"{TORCH}show(trained=True)")
    if not variables:
        stand_in.bin = BIN
    result = stand_in.run(f"srun -N2 -n2 {rest}", STAND_IN_GPUS="1", **variables).refused(words)
    assert not result.rows and "ok" not in result.out


def test_our_count_is_torchs(stand_in):
    masks = [f"CUDA_VISIBLE_DEVICES={mask}" for mask in ("0,9,1", "0,0", "GPU-77", "GPU-02,GPU-77,GPU-01", "2,1,x,0")]
    masks += ["CUDA_VISIBLE_DEVICES=1,GPU-03", "HIP_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES=0,1"]
    stand_in.program(f"""{TORCH}
import subprocess
for mask in {masks}:
    name, value = mask.split("=")
    os.environ[name] = value
    ours = subprocess.run("trampoline --dry-run --nproc-per-node gpu true".split(), capture_output=True)
    show(ours=len(ours.stdout.splitlines()), torchs=torch.cuda.device_count())
    del os.environ[name]
""")
    result = stand_in.run("python p.py").quiet()
    assert result.column("ours") == result.column("torchs") == [1, 0, 0, 1, 2, 1, 4, 4]


@FORMS
@pytest.mark.sample(1)
def test_two_mig_devices_in_one_mask(stand_in, start):
    stand_in.program(f"{KIT}show(uuid=uuid()[:2])")
    result = stand_in.run(f"{start} p.py", CUDA_VISIBLE_DEVICES="MIG-2,MIG-3").quiet()
    assert result.column("uuid") == ["03", "04"]
