"""The private side of Lightning's strategies."""

from datetime import timedelta
from typing import Any

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.torch.groups import STOCK_TIMEOUT

STARTUP_CHECKS = Feature(
    "the launcher and the network are not checked at start-up, and port_range is not applied",
    ("Strategy._get_process_group_backend", "Strategy._start_method"),
)
_TIMEOUT = Feature("the backend keeps its own timeout, and may speak before the guard", ("Strategy._timeout",))


def timeout_of(strategy: Any) -> timedelta:
    """The ``timeout`` that the strategy was given for its process group."""
    return getattr(strategy, "_timeout", None) or STOCK_TIMEOUT


def set_timeout(strategy: Any, timeout: timedelta) -> None:
    if _TIMEOUT.is_available(strategy):
        strategy._timeout = timeout


def backend_of(strategy: Any) -> str:
    """The backend with which the strategy will make its process group. It needs ``STARTUP_CHECKS``."""
    return str(strategy._get_process_group_backend())


def launches_workers(strategy: Any) -> bool:
    """Under spawn and fork a rank ends with its Trainer call, and nobody can catch its exception."""
    return getattr(strategy, "_start_method", "popen") != "popen"
