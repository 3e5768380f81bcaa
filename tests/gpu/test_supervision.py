"""Faults, timeouts, endings and `status`, while ranks are in NCCL."""

import re

import pytest
from harness import FAULTS, GPU_SUM, HAS_REAL_GPU, TORCH, failing

OWN_GROUP = "dist.init_process_group('nccl')"
QUICK_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}  # else torch waits a minute after a timeout
TIMING = {"TORCH_NCCL_ENABLE_TIMING": "1"}
LOAD_BATCH = "def load_batch():\n    time.sleep(600)\n"


@pytest.mark.parametrize("kind, culprit", list(zip(FAULTS, [0, 2, 2, 0], strict=True)))
@pytest.mark.sample(1)
def test_a_fault_while_the_others_wait_in_nccl(gpu, kind, culprit):
    fault, status, detail = FAULTS[kind]
    reduce = "dist.all_reduce(one); torch.cuda.synchronize()"
    gpu.program(failing(culprit, fault, reduce, f"{TORCH.strip()}; one = torch.ones(1, device='cuda'); {reduce}"))
    result = gpu.run(f"{gpu.start(3)} --grace 3 python p.py")
    assert re.findall(r"rank (\d) on \S+ failed first", result.said) == [str(culprit)], result.err
    assert result.status == status and detail in result.said, result.err
    assert all(f"unflushed {rank}" in result.out for rank in range(3) if rank != culprit)


@pytest.mark.parametrize(
    "start, init, end",
    [
        ("srun -N2 -n2 trampoline python", "", ""),
        ("srun -N2 -n2 trampoline python", OWN_GROUP, "dist.destroy_process_group()"),
        ("srun -N2 -n2 trampoline --nproc-per-node gpu", OWN_GROUP, "dist.destroy_process_group()"),
        ("srun -N2 -n2 --mpi=pmi2 trampoline python", OWN_GROUP, "dist.destroy_process_group()"),
    ],
)
@pytest.mark.sample(1)
def test_rank_0_ends_well_and_early(gpu, start, init, end):
    """It keeps its store up for rank 1, but only once its own files are closed."""
    gpu.program(f"""{TORCH}{init}{GPU_SUM}
if RANK == 0:
    unclosed = open("result", "w")
    unclosed.write("done")
else:
    while not (os.path.exists("result") and os.path.getsize("result")):
        time.sleep(0.1)
    time.sleep(5)
{end}
""")
    assert len(gpu.run(f"{start} p.py").quiet().rows) == 2


def test_the_last_rank_ends_while_rank_0_prepares_to_wait_for_it(gpu):
    """Rank 0 is held up just before that. Meanwhile, its monitor hears that the store is unused."""
    gpu.program(f"""{TORCH}{GPU_SUM}
def hold_up(fd):
    mark("exiting")
    wait_for("destroyed")
    time.sleep(2)
    read_at_exit(fd)

if RANK == 0:
    native = sys.modules["_trampoline_boot.boot.native"]
    read_at_exit, native.read_at_exit = native.read_at_exit, hold_up
else:
    wait_for("exiting")
    dist.destroy_process_group()
    mark("destroyed")
""")
    assert gpu.run(f"{gpu.start(2)} python p.py").quiet().column("total") == [3] * 2


def test_master_port_is_free_once_all_have_destroyed_their_group(gpu):
    gpu.program(f"""{TORCH}{OWN_GROUP}{GPU_SUM}
dist.destroy_process_group()
if not sys.argv[1:]:
    import subprocess
    subprocess.run([sys.executable, "p.py", "again"], check=True)
""")
    assert gpu.run(f"{gpu.start(2)} python p.py").ok().column("total") == [3] * 4


def test_rank_0_has_master_port_back_when_its_destroy_returns(gpu):
    gpu.program(f"""{TORCH}{OWN_GROUP}{GPU_SUM}
time.sleep(0.2 * RANK)
dist.destroy_process_group()
if RANK == 0:
    dist.TCPStore("localhost", int(os.environ["MASTER_PORT"]), 1, is_master=True)
""")
    assert gpu.run(f"{gpu.start(2)} python p.py").quiet().column("total") == [3] * 2


def test_rank_0_closes_its_store_as_soon_as_it_is_unused(gpu):
    """Rank 1 is later than rank 0's destroy waits for. Here only a message can wake the wrapper's thread."""
    gpu.program(f"""{TORCH}{OWN_GROUP}{GPU_SUM}
import socket
Client = sys.modules["_trampoline_boot.boot.client"].SupervisorClient
Client.wait = lambda self, _, wait=Client.wait: wait(self, 600)
time.sleep(2 + 4 * RANK)
dist.destroy_process_group()
while socket.socket().connect_ex((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) == 0:
    time.sleep(0.1)
""")
    assert gpu.run(f"{gpu.start(2)} python p.py", timeout=45).ok().column("total") == [3] * 2


