"""Threads, cores and GPUs."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from trampoline.boot.groups.wrappers import claim_gpu, default_backend
from trampoline.boot.process.gpu import own_device
from trampoline.coordinator.layout import Heading, assign_ranks
from trampoline.errors import LaunchError
from trampoline.plan import cpus, gpus
from trampoline.protocol.messages import JoinRequest, Ports
from trampoline.system.ranges import fold, unfold


def two_sockets(root, cores, near, vendor="nvidia"):
    """The kernel's files for a node with two threads a core, numbered as on x86: all first threads come first."""

    def write(path, text):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")

    for cpu in range(2 * cores):
        core = cpu % cores
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/physical_package_id", 2 * core // cores)
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", f"{core},{core + cores}")
    for index, nearby in enumerate(near):
        if vendor == "nvidia":
            bus = f"0000:{0x1B + 0x10 * index:02x}:00.0"
            write(
                f"proc/driver/nvidia/gpus/{bus}/information", f"GPU UUID: \t GPU-{index}abc\nDevice Minor: \t {index}"
            )
            write(f"sys/bus/pci/devices/{bus}/local_cpulist", nearby)
            write(f"dev/nvidia{index}", "")
        else:
            write(f"sys/class/kfd/kfd/topology/nodes/{index + 8}/properties", f"drm_render_minor {128 + index}")
            write(f"sys/class/drm/renderD{128 + index}/device/local_cpulist", nearby)
            write(f"dev/dri/renderD{128 + index}", "")
    return root


# From `nvidia-smi topo -m` in NVIDIA/go-gpuallocator issue 17: eight GPUs, four on each socket.
EIGHT_GPUS = (112, ["0-55,112-167"] * 4 + ["56-111,168-223"] * 4)
# From rapidsai/dask-cuda issue 1381: 112 CPUs, of which Slurm gave the job 0-15,56-71, all on socket 0.
SMALLER = (56, ["0-27,56-83"] * 4 + ["28-55,84-111"] * 4)


def bind(root, envs, allowed, near_gpu=True):
    requests = [
        JoinRequest(
            rank,
            len(envs),
            "node",
            ports=Ports(1, 2),
            gpu_mask=gpus.signature(env),
            cpus=allowed,
            gpu_cpus=cpus.pools(gpus.nearby_cpus(env, root), unfold(allowed)) if near_gpu else [],
        )
        for rank, env in enumerate(envs)
    ]
    assignments = [task.ranks[0] for task in assign_ranks(requests, [], Heading("run", requests[0], ""))]
    return [fold(cpus.share(cpus.cores(unfold(s.cpu_pool), root), s.cpu_slot, s.cpu_sharers)) for s in assignments]


def test_cores_are_whole_and_stay_on_a_socket(tmp_path):
    root = two_sockets(tmp_path, *EIGHT_GPUS)
    assert bind(root, [{}] * 4, "0-223", False) == ["0-27,112-139", "28-55,140-167", "56-83,168-195", "84-111,196-223"]
    assert bind(root, [{}] * 3, "0-1,112-113", False) == ["0", "112", "1,113"]
    assert bind(root, [{}] * 3, "4-5", False) == ["4", "5", "4"]


@pytest.mark.parametrize("vendor, mask", [("nvidia", gpus.CUDA), ("amd", gpus.ROCR)])
def test_cores_near_each_gpu(tmp_path, vendor, mask):
    root = two_sockets(tmp_path, *EIGHT_GPUS, vendor)
    assert bind(root, [{}] * 8, "0-223") == [f"{14 * n}-{14 * n + 13},{112 + 14 * n}-{125 + 14 * n}" for n in range(8)]
    assert bind(root, [{mask: "7,0,6"}] * 3, "0-223") == ["56-83,168-195", "0-55,112-167", "84-111,196-223"]
    assert bind(root, [{mask: "4"}, {mask: "0"}], "48-63") == ["56-63", "48-55"]


