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
    ranks: dict[int, dict[str, Any]]  # `ResumePoint.own_state`: of all ranks, or of the writer alone
    alike: list[str]  # the parts of that state in which all ranks were the same when `fit` began
    buffers: dict[str, Any] = {}
    callbacks: dict[str, Any] = {}
    metrics: dict[str, Any] = {}
    gradient_order: list[str] = []
    should_stop: bool = False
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
    target = ResumeTarget(
        Counters(**saved.counts), BatchPhase(saved.phase), saved.moment, {}, saved.buffers, saved.metrics
    )
    if world_size != saved.world_size:
        counts = target.counts
        scaled = {name: getattr(counts, name) * saved.world_size // world_size for name in ("batches", "fetched")}
        return structs.replace(target, counts=counts._replace(**scaled)), []
    own, lost = saved.ranks.get(rank) or _nearest(left(), target), []
    from_writer = f"were lost, and are taken from rank {saved.writer}"
    if not own:  # A dead rank left nothing. If it began as the writer did, it has most likely gone on alike.
        own = {part: saved.ranks[saved.writer][part] for part in saved.alike}
        lost.append(f"the random generators of {{}}, which {from_writer if 'generators' in own else 'were lost'}")
    if saved.buffers and not own.get("buffers") and rank == 0 != saved.writer:  # DDP gives all ranks those of rank 0
        lost.append(f"the buffers of {{}}, which {from_writer}")
    return structs.replace(target, own=own, buffers=own.get("buffers") or saved.buffers), lost


def _nearest(left: dict[str, Any], target: ResumeTarget) -> Any:
    """A rank that was stuck in a hook had not reached the writer's point, though it had trained the same batches."""
    if target.moment in left:
        return left[target.moment]
    own = left.get(after_batches(target.counts))
    if own and target.counts.batches == 0:  # it had not started this epoch
        return {"epoch": {"hooks": own["generators"]}, "last loaders": own["loaders"], "buffers": own.get("buffers")}
    return own


def target_in_stock(checkpoint: dict[str, Any], accumulated: int) -> ResumeTarget | None:
    """For a checkpoint that was written without ``resume=True``: the counters alone give the place in the data."""
    if found := counters_in(checkpoint, accumulated):
        counts, owes_validation = found
        return ResumeTarget(counts, BatchPhase.TRAINED if owes_validation else BatchPhase.READY)
    return None