@pytest.mark.parametrize("before, after", [((0, 0, 5), (4, 3, 0)), ((2, 0, 0), (0, 0, 0))])
def test_a_second_group_does_not_meet_the_first_ones_store(gpu, before, after):
    """Rank 1 starts it while rank 2, or rank 0 itself, still has the first. The numbers are each rank's pauses."""
    gpu.program(f"""{TORCH}{OWN_GROUP}{GPU_SUM}
time.sleep({before}[RANK])
dist.destroy_process_group()
time.sleep({after}[RANK])
{OWN_GROUP}{GPU_SUM}
dist.destroy_process_group()
""")
    assert gpu.run(f"{gpu.start(3)} python p.py", timeout=60).ok().column("total") == [6] * 6


def test_a_rank_that_fails_after_rank_0_has_ended(gpu):
    gpu.program(f"{TORCH}{GPU_SUM}time.sleep(3 * RANK); sys.exit(3 * RANK)")
    result = gpu.run(f"{gpu.start(2)} python p.py")
    assert result.status == 3 and f"rank 1 on {gpu.hosts[1]} failed first" in result.said


@pytest.mark.parametrize("init", ["", OWN_GROUP])
def test_a_cuda_graph_with_a_collective_is_alive_at_exit(gpu, init):
    gpu.program(f"""{TORCH}{init}{GPU_SUM}
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(total)
graph.replay()
show(total=total.item())
""")
    result = gpu.run(f"{gpu.start(2)} python p.py").ok()
    assert result.column("total") == [3, 6] * 2 and (init or not result.err)


@pytest.mark.parametrize("init", ["", OWN_GROUP])
@pytest.mark.sample(1)
def test_a_collective_that_times_out(gpu, init):
    """The flight recorder dumps only in a process's first NCCL group."""
    gpu.program(f"{TORCH}{LOAD_BATCH}meet(); {init}{GPU_SUM}if RANK == 1: load_batch(){GPU_SUM}")
    result = gpu.run(
        f"{gpu.start(3)} --timeout 10 --grace 0 python p.py", TORCH_FR_DUMP_TEMP_FILE="dump-", **QUICK_ABORT
    )
    assert result.status and f"rank 1 on {gpu.hosts[1]} never came to all_reduce" in result.said, result.err
    assert "in load_batch" in result.said and "Timeout(ms)=10000" in result.err
    assert sorted(path.name for path in gpu.directory.glob("dump-*")) == ["dump-0", "dump-1", "dump-2"]


@pytest.mark.parametrize("init, absent", [("", 0), ("", 1), (OWN_GROUP, 0), (OWN_GROUP, 1), ("dist.group.WORLD", 2)])
@pytest.mark.sample(1)
def test_a_rank_that_never_comes_to_the_first_collective(gpu, init, absent):
    gpu.program(f"{TORCH}{LOAD_BATCH}meet(); {init}\nif RANK == {absent}: load_batch(){GPU_SUM}")
    result = gpu.run(f"{gpu.start(3)} --timeout 8 --grace 0 python p.py", **QUICK_ABORT)
    assert result.status and f"rank {absent} on {gpu.hosts[absent]} never came" in result.said, result.err
    assert "in load_batch" in result.said


def test_a_late_first_collective_is_no_failure_without_a_typed_timeout(gpu):
    """With no wrapper, NCCL connects however late a rank other than 0 comes."""
    init = "dist.init_process_group('nccl', timeout=__import__('datetime').timedelta(seconds=5))"
    gpu.program(f"{TORCH}meet(); {init}; time.sleep(10 * RANK){GPU_SUM}dist.destroy_process_group()")
    assert gpu.run(f"{gpu.start(2)} python p.py").quiet().column("total") == [3, 3]


@pytest.mark.parametrize("init", ["", OWN_GROUP])
@pytest.mark.sample(1)
def test_forked_ranks_restart(gpus, init):
    gpus.program(f"""{TORCH}{init}
dist.barrier(device_ids=[RANK % 2])
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    sys.exit(3) if RANK == 1 else time.sleep(600)
dist.all_reduce(total := torch.tensor([1], device="cuda"))
show(total=total.item(), device=total.device.index, seed=torch.cuda.initial_seed())
""")
    line = "trampoline --nproc-per-node gpu --preload --max-restarts 1 --grace 0 p.py"
    result = gpus.run(f"srun -N2 -n2 {line}", CUDA_VISIBLE_DEVICES="0,1").ok()
    assert result.column("total") == [4] * 4 and result.column("device") == [0, 1] * 2
    assert len(set(result.column("seed"))) == 4 and "not safe" not in result.said


