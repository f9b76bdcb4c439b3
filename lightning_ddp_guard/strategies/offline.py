"""The strategy's part of offline mode."""

import os
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard.compat.lightning.loggers import inspect_logger
from lightning_ddp_guard.compat.lightning.trainer_root import root_dir_of_trainer_being_built
from lightning_ddp_guard.offline import activation, incidents
from lightning_ddp_guard.offline.loggers import advise
from lightning_ddp_guard.offline.mode import Request
from lightning_ddp_guard.offline.summary import say_once_per_job
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.strategies.base import StrategyMixin

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule


class OfflineMixin(StrategyMixin):
    _advised: frozenset[str] = frozenset()

    def _constructed(self) -> None:
        super()._constructed()
        self._go_offline()  # any later hook comes after the loggers have started their runs

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._enabled and activation.current() is None:
            self._go_offline()

    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        # The Trainer's constructor calls this. `connect` comes only with fit, and never in the parent of spawned ranks.
        if self._enabled and activation.current() is not None and (root := root_dir_of_trainer_being_built()):
            chosen = self._settings.report_dir
            activation.follow(chosen or os.path.join(root, "ddp_guard"), chosen=chosen is not None)

    def connect(self, model: "LightningModule") -> None:
        super().connect(model)
        if self._enabled and activation.current() is not None and (trainer := _trainer_of(model)) is not None:
            activation.follow(self._report_dir(), chosen=self._settings.report_dir is not None)
            self._advise_on(trainer.loggers)

    def on_exception(self, exception: BaseException) -> None:
        if self._enabled:
            incidents.mute_echoes(exception)
        super().on_exception(exception)

    def _on_incident(self, incident: Incident) -> None:
        super()._on_incident(incident)
        incidents.report_incident(incident)

    def _go_offline(self) -> None:
        if self._settings.offline:
            activation.activate(
                Request(self._settings.offline, report_dir=self._settings.report_dir, for_one_trainer=True)
            )

    def _advise_on(self, loggers: list[Any]) -> None:
        mode = activation.current()
        assert mode is not None
        for facts in filter(None, map(inspect_logger, loggers)):
            for sentence in advise(facts, mode, os.environ):
                if sentence not in self._advised:
                    self._advised |= {sentence}
                    say_once_per_job(sentence)


def _trainer_of(model: "LightningModule") -> Any:
    """``connect`` is public, and may be given a model that has no Trainer."""
    try:
        return model.trainer
    except RuntimeError:
        return None
