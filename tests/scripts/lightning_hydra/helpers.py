import logging

import rich
import rich.syntax
import rich.tree
from hydra.core.hydra_config import HydraConfig
from lightning_utilities.core.rank_zero import rank_zero_only
from omegaconf import OmegaConf
from rich.prompt import Prompt


def rank_of_logger():
    return rank_zero_only.rank
