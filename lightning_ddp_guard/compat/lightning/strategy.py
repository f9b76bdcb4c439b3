"""The private side of Lightning's strategies."""

from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch.groups import STOCK_TIMEOUT
from lightning_ddp_guard.records import Name

if TYPE_CHECKING:
    import lightning.pytorch as pl

STARTUP_CHECKS = Feature(
    "the launcher and the network are not checked at start-up, and port_range is not applied",
    ("Strategy._get_process_group_backend",),
)
_TIMEOUT = Feature("the backend keeps its own timeout, and may speak before the guard", ("Strategy._timeout",))


class StrategyKind(Name):
    """Lightning's strategies that can be guarded. Each value is as in the name of the registered strategy."""

    DEEPSPEED = "deepspeed"  # before DDP, from whose strategy it derives
    DDP = "ddp"
    FSDP = "fsdp"
    MODEL_PARALLEL = "model_parallel"


def kind_of(cls: type) -> StrategyKind | None:
    """By name, since it may be of either tree."""
    names = {base.__name__.lower() for base in cls.__mro__}
    return next((kind for kind in StrategyKind if f"{kind.replace('_', '')}strategy" in names), None)


def wrapper_classes(strategy: Any) -> list[type]:
    """The class of torch's to which the strategy passes the keywords that it does not know, if it has one."""
    kind = kind_of(type(strategy))
    if kind is StrategyKind.FSDP:
        from torch.distributed.fsdp import FullyShardedDataParallel  # slow to import

        return [FullyShardedDataParallel]
    return [DistributedDataParallel] if kind is StrategyKind.DDP else []


class NoLauncher:
    """Does what Lightning does for a strategy with no launcher, as FSDP has none under torchrun or SLURM."""

    is_interactive_compatible = True

    def launch(
        self, function: Callable[..., Any], *args: Any, trainer: "pl.Trainer | None" = None, **kwargs: Any
    ) -> Any:
        return function(*args, **kwargs)

    def kill(self, signum: int) -> None:
        """It has started no process."""


def timeout_of(strategy: Any) -> timedelta:
    """The ``timeout`` that the strategy was given for its process group."""
    return getattr(strategy, "_timeout", None) or STOCK_TIMEOUT


def set_timeout(strategy: Any, timeout: timedelta) -> None:
    if _TIMEOUT.is_available(strategy):
        strategy._timeout = timeout


def backend_of(strategy: Any) -> str:
    """The backend with which the strategy will make its process group. It needs ``STARTUP_CHECKS``."""
    return str(strategy._get_process_group_backend())


def names_paired_by_ddp(trainer: "pl.Trainer") -> list[str]:
    """The parameters and buffers that DDP will pair with those of the other ranks, in its order.

    Outside ``fit`` Lightning broadcasts them all by itself, whatever DDP's arguments say.
    """
    module = trainer.lightning_module
    arguments = getattr(trainer.strategy, "_ddp_kwargs", {}) if trainer.state.fn == "fit" else {}
    names = [name for name, _ in module.named_parameters()]
    if arguments.get("broadcast_buffers") is not False or arguments.get("forward_sync_buffers") is not None:
        names += [name for name, _ in module.named_buffers()]
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [name for name in names if name not in ignored]


def launches_workers(strategy: Any) -> bool:
    """Under spawn and fork a rank ends with its Trainer call, and nobody can catch its exception."""
    return getattr(strategy, "_start_method", "popen") != "popen"


def fork_in_a_notebook(strategy: Any) -> None:
    """A notebook has no script to start again. Lightning would refuse, and recommend a strategy with no guard."""
    connector = lightning_module(strategy, "trainer.connectors.accelerator_connector")
    if kind_of(type(strategy)) is not StrategyKind.DDP or not getattr(connector, "_IS_INTERACTIVE", False):
        return
    if (method := getattr(strategy, "_start_method", "fork")) not in ("popen", "fork"):
        raise ValueError(f"A notebook cannot start ranks by {method!r}. Use GuardedDDP() or 'guarded_ddp_notebook'.")
    strategy._start_method = "fork"
