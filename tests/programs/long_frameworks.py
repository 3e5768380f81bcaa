"""A training under the framework that the first argument names, which ends five steps into its second allocation."""

import argparse
import os
import time

import torch
from kit import RANK, mark, show

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

IS_REQUEUED = "SLURM_RESTART_COUNT" in os.environ
DATA = [{"x": torch.full((2,), index / 64)} for index in range(64)]
steps = []


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 1)

    def forward(self, x):
        time.sleep(0.1)
        return {"loss": super().forward(x).square().mean()}


def note(step):
    """Returns whether the training should end."""
    steps.append(step)
    mark(f"up{RANK}")
    if RANK == 0:
        show(step=step, is_requeued=IS_REQUEUED)
    return IS_REQUEUED and len(steps) == 5


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_end(self, _, state, control, **__):
            control.should_training_stop |= note(state.global_step)

    settings = {"max_steps": 100_000, "enable_jit_checkpoint": True, "disable_tqdm": True, "logging_strategy": "no"}
    arguments = TrainingArguments("checkpoints", use_cpu=True, ddp_backend="gloo", **settings)
    Trainer(Model(), arguments, train_dataset=DATA, callbacks=[Steps()]).train(resume_from_checkpoint=args.resume)


def lightning():
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            self.trainer.should_stop = note(self.global_step)
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    module = Module()
    module.model = Model()
    settings = {"max_steps": 100_000, "enable_progress_bar": False, "enable_model_summary": False}
    pl.Trainer(strategy="ddp", num_nodes=2, devices=1, **settings).fit(module, torch.utils.data.DataLoader(DATA))


globals()[args.framework]()
