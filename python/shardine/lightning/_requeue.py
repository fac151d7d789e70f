"""SLURM's signal to save and requeue, put off until all ranks can save together."""

from typing import Any

from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.pytorch import Trainer


class Requeue:
    """Lightning saves inside the signal's handler, which finds each rank at another point."""

    def __init__(self, trainer: Trainer) -> None:
        """It must be made before the Trainer registers its handlers."""
        self._connector: Any = trainer._signal_connector
        environment = trainer._accelerator_connector.cluster_environment
        self._is_armed = isinstance(environment, SLURMEnvironment) and environment.auto_requeue
        self._signal: int | None = None
        vars(self._connector)["_slurm_sigusr_handler_fn"] = self._note

    def _note(self, signal: int, _: object) -> None:
        self._signal = signal

    def serve(self) -> None:
        """Collective: runs Lightning's handler, once, if the signal has reached any rank."""
        strategy = self._connector.trainer.strategy
        if self._is_armed and strategy.reduce_boolean_decision(self._signal is not None, all=False):
            self._is_armed = False
            type(self._connector)._slurm_sigusr_handler_fn(self._connector, self._signal, None)
