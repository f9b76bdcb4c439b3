"""What makes one of Lightning's strategies a guarded one: ``class GuardedX(GuardedStrategy, XStrategy)`` is all."""

import inspect
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from lightning_ddp_guard._durations import parse_duration
from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._registration import DESCRIPTION
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.lightning.strategy import fork_in_a_notebook, kind_of, wrapper_classes
from lightning_ddp_guard.compat.lightning.trees import EitherTree
from lightning_ddp_guard.strategies.hooks import Hooks, attach

_SET_BY_LIGHTNING = ("self", "module", "device_ids", "device_id")


class GuardedStrategy(EitherTree, Hooks):
    """Takes the guard's arguments beside those of Lightning's class, and attaches an adapter."""

    def __init__(
        self,
        *args: Any,
        stage_timeouts: Mapping[str, float | str | timedelta | None] | str | None = None,
        warn_after: float | str | timedelta | None = None,
        report_dir: str | os.PathLike[str] | None = None,
        rescue: bool | None = None,
        offline: bool | str | None = None,
        port_range: tuple[int, int] | str | None = None,
        resume: bool | None = None,
        notify: str | list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        settings = None
        if not disabled():
            self._check_keywords(kwargs)
            settings = Settings.read(
                stage_timeouts=stage_timeouts,
                warn_after=warn_after,
                report_dir=report_dir,
                rescue=rescue,
                offline=offline,
                port_range=port_range,
                resume=resume,
                notify=notify,
            )
        _read_timeout(kwargs)
        super().__init__(*args, **kwargs)
        fork_in_a_notebook(self)
        if settings is not None:
            attach(self, settings)

    def _check_keywords(self, keywords: Mapping[str, Any]) -> None:
        """DDP's and FSDP's strategies keep unknown keywords for torch's wrapper, which rejects them only in ``fit``."""
        ours = type(self).__mro__.index(GuardedStrategy)
        valid = {
            name: None
            for owner in (*type(self).__mro__[ours:-1], *wrapper_classes(self))
            if "__init__" in vars(owner)
            for name, parameter in inspect.signature(vars(owner)["__init__"]).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) and name not in _SET_BY_LIGHTNING
        }
        for keyword in keywords:
            if keyword not in valid:
                raise TypeError(not_one_of(f"argument of {type(self).__name__}:", keyword, valid))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Not under Lightning's own names, as the inherited method would."""
        strategy_registry.register(f"guarded_{kind_of(cls)}", cls, description=DESCRIPTION, override=True)


def _read_timeout(keywords: dict[str, Any]) -> None:
    """Apart from the constructor, where such a look-up would hide DDP's arguments from LightningCLI's parser."""
    if not isinstance(keywords.get("timeout"), timedelta | None):
        keywords["timeout"] = timedelta(seconds=parse_duration(keywords["timeout"], "timeout"))