def test_gpus_by_uuid_and_behind_a_cgroup(tmp_path):
    root = two_sockets(tmp_path, *EIGHT_GPUS)
    assert gpus.nearby_cpus({gpus.CUDA: "GPU-5a"}, root) == ["56-111,168-223"]
    for hidden in range(6):
        (root / f"dev/nvidia{hidden}").unlink()
    assert gpus.nearby_cpus({gpus.CUDA: "0"}, root) == ["56-111,168-223"]


def test_no_allowed_core_near_a_gpu(tmp_path):
    root = two_sockets(tmp_path, *SMALLER)
    assert bind(root, [{}] * 8, "0-15,56-71") == [f"{2 * n}-{2 * n + 1},{56 + 2 * n}-{57 + 2 * n}" for n in range(8)]


def test_a_containers_quota(tmp_path):
    (tmp_path / "sys/fs/cgroup").mkdir(parents=True)
    for text, expected in (("150000 100000\n", 2), ("max 100000\n", None)):
        (tmp_path / "sys/fs/cgroup/cpu.max").write_text(text)
        assert cpus.quota(tmp_path) == expected


def test_virtual_local_rank_without_cudas_mask():
    assert gpus.narrow({}, 3) == {gpus.CUDA: "3", gpus.ZE: "3"}
    assert gpus.narrow({gpus.ROCR: "4,5"}, 3) == {gpus.HIP: "1"}


def test_a_quota_under_cgroup_v1(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("3:cpu,cpuacct:/pod/task\n2:memory:/other\n")
    for directory, quota in (("cpu/pod", 250000), ("cpu/pod/task", -1)):
        (tmp_path / "sys/fs/cgroup" / directory).mkdir(parents=True)
        (tmp_path / "sys/fs/cgroup" / directory / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / "sys/fs/cgroup" / directory / "cpu.cfs_period_us").write_text("100000\n")
    assert cpus.quota(tmp_path) == 3


def test_equal_masks_behind_device_cgroups(tmp_path):
    roots = [two_sockets(tmp_path / name, *EIGHT_GPUS) for name in "ab"]
    for hidden in (0, 1):
        (roots[1] / f"dev/nvidia{hidden}").unlink()
    assert len({gpus.signature({gpus.CUDA: "0,1"}, root) for root in roots}) == 2


def test_amd_masks_that_stack():
    assert "leave no GPU" in gpus.stacking({gpus.ROCR: "1", gpus.CUDA: "1"})
    assert gpus.stacking({gpus.ROCR: "2,3", gpus.CUDA: "1"}) == gpus.stacking({gpus.CUDA: "1"}) == ""


@pytest.mark.parametrize(
    "built_for, count, device, backend",
    [
        ("cuda", 1, ("cuda", 0), "nccl"),
        ("cuda", 4, ("cuda", 3), "nccl"),
        ("xpu", 2, ("xpu", 1), "xccl"),
        ("cuda", 0, None, "gloo"),
        (None, 0, None, "gloo"),
    ],
)
def test_device_and_default_backend(built_for, count, device, backend):
    def devices(kind):
        return SimpleNamespace(
            _is_compiled=lambda: kind == built_for, is_available=lambda: count > 0, device_count=lambda: count
        )

    torch = SimpleNamespace(cuda=devices("cuda"), xpu=devices("xpu"), device=lambda *name: name)
    assert own_device(torch, 3) == device and default_backend(device and device[0]) == backend


def test_two_ranks_on_one_gpu():
    store = dist.HashStore()
    claim_gpu(store, "GPU-a", "n01", "rank 0 on n01")
    claim_gpu(store, "GPU-b", "n01", "rank 1 on n01")
    with pytest.raises(LaunchError, match="same GPU as rank 1 on n01"):
        claim_gpu(store, "GPU-b", "n01", "rank 2 on n01")
