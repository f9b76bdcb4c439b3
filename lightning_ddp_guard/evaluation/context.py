"""What the parts of ValSyncCheck share during one Trainer call."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torchmetrics import Metric

from lightning_ddp_guard.compat.lightning.rerun import unreduced_lists
from lightning_ddp_guard.compat.torch.groups import members_of
from lightning_ddp_guard.compat.torch.metrics import is_cached, metrics_in
from lightning_ddp_guard.compat.torch.sharding import Blocks
from lightning_ddp_guard.data.evaluation_audit import AuditContext
from lightning_ddp_guard.evaluation.shares import Shares
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Call, Caller, Finding, Stage
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.metrics import MetricSync

_NO_DATA = (Caller.LOG, Caller.LIGHTNING, Caller.LOG_DIR, Caller.FULL_WEIGHTS, Caller.SAVE_CHECKPOINT)


class Collectives:
    """Counts the script's collectives in a pass. Those of the model's own sharding and of DDP are not the script's.

    ``sharing`` is the tensor-parallel group, if there is one.
    """

    def __init__(self, sharing: Any) -> None:
        self.are_seen = False
        self._sharing = None if sharing is None else dist.get_process_group_ranks(sharing)
        self._members_of = functools.cache(members_of)  # DTensor may use an earlier mesh's group of the same ranks
        self._calls = self._gathers = self._metric_syncs = 0

    def follow(self, scope: Scope) -> None:
        guard = Guard.current()
        self.are_seen = guard is not None
        self._calls = self._gathers = self._metric_syncs = Shares.current.gathers = 0
        if guard:
            guard.observe(scope.patches, self._observe)

    @property
    def count(self) -> int:
        return self._calls + Shares.current.gathers

    @property
    def has_gathered(self) -> bool:
        """Whether one of them can have brought a rank the others' outputs."""
        return self.has_own_gather or Shares.current.gathers > 0

    @property
    def has_own_gather(self) -> bool:
        """The same, other than ``gather_all``."""
        return self._gathers + self._metric_syncs > 0

    def note_metric_sync(self) -> bool:
        """Returns whether the script itself has gathered something before."""
        self._calls, self._metric_syncs = self._calls + 1, self._metric_syncs + 1
        return self._gathers + Shares.current.gathers > 0

    def _observe(self, call: Call) -> None:
        if call.via not in (Caller.SHARDED_BLOCK, Caller.DDP) and self._members_of(call.group) != self._sharing:
            self._calls += 1
            self._gathers += call.via not in _NO_DATA and not call.op.startswith("broadcast")


class WithheldItems(NamedTuple):
    """What a repeat would have added to a metric's list that has no reduction."""

    metric: Metric
    state: str
    position: int
    items: list[Any]


@dataclass
class EvaluationContext(AuditContext):
    """The options of one Trainer call, and the objects that last from pass to pass."""

    blocks: Blocks | None = None  # of a sharded model, if repairing
    validated: bool = False  # whether the training epoch in progress has had an evaluation pass
    keeping: set[str] = field(default_factory=set)  # the stages whose steps have been seen to keep something
    withheld_items: list[WithheldItems] = field(default_factory=list)  # in the last pass, on this rank
    has_withheld: bool = False  # in the last pass, on any rank

    def __post_init__(self) -> None:
        super().__post_init__()
        self._columns = Columns()
        self.metrics = MetricSync(self.trainer.lightning_module, self.loops.in_training_batch)
        mesh = getattr(self.trainer.strategy, "device_mesh", None) if self.copies else None
        is_tensor_parallel = "tensor_parallel" in (getattr(mesh, "mesh_dim_names", None) or ())
        self._sharing = mesh.get_group("tensor_parallel") if mesh and is_tensor_parallel else None
        self.collectives = Collectives(self._sharing)

    def value_sync(self, where: str, *, training: bool) -> LoggedValueSync:
        name = f"the values logged in {where}"
        return LoggedValueSync(
            self.trainer, self.metrics, self._columns, name, training=training, repairing=self.repairing
        )

    def agree(self, mine: bool) -> bool:
        """Whether it is true on all ranks that share this one's batches, and so must take the same steps."""
        if self._sharing is None:
            return mine
        with torch.inference_mode(False):
            flag = torch.tensor(int(mine), device=self.trainer.strategy.root_device)
            dist.all_reduce(flag, dist.ReduceOp.MIN, self._sharing)
        return bool(flag)

    def even_out_lists(self, error: type[BaseException] | None, *_: object) -> None:
        """An exit callback of the loops. From then on torchmetrics syncs by itself, and hangs on uneven lists."""
        if error:
            return
        stage = Stage.TEST if self.trainer.state.fn == "test" else Stage.VALIDATION
        for metric, state, position, items in reversed(self.withheld_items):
            if not is_cached(metric) and 0 < position <= len(getattr(metric, state)):
                getattr(metric, state)[position:position] = items
        self.withheld_items.clear()
        for name, metric in metrics_in(self.trainer.lightning_module).items() if self.has_withheld else ():
            if not is_cached(metric) and any(unreduced_lists(metric).values()):
                summary = f"The metric {name!r} was not computed in the pass, so its lists keep the sampler's padding."
                fix = "Those samples may count twice. Call compute() in the hook that ends the epoch."
                self.reporter.findings(stage, [Finding("duplicate-samples", summary, fix, certain=False)])
