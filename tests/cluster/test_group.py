"""The wrapper's group, and programs that make their own."""

import pytest
from harness import ALL_REDUCE, TORCH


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
@pytest.mark.sample(1)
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
    assert list(cluster.directory.glob("hpc_ckpt_*.ckpt"))


@pytest.mark.parametrize(
    "setting, name", [("MASTER_PORT=str(29500 + RANK)", "MASTER_PORT"), ("MASTER_ADDR='localhost'", "MASTER_ADDR")]
)
def test_an_init_whose_ranks_look_in_different_places(cluster, setting, name):
    cluster.program(f"{TORCH}os.environ.update({setting}); dist.init_process_group('gloo')")
    cluster.run("srun -N2 -n2 trampoline --grace 0 python p.py").refused("rank 1 on n02", name)


def test_a_slow_init_is_left_alone(cluster):
    cluster.program(f"{TORCH}time.sleep(8 * RANK); dist.init_process_group('gloo'){ALL_REDUCE}")
    assert cluster.run("srun -N2 -n2 trampoline python p.py").quiet().column("total") == [3, 3]


@pytest.mark.parametrize("nodes, size", [(1, "WORLD_SIZE"), (2, "WORLD_SIZE"), (2, "SLURM_NTASKS")])
@pytest.mark.sample(1)
def test_a_program_that_takes_its_rank_from_slurm(cluster, nodes, size):
    place = f"rank=int(os.environ['SLURM_PROCID']), world_size=int(os.environ['{size}'])"
    cluster.program(f"{TORCH}dist.init_process_group('gloo', {place})\ndist.barrier()")
    result = cluster.run(f"srun -N{nodes} -n{nodes} trampoline --nproc-per-node 2 --grace 0 p.py")
    assert result.status == 1 and "both claim rank" in result.said and "one task for each rank" in result.said, (
        result.err
    )
    cluster.run(f"srun -N{nodes} -n2 trampoline -- python p.py").quiet()
