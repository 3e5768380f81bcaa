"""A few steps under the framework that the first argument names, written as its manual would. Shows what they got."""

import contextlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from kit import show

TIMEOUT = timedelta(hours=2)
DATA = [{"x": torch.full((2,), float(index))} for index in range(8)]


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def report(model):
    timeout = dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout
    weights = [parameter.tolist() for parameter in model.parameters()]
    show(rank=dist.get_rank(), size=dist.get_world_size(), timeout=timeout.seconds, weights=weights)
    dist.barrier()


def accelerate():
    from accelerate import Accelerator, InitProcessGroupKwargs

    accelerator, model = Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(timeout=TIMEOUT)]), Model()
    parts = model, torch.optim.SGD(model.parameters(), 0.01), torch.utils.data.DataLoader(DATA)
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    report(model)


def trainer():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", ddp_timeout=TIMEOUT.seconds, max_steps=2)
    trainer = Trainer(Model(), arguments, train_dataset=DATA)
    with contextlib.redirect_stdout(sys.stderr):
        trainer.train()
    report(trainer.model)


def fabric(nodes, devices):
    from lightning.fabric import Fabric, strategies

    fabric = Fabric(strategy=strategies.DDPStrategy(timeout=TIMEOUT), devices=int(devices), num_nodes=int(nodes))
    fabric.launch()
    model = Model()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.01))
    fabric.backward(model(**DATA[fabric.global_rank])["loss"])
    optimizer.step()
    report(model)


def lightning(nodes, devices):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module, strategy = Module(), pl.strategies.DDPStrategy(timeout=TIMEOUT)
    module.model = Model()
    trainer = pl.Trainer(strategy=strategy, num_nodes=int(nodes), devices=int(devices), max_steps=2, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(DATA))
    report(module)


def deepspeed():
    import deepspeed

    deepspeed.init_distributed("gloo", timeout=TIMEOUT)
    model = Model()
    optimizer, config = torch.optim.SGD(model.parameters(), 0.01), {"train_micro_batch_size_per_gpu": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(**DATA[dist.get_rank()])["loss"])
    engine.step()
    report(model)


def by_hand(_=None):
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=TIMEOUT)
    report(torch.nn.parallel.DistributedDataParallel(Model()))


def hydra():
    import hydra

    del sys.argv[1:]
    hydra.main(version_base=None)(by_hand)()


def submitit():
    import submitit

    executor = submitit.SlurmExecutor("jobs", python=f"trampoline -- {sys.executable}")
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=5)
    job = executor.submit(by_hand)
    job.results()
    print(job.stdout())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    if dist.is_initialized():  # only now: torch can deadlock when a DDP model is the last owner of a gloo group
        dist.destroy_process_group()
