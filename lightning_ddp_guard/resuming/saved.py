"""What ``resume=True`` adds to a checkpoint, under the key ``ddp_guard``, and the target that a rank reads from it.

It holds only plain data and tensors, so that stock Lightning loads the checkpoint with ``weights_only=True``.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct, convert, structs

from lightning_ddp_guard.loop.position import Counters, counters_in
from lightning_ddp_guard.resuming.points import BatchPhase, after_batches
from lightning_ddp_guard.resuming.restoring import ResumeTarget

KEY = "ddp_guard"


class ResumeState(Struct, frozen=True):
    """The value of a checkpoint's ``ddp_guard`` key: its resume point, and the ranks' states there."""

    job: str
    attempt: str  # names the states that ranks have left in the index
    token: str
    counts: dict[str, Any]
    phase: int
    moment: str
    world_size: int
    writer: int  # the rank whose buffers these are
    ranks: dict[int, dict[str, Any]]  # `ResumePointRecorder.own_state`: of all ranks, or of the writer alone
    alike: list[str]  # the parts of that state in which all ranks were the same when `fit` began
    buffers: dict[str, Any] = {}
    callbacks: dict[str, Any] = {}
    callbacks_ahead: list[str] = []  # too large to copy, so their states have the batches that will be run again
    metrics: dict[str, Any] = {}
    gradient_order: list[str] = []
    masks: dict[str, Any] = {}  # of pruned parameters
    searches: dict[str, Any] = {}  # for a learning rate
    should_stop: bool = False
    has_stopped: bool = False  # the hooks have ended an epoch that was cut short
    is_sound: bool = True
    format: int = 1

    @property
    def progress(self) -> tuple[int, ...]:
        return self.counts["step"], self.counts["epoch"], self.counts["batches"], self.phase

    def put_into(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = structs.asdict(self)

    @staticmethod
    def of(checkpoint: dict[str, Any]) -> "ResumeState | None":
        return convert(checkpoint[KEY], ResumeState) if KEY in checkpoint else None


def target_of(
    saved: ResumeState, rank: int, world_size: int, left: Callable[[], dict[str, Any]]
) -> tuple[ResumeTarget, list[str]]:
    """The target, and what of this rank's own is missing from it, with ``{}`` for the rank.

    ``left`` reads the states that this rank left.
    """
    counts, phase = Counters(**saved.counts), BatchPhase(saved.phase)
    target = ResumeTarget(counts, phase, saved.moment, {}, saved.buffers, saved.metrics, saved.has_stopped)
    lost = [
        f"the state of {name}, which is too large to be taken back by a few batches" for name in saved.callbacks_ahead
    ]
    if world_size != saved.world_size:
        scaled = {name: getattr(counts, name) * saved.world_size // world_size for name in ("batches", "fetched")}
        sizes = f"there are {world_size} ranks, and were {saved.world_size}"
        lost.append(f"the batches and the random generators, since {sizes}")
        return structs.replace(target, counts=counts._replace(**scaled)), lost
    writers, from_writer = saved.ranks[saved.writer], f"were lost, and are taken from rank {saved.writer}"
    own = dict(saved.ranks.get(rank) or _nearest(left(), target) or {})
    if not own:  # A dead rank left nothing. If it began as the writer did, it has most likely gone on alike.
        own = {part: writers[part] for part in saved.alike}
        lost.append(f"the random generators of {{}}, which {from_writer if 'generators' in own else 'were lost'}")
    if "totals" not in own and any(part["dict"] for name, part in writers.get("totals", {}).items() if name != "lost"):
        own["totals"] = writers["totals"]
        lost.append(f"this epoch's running averages of {{}}, which {from_writer}")
    if saved.buffers and not own.get("buffers") and rank == 0 != saved.writer:  # DDP gives all ranks those of rank 0
        lost.append(f"the buffers of {{}}, which {from_writer}")
    own.setdefault("place", (counts.epoch, counts.fetched, counts.fetched))  # unless it says otherwise
    return structs.replace(target, own=own, buffers=own.get("buffers") or saved.buffers), lost


def _nearest(left: dict[str, Any], target: ResumeTarget) -> Any:
    """A rank that was stuck in a hook had not reached the writer's point, though it had trained the same batches."""
    if target.moment in left:
        return left[target.moment]
    own = left.get(after_batches(target.counts))
    if own and target.counts.batches == 0:  # it had not started this epoch
        parts = {part: own[part] for part in ("loaders", "place", "buffers", "totals") if part in own}
        return {"epoch": {"hooks": own["generators"]}, "place": (target.counts.epoch - 1, 0, 0), **parts}
    return own


def target_in_stock(checkpoint: dict[str, Any], accumulated: int) -> ResumeTarget | None:
    """For a checkpoint that was written without ``resume=True``: the counters alone give the place in the data."""
    if found := counters_in(checkpoint, accumulated):
        counts, owes_validation = found
        return ResumeTarget(counts, BatchPhase.TRAINED if owes_validation else BatchPhase.READY)
    return None
