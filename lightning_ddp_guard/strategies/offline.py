"""The strategy's part of offline mode: switch it on early, keep its spool with the reports, and advise on loggers."""

import os
from collections.abc import Iterable
from typing import Any

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning.loggers import inspect_logger
from lightning_ddp_guard.offline import activation, hints
from lightning_ddp_guard.offline.loggers import advise
from lightning_ddp_guard.offline.mode import OfflineRequest
from lightning_ddp_guard.offline.summary import say_once_per_job


class OfflineMode:
    """Turns offline mode on as a strategy's settings say, and advises on the Trainer's loggers."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._advised: set[str] = set()
        hints.explain_at_exit()
        self._activate()  # any later hook comes after the loggers have started their runs

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned rank gets the strategy by pickle, and runs no constructor."""
        vars(self).update(state)
        if activation.current() is None:
            self._activate()

    def _activate(self) -> None:
        settings = self._settings
        if settings.offline:
            activation.activate(OfflineRequest(settings.offline, report_dir=settings.report_dir, for_one_trainer=True))

    def follow(self, report_dir: str) -> None:
        if activation.current() is not None:
            activation.follow(report_dir, chosen=self._settings.report_dir is not None)

    def advise_on(self, loggers: Iterable[object]) -> None:
        if (mode := activation.current()) is None:
            return
        for facts in filter(None, map(inspect_logger, loggers)):
            for sentence in advise(facts, mode, os.environ):
                if sentence not in self._advised:
                    self._advised.add(sentence)
                    say_once_per_job(sentence)
