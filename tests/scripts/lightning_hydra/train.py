"""After ashleve/lightning-hydra-template, src/train.py: Lightning before torch, and a logger that knows its rank."""

from typing import Any

import hydra
import lightning as L
import rootutils
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from omegaconf import DictConfig

rootutils.setup_root(__file__, indicator="train.py", pythonpath=True)

from helpers import rank_of_logger


class Module(LightningModule):
    def on_fit_start(self):
        import one_step

        one_step.train(self.global_rank, logger=RANK_AT_IMPORT, draw=torch.rand(1).item())

    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        pass


RANK_AT_IMPORT = rank_of_logger()


@hydra.main(version_base="1.3")
def main(config: DictConfig):
    L.seed_everything(1, workers=True)
    module = Module()
    module.layer = torch.nn.Linear(1, 1)
    Trainer(strategy="ddp", devices=ranks_here(), max_steps=0, barebones=True).fit(module, [0])


def ranks_here():
    import os

    return int(os.environ["LOCAL_WORLD_SIZE"])


if __name__ == "__main__":
    main()