def test_status_shows_who_waits_in_nccl(gpu):
    gpu.program(f"{TORCH}{GPU_SUM}mark(f'up{{RANK}}')\nif RANK == 1: wait_for('go'){GPU_SUM}")
    shown = "grep -q '^0,2 .* 1, waiting' table"
    ask = f"wait_for up0 up1 up2; until trampoline status >table && {shown}; do sleep 0.5; done"
    gpu.run(f"{gpu.start(3)} python p.py & {ask}; trampoline status --json >json; touch go; wait $!").quiet()
    assert [rank["collectives_entered"] for rank in gpu.report("json")["ranks"]] == [2, 1, 2]


@pytest.mark.parametrize("slow", [1, None])
@pytest.mark.sample(1)
def test_a_slow_gpu_is_named(gpu, slow):
    """Every host runs ahead of its GPU, and waits at the same line."""
    if HAS_REAL_GPU:
        pytest.skip("needs a GPU for each rank")
    gpu.program(f"""{TORCH}{OWN_GROUP}
from gpu_kit import kernel
compute, loss = kernel(0.126 if RANK == {slow} else 0.063), torch.tensor([0.0], device="cuda")
for step in range({160 if slow else 240}):
    compute()
    dist.all_reduce(loss)
    loss.item()
    if step == 130:
        mark(f"up{{RANK}}")
dist.destroy_process_group()
""")
    script = f"{gpu.start(3)} --report run.json python p.py & wait_for up0; trampoline status --json >json; wait $!"
    result = gpu.run(script, 180, **TIMING).ok()
    found = [gpu.report(name)["straggler"] for name in ("json", "run.json")]
    assert [one and one["rank"] for one in found] == [slow, slow], result.err


@pytest.mark.parametrize("flags", ["", "--round-robin 2"])
@pytest.mark.sample(1)
def test_calls_that_never_complete_are_a_stall(gpu, flags):
    gpu.program(f"""{TORCH}{LOAD_BATCH}{GPU_SUM}{GPU_SUM}
while True:
    load_batch() if RANK == 1 else dist.all_reduce(total)
    time.sleep(0.5)
""")
    result = gpu.run(f"{gpu.start(3)} {flags} --stall-timeout 10 --grace 0 python p.py")
    assert result.status == 124 and "rank 1 is in load_batch" in result.said, result.err


@pytest.mark.parametrize("step", ["dist.all_reduce(total)", "dist.recv(total, 0) if RANK else dist.send(total, 1)"])
@pytest.mark.sample(1)
def test_a_slow_job_is_no_stall(gpu, step):
    gpu.program(f"{TORCH}{GPU_SUM}for _ in range(12):\n    time.sleep(1)\n    {step}")
    result = gpu.run(f"{gpu.start(2)} --stall-timeout 8 --grace 0 python p.py").ok()
    assert len(result.rows) == 2 and not result.said


@pytest.mark.full
def test_a_spare_takes_the_place_of_a_node_that_has_lost_a_gpu(stand_in):
    """The nodes share the stand-in's list of GPUs, so n02's task gets a copy of its own."""
    stand_in.program(f"""{TORCH}{GPU_SUM}
if os.uname().nodename == "n02":
    os.system(f"rm -r /proc/driver/nvidia/gpus/0000:03:00.0 2>/dev/null")
    sys.exit(3)
dist.barrier(); torch.cuda.synchronize()
""")
    own_list = "cp -r /proc/driver/nvidia gpus-$$; mount --bind gpus-$$ /proc/driver/nvidia"
    line = f"""unshare -m sh -c '{own_list}; exec trampoline --nproc-per-node 1 --spare-nodes 1 --grace 1 p.py'"""
    result = stand_in.run(f"srun -N3 -n3 {line}", timeout=240).ok()
    assert "n02 has 3 GPUs, and had 4 at the start" in result.said and "n03 takes the place of n02" in result.said
    assert result.rows[-1]["total"] == 3 and result.rows[-1]["backend"] == "nccl"


@pytest.mark.parametrize(
    "load, kernels, order, true",
    [
        (0.09, (0.03, 0.03), "load(); compute(); sync()", (0.75, 0, 0.25)),
        (0.08, (0.1, 0.1), "compute(); load(); sync()", (0, 0, 1)),
        (0.1, (0.06, 0.06), "compute(); load(); sync()", (0.4, 0, 0.6)),
        (0, (0.023, 0.113), "load(); compute(); dist.all_reduce(loss); sync()", (0, 0.4, 0.6)),
    ],
)
@pytest.mark.sample(2)
def test_time_shares(gpu, load, kernels, order, true):
    """The host's wait for a batch costs nothing while the GPU has work."""
    ranks = 2 if "all_reduce" in order else 1
    if ranks > 1 and HAS_REAL_GPU:
        pytest.skip("needs a GPU for each rank")
    gpu.program(f"""{TORCH}
from gpu_kit import kernel
loss, compute = torch.tensor([0.0], device="cuda"), kernel({kernels}[RANK])
batches = iter(torch.utils.data.DataLoader(range(1000), collate_fn=lambda _: time.sleep({load})))
load, sync = lambda: next(batches), loss.item
for step in range({60 * ranks**2}):
    {order}
""")
    result = gpu.run(f"{gpu.start(ranks)} --report run.json python p.py", **TIMING).ok()
    assert tuple(gpu.report()["time_shares"].values()) == pytest.approx(true, abs=0.1)
    assert ("waited for data" in result.said) == (true[0] > 0.5)


