"""The whole strategy but for its base class."""

import inspect
import os
import sys
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard._durations import parse_duration
from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._registration import DESCRIPTION, NAME, strategy_class
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.lightning.trees import move_strategy, tree_checking_strategy, tree_of
from lightning_ddp_guard.monitor.limits import backstop
from lightning_ddp_guard.strategies.guarding import GuardingMixin
from lightning_ddp_guard.strategies.offline import OfflineMixin
from lightning_ddp_guard.strategies.startup import StartupMixin

_STOCK_TIMEOUT = timedelta(minutes=30)
_SET_BY_LIGHTNING = ("self", "module", "device_ids")


class GuardedMixin(GuardingMixin, OfflineMixin, StartupMixin):
    def __init__(
        self,
        *args: Any,
        stage_timeouts: Mapping[str, float | str | timedelta | None] | str | None = None,
        warn_after: float | str | timedelta | None = None,
        report_dir: str | os.PathLike[str] | None = None,
        rescue: bool | None = None,
        offline: bool | str | None = None,
        port_range: tuple[int, int] | str | None = None,
        **kwargs: Any,
    ) -> None:
        self._enabled = not disabled()
        self._settings = Settings()
        if self._enabled:
            self._check_keywords(kwargs)
            self._settings = Settings.read(
                stage_timeouts=stage_timeouts,
                warn_after=warn_after,
                report_dir=report_dir,
                rescue=rescue,
                offline=offline,
                port_range=port_range,
            )
        _read_timeout(kwargs)
        super().__init__(*args, **kwargs)
        self._default_limit = (self._timeout or _STOCK_TIMEOUT).total_seconds()
        if self._enabled:
            self._timeout = timedelta(seconds=backstop(self._settings, self._default_limit))
            self._constructed()

    def _check_keywords(self, keywords: Mapping[str, Any]) -> None:
        """DDPStrategy keeps unknown keywords for DistributedDataParallel, which rejects them only in ``fit``."""
        ours = type(self).__mro__.index(GuardedMixin)
        valid = {
            name: None
            for owner in (*type(self).__mro__[ours:-1], DistributedDataParallel)
            if "__init__" in vars(owner)
            for name, parameter in inspect.signature(vars(owner)["__init__"]).parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) and name not in _SET_BY_LIGHTNING
        }
        for keyword in keywords:
            if keyword not in valid:
                raise TypeError(not_one_of(f"argument of {type(self).__name__}:", keyword, valid))

    def __ne__(self, other: object) -> bool:
        # A Trainer compares its strategy with "auto" before it checks the class: the first sure sign of the tree.
        if (tree := tree_checking_strategy(sys._getframe(1))) and tree != tree_of(self):
            self._move_to(tree)
        return super().__ne__(other)

    def _move_to(self, tree: str) -> None:
        if type(self) is not strategy_class(tree_of(self)):
            raise TypeError(
                f"{type(self).__name__} derives from the DDPStrategy of {tree_of(self)}, but this Trainer is from "
                f"{tree}. Import {tree}, and not {tree_of(self)}, in the file that defines {type(self).__name__}."
            )
        move_strategy(self, strategy_class(tree))

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(NAME, cls, description=DESCRIPTION, override=True)  # not "ddp", as inherited


def _read_timeout(keywords: dict[str, Any]) -> None:
    """Apart from the constructor, where such a look-up would hide DDP's arguments from LightningCLI's parser."""
    if not isinstance(keywords.get("timeout"), timedelta | None):
        keywords["timeout"] = timedelta(seconds=parse_duration(keywords["timeout"], "timeout"))
