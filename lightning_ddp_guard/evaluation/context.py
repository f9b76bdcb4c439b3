"""What the parts of ValSyncCheck share during one Trainer call."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.evaluation.exchange import exchange, world_size
from lightning_ddp_guard.evaluation.metric_sync import MetricSync
from lightning_ddp_guard.evaluation.needs import Needs
from lightning_ddp_guard.evaluation.training_rules import Replica, read_replica
from lightning_ddp_guard.records.findings import Finding

T = TypeVar("T")


class Listener(Protocol):
    """Where the audit's results go. Every rank makes the same calls."""

    def counts(self, stage: str, loaders: list[dict[str, Any]]) -> None: ...

    def findings(self, stage: str, findings: Iterable[Finding]) -> None: ...


@dataclass
class Context:
    loops: Loops
    repairing: bool
    padding: str
    listener: Listener
    needs_seen: dict[str, Needs]  # by stage: what the script's collectives have shown
    on_metric_sync: Callable[[], None] = lambda: None
    # For evaluation (False) and training (True): the metrics that only other ranks have logged.
    adopted: dict[bool, dict[int, Any]] = field(default_factory=lambda: {False: {}, True: {}})

    def __post_init__(self) -> None:
        self.trainer = self.loops.trainer
        self.distributed = is_distributed(self.trainer)
        self.metrics = MetricSync(
            self.trainer.lightning_module, lambda: self.loops.in_training_batch, lambda: self.on_metric_sync()
        )

    def exchange(self, name: str, mine: T) -> list[T]:
        return exchange(name, mine) if self.distributed else [mine]

    def monitors(self) -> dict[str, str]:
        """The names that steer something, and what each steers."""
        configs = self.trainer.lr_scheduler_configs if self.trainer.state.fn == "fit" else []
        pairs = [(config.monitor, config.scheduler) for config in configs if config.reduce_on_plateau]
        if self.trainer.state.fn == "fit":
            pairs += [(getattr(callback, "monitor", None), callback) for callback in self.trainer.callbacks]
        return {name: type(steered).__name__ for name, steered in reversed(pairs) if isinstance(name, str)}

    def replica(self) -> Replica | None:
        model = self.loops.replica
        comparable = self.distributed and not self.loops.averages_models
        return read_replica(model, self.trainer.optimizers) if model is not None and comparable else None


def is_distributed(trainer: Any) -> bool:
    """False for a Trainer on one device, also in a process that belongs to somebody else's group."""
    return bool(1 < trainer.world_size == world_size())