def test_nccl_is_left_as_under_torchrun(gpu):
    """Rank 1 is slow, and the survey for --stall-warning finds rank 0 in a collective, in the middle of a step."""
    gpu.program(f"""{TORCH}{OWN_GROUP}{GPU_SUM}
import json
native, dumps = torch._C._distributed_c10d, []
real = native._dump_nccl_trace_json
native._dump_nccl_trace_json = lambda entries, *more: dumps.append(entries) or real(entries, *more)
for step in range(6):
    time.sleep(2.5 * RANK)
    dist.all_reduce(total)
    total.item(), mark(f"up{{RANK}}")
started = [int(one["last_started_collective"]) for one in json.loads(real(False, False))["pg_status"].values()]
show(started=started, dumps=sum(dumps), variables=[name for name in os.environ if name.startswith("TORCH_")])
dist.destroy_process_group()
""")
    line = f"{gpu.start(2)} --stall-warning 12 --report run.json python p.py"
    result = gpu.run(f"{line} & wait_for up0 up1; sleep 3; trampoline status >text; wait $!").quiet()
    seen = {"started": [-1], "dumps": 0, "variables": ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]}
    assert [row for row in result.rows if "dumps" in row] == [{"rank": rank, **seen} for rank in (0, 1)]
    assert gpu.report()["time_shares"] == {"data": 0, "communication": None, "compute": None}
    assert not gpu.report()["straggler"] and "TORCH_NCCL_ENABLE_TIMING=1" in gpu.read("text")


def test_status_shows_the_gpu(gpu):
    gpu.program(f"{TORCH}kept = torch.empty(1 << 30, dtype=torch.uint8, device='cuda'); meet(); wait_for('go')")
    ask = "until trampoline status --json >json && ! grep -q 'gpu_percent.: null' json; do sleep 0.2; done"
    gpu.run(
        f"{gpu.start(3)} python p.py & wait_for up0 up1 up2; {ask}; trampoline status >text; touch go; wait $!"
    ).quiet()
    for rank in gpu.report("json")["ranks"]:
        assert 1 << 30 <= rank["gpu_memory_bytes"] < rank["gpu_total_memory_bytes"] and 0 <= rank["gpu_percent"] <= 100
    assert "GPU memory" in gpu.read("text")


def test_each_trial_of_a_sweep_has_its_own_gpu(gpus):
    gpus.program(f"""{TORCH}from gpu_kit import uuid
dist.all_reduce(total := torch.tensor([1], device="cuda"))
show(rank=int(os.environ["TRAMPOLINE_TRIAL"]), uuid=uuid(), count=torch.cuda.device_count(), total=total.item())
""")
    result = gpus.run("srun -N1 -n3 trampoline --independent python p.py", CUDA_VISIBLE_DEVICES="1,3").ok()
    first, second, third = result.column("uuid")
    assert first == third != second and result.column("count") == result.column("total") == [1] * 3


@pytest.mark.full
def test_a_cuda_graph_is_captured_around_a_loader(gpu):
    """The wrapper records CUDA events around a loader's calls, which a capture must not see."""
    gpu.program(f"""{TORCH}
total, graph = torch.tensor([0.0], device="cuda"), torch.cuda.CUDAGraph()
batches = iter(torch.utils.data.DataLoader(range(9), collate_fn=lambda _: time.sleep(0.05)))
next(batches), next(batches)
with torch.cuda.graph(graph):
    next(batches), next(batches)
    total += 1
graph.replay(), next(batches)
show(total=total.item())
""")
    assert gpu.run("trampoline --watch python p.py").quiet().column("total") == [float(HAS_REAL_GPU)]


def test_rank_0_exits_after_a_signal_that_the_job_has_survived(gpu):
    """It waits for a pipe to close, which the process that the supervisor starts after a signal must not inherit."""
    gpu.program(f"""{TORCH}{GPU_SUM}
signal.signal(signal.SIGUSR1, lambda *_: mark(f"signalled{{RANK}}"))
meet(); wait_for("signalled0", "signalled1"); time.sleep(1 + 2 * RANK)""")
    script = "srun -N2 -n2 trampoline p.py & wait_for up0 up1; scancel --signal=USR1 1.0; wait $!"
    assert gpu.run(script, 120).ok().column("total") == [3, 3]
