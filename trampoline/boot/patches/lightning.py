"""Lightning's choice of a cluster environment, which TORCHELASTIC_RUN_ID would always decide, and its signals."""

import os
import signal
import sys
import threading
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
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_SIGNALS = "{}.trainer.connectors.signal_connector"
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
    if config.options.follows_time_limit or (not config.is_task and "SLURM_JOB_ID" in os.environ):
        for package in _TRAINERS:
            after_import(_SIGNALS.format(package), partial(_save_on_warning, package, config))


def _save_on_warning(package: str, config: BootConfig) -> None:
    """Lightning saves on SIGUSR1 only where srun has started each rank, and never on SIGTERM."""
    module = sys.modules[_SIGNALS.format(package)]
    connector = getattr(module, "_SignalConnector", None)
    real = getattr(connector, "register_signal_handlers", None)
    if not (connector and real and hasattr(connector, "_slurm_sigusr_handler_fn")):
        return

    def register(self: Any) -> None:
        options, trainer = config.options, self.trainer
        wanted = {signal.SIGUSR1, options.save_signal or signal.SIGTERM}
        unhandled = [number for number in wanted if signal.getsignal(number) == signal.SIG_DFL]
        real(self)
        if trainer.state.fn != "fit" or threading.current_thread() is not threading.main_thread():
            return
        is_declined = not getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", True)
        if options.follows_time_limit:  # Lightning's own handler would requeue past --max-requeues
            _between_steps(sys.modules[package], trainer, unhandled, partial(_save_and_exit, trainer))
        elif signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL and not is_declined:
            save_and_requeue = partial(self._slurm_sigusr_handler_fn, signal.SIGUSR1, None)
            _between_steps(sys.modules[package], trainer, [signal.SIGUSR1], save_and_requeue)

    connector.register_signal_handlers = register


def _save_and_exit(trainer: Any) -> None:
    """Writes the checkpoint from which Lightning resumes by itself."""
    trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
    raise SystemExit(0)


def _between_steps(lightning: Any, trainer: Any, numbers: list[int], answer: Callable[[], None]) -> None:
    """Has all ranks answer one of these signals after the same step. A save inside a handler can deadlock with DDP."""
    received: list[int] = []

    class AnswerSignal(lightning.Callback):
        last_step = trainer.global_step

        def on_train_batch_end(self, *_: object) -> None:
            has_stepped, self.last_step = trainer.global_step != self.last_step, trainer.global_step
            if has_stepped and trainer.strategy.reduce_boolean_decision(bool(received), all=False):
                answer()
                received.clear()

    trainer.callbacks = [one for one in trainer.callbacks if type(one).__qualname__ != AnswerSignal.__qualname__]
    trainer.callbacks.append(AnswerSignal())
    for number in numbers:
        signal.signal(number, lambda number, _: received.append(number))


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
