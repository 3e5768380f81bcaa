"""The wrapper's group, and programs that make their own."""

import pytest
from harness import ALL_REDUCE, BARE

RUN = "mpiexec -n 2 trampoline -- python p.py"
TORCH = "import datetime, torch, torch.distributed as dist\n"


def test_the_programs_call_replaces_the_group(job):
    job.program(f"""{TORCH}
ours = dist.group.WORLD
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=3))
timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds
try:
    dist.init_process_group("gloo")
except ValueError:
    show(replaced=dist.group.WORLD is not ours, timeout=timeout, size=dist.get_world_size())
dist.barrier()
dist.destroy_process_group()
""")
    assert job.run(RUN).quiet().rows == [{"rank": rank, "replaced": True, "timeout": 3, "size": 2} for rank in (0, 1)]


def test_own_store_and_a_world_of_one(job):
    job.program(f"""{TORCH}
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
show(size=dist.get_world_size())
""")
    assert job.run(RUN).quiet().column("size") == [1, 1]


@pytest.mark.parametrize("flags, seconds", [("", 1800), ("--timeout 2m", 120)])
def test_timeout(job, flags, seconds):
    job.program(f"""{TORCH}
show(timeout=dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds)
""")
    assert job.run(f"trampoline {flags} python p.py").quiet().column("timeout") == [seconds]


@pytest.mark.parametrize("flags", ["", "--no-dist-init"])
def test_backend_wins_with_one_notice(job, flags):
    job.program(f"""{TORCH}
dist.init_process_group(backend="nccl")
assert dist.get_backend(dist.new_group(backend="nccl")) == "gloo"
{ALL_REDUCE}""")
    result = job.run(f"mpiexec -n 2 trampoline {flags} --backend GLOO -- python p.py").ok()
    assert result.column("backend") == ["gloo"] * 2
    assert result.err == "trampoline: the program asks for the backend nccl, and gets gloo (--backend).\n"


def test_forked_workers_make_their_own_group(job):
    job.program(f"""{TORCH}
import multiprocessing, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork beside threads
def work(rank):
    forgot = not dist.is_initialized()
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store{{RANK}}", rank=rank, world_size=3)
    dist.barrier()
    show(forgot=forgot, size=dist.get_world_size())
workers = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(3)]
[worker.start() for worker in workers], [worker.join() for worker in workers]
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
dist.barrier()
""")
    result = job.run(RUN).quiet()
    assert result.column("forgot") == [True] * 6 and result.column("size") == [3] * 6


def test_forked_loader_workers_know_their_rank_and_have_the_tasks_cpus(job):
    job.program(f"""{TORCH}
class Shard(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield dist.get_rank(), sorted(os.sched_getaffinity(0))
((rank, cpus),) = torch.utils.data.DataLoader(Shard(), None, num_workers=1, multiprocessing_context="fork")
show(right=rank == RANK and cpus == sorted(os.sched_getaffinity(os.getppid())))
""")
    assert job.run(RUN, OMP_PROC_BIND="close").quiet().column("right") == [True, True]


@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])
def test_a_setting_that_comes_too_late(job, name):
    job.program(f"os.environ['{name}'] = '7'; os.environ['{name}'] = '8'")
    said = job.run(RUN).ok().said
    assert said.count(name) == 1 and "--no-dist-init" in said
    job.run(f"mpiexec -n 2 {BARE} python p.py").quiet()


def test_a_shell_script_probes_trains_and_evaluates(cluster):
    cluster.program(ALL_REDUCE)
    cluster.write(
        "run.sh",
        """
        if [ $RANK = 0 ]; then python -c 'import torch; print("version", torch.__version__)'; fi
        python p.py && python p.py
        """,
    )
    result = cluster.run("srun -N2 -n2 --mpi=pmi2 trampoline -- bash run.sh").ok()
    assert result.column("total") == [3] * 4 and result.out.count("version") == 1


LIGHTNING = """
import pytorch_lightning as pl, torch

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        if self.global_step == 2:
            mark(f"up{RANK}")
            show(size=self.trainer.world_size, environment=type(self.trainer.strategy.cluster_environment).__name__)
            if steps > 100:  # Lightning saves inside its handler, and deadlocks if a rank is then in backward
                wait_for("requeued")
        time.sleep(0.05)
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

nodes, steps = map(int, sys.argv[1:])
trainer = pl.Trainer(strategy="ddp", num_nodes=nodes, devices=2 // nodes, max_steps=steps, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(64, 2)))
"""


def test_lightning_under_plain_srun(cluster):
    cluster.program(LIGHTNING)
    assert cluster.run("srun -n2 trampoline -- python p.py 1 4", timeout=240).ok().column("size") == [2, 2]


@pytest.mark.parametrize("command", ["python", "env python"])
def test_lightning_keeps_its_checkpoint_and_requeue(cluster, command):
    cluster.program(LIGHTNING)
    cluster.run(
        f"""
        sbatch -Q -N2 --ntasks-per-node=1 --signal=USR1@60 -o out --wrap 'srun trampoline -- {command} p.py 2 100000'
        wait_for up0 up1
        scancel --signal=USR1 1
        until scontrol show job 1 | grep -q Restarts=1; do sleep 0.1; done
        touch requeued
        scancel 1
        while ps -C python >/dev/null; do sleep 0.1; done
        """,
        timeout=240,
    ).ok()
    assert "SLURMEnvironment" in cluster.read("out")
    assert list(cluster.folder.glob("hpc_ckpt_*.ckpt"))
