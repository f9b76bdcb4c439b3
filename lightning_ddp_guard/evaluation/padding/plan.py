"""Decide for each loader whether its padding stays. Every rank decides from the same facts, so all decide alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.evaluation.loaders import LoaderSpec
from lightning_ddp_guard.evaluation.padding.requirements import Reason, Requirements
from lightning_ddp_guard.evaluation.padding.withholding import may_lose_a_step, withhold
from lightning_ddp_guard.records import Name

Specs = Sequence[Sequence[LoaderSpec]]  # for each loader, the spec of each rank


class PaddingMode(Name):
    """The values of ``ValSyncCheck(padding=...)``."""

    AUTO = "auto"
    KEEP = "keep"
    DROP = "drop"


class PaddingPlan:
    """What becomes of the padding in one pass. ``kept`` says for each loader why it stays, or is None."""

    def __init__(self, loaders: Specs, kept: Sequence[Reason | None], script: Requirements, separate: bool) -> None:
        self.kept = kept
        self.first_shortened: dict[int, int] = {}  # by loader: the first batch that may change on this rank
        self._no_single, self._separate = bool(script.no_single), separate
        unpadded = [spec for n, specs in enumerate(loaders) for spec in specs if spec.reaches_padding and not kept[n]]
        self.withholds = bool(unpadded)  # on any rank
        self.loses_steps = any(may_lose_a_step(spec, self._no_single) for spec in unpadded)

    def install(self, patches: Patches, loaders: Sequence[Any], specs: Sequence[LoaderSpec]) -> None:
        """Withhold the padding of this rank's loaders."""
        withheld: dict[int, int] = {}  # a loader may be given twice
        for n, (loader, spec) in enumerate(zip(loaders, specs, strict=True)):
            if spec.reaches_padding and not self.kept[n]:
                if id(loader) not in withheld:
                    withheld[id(loader)] = withhold(patches, loader, spec, self._no_single)
                self.first_shortened[n] = withheld[id(loader)]

    def is_shortened(self, loader: int, batch: int) -> bool:
        """Whether this step's batch may differ from the one that Lightning alone would have given."""
        return any(batch >= first for n, first in self.first_shortened.items() if n == loader or not self._separate)


def reasons_to_keep(loaders: Specs, mode: str, script: Requirements) -> list[Reason | None]:
    """Why ``padding="auto"`` leaves each loader's padding, or None. ``mode`` is that of the ``CombinedLoader``."""
    reasons = [_reason_to_keep(specs, script) for specs in loaders]
    if len(loaders) < 2 or mode == "sequential":
        return reasons
    # Each step has a batch from every loader, so the padding stays in all or in none.
    for of_one_rank in zip(*loaders, strict=True):
        alike = len(set(map(_without_seed, of_one_rank))) == 1
        loses = any(spec.reaches_padding and may_lose_a_step(spec, bool(script.no_single)) for spec in of_one_rank)
        if not alike and (loses or mode != "max_size"):
            reasons[0] = Reason(f"CombinedLoader(mode={mode!r}) pairs the batches of loaders of different sizes")
    return [next(filter(None, reasons), None)] * len(loaders)


def _reason_to_keep(specs: Sequence[LoaderSpec], script: Requirements) -> Reason | None:
    if script.equal_batches:
        return script.equal_batches
    for spec in (spec for spec in specs if spec.reaches_padding):
        loses_a_step = may_lose_a_step(spec, bool(script.no_single))
        if spec.size == 1:
            return Reason("a rank would get no batch without it")
        if spec.drop_last:
            return Reason("drop_last asks for full batches")
        if spec.own_loop and loses_a_step:
            return Reason("the loader has an __iter__ of its own")
        if script.equal_steps and loses_a_step:
            return script.equal_steps
        if script.no_single and (spec.batch_size is None or (spec.size == 2 and spec.batch_size > 1)):
            return script.no_single
    return None


def _without_seed(spec: LoaderSpec) -> LoaderSpec:
    return replace(spec, sharding=replace(spec.sharding, seed=None)) if spec.sharding else spec
