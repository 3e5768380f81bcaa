"""Lightning's choice of a cluster environment, which TORCHELASTIC_RUN_ID would always decide."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ...plan.apply import LIGHTNING, lightning_prefers_slurm
from ...protocol.messages import BootConfig
from .import_hooks import after_import

_CONNECTORS = {
    "lightning.fabric.connector": "_Connector",
    "lightning_fabric.connector": "_Connector",
    "lightning.pytorch.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
    "pytorch_lightning.trainer.connectors.accelerator_connector": "_AcceleratorConnector",
}
_CHOOSE = "_choose_and_init_cluster_environment"
_OF_A_RANK = ("TORCHELASTIC_RUN_ID", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def install(config: BootConfig, leave_world: Callable[[], object]) -> None:
    """`leave_world` is called if Lightning is about to start workers of its own."""
    if lightning_prefers_slurm(config, os.environ):
        for name in LIGHTNING:
            after_import(name, lambda: os.environ.pop("TORCHELASTIC_RUN_ID", None))
    if config.is_task and config.launcher != "torchrun":
        for module in _CONNECTORS:
            after_import(module, partial(_allow_own_workers, module, leave_world))


def _allow_own_workers(module: str, leave_world: Callable[[], object]) -> None:
    """A process that is alone on its node, and asks for several devices, starts the other workers itself."""
    connector = getattr(sys.modules[module], _CONNECTORS[module], None)
    if not (real := getattr(connector, _CHOOSE, None)):
        return

    def choose(self: Any) -> Any:
        if os.environ.get("LOCAL_WORLD_SIZE") == "1" and len(getattr(self, "_parallel_devices", ())) > 1:
            leave_world()
            for name in _OF_A_RANK:
                os.environ.pop(name, None)
        return real(self)

    setattr(connector, _CHOOSE, choose)
