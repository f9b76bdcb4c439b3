"""Follow the data of each evaluation pass: agree on the padding before it, count during it, and judge after it."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import intercept
from lightning_ddp_guard.compat.torch import data as eval_data
from lightning_ddp_guard.evaluation import data_rules, datasets, padding
from lightning_ddp_guard.evaluation.context import Context
from lightning_ddp_guard.evaluation.data_rules import LoaderPass
from lightning_ddp_guard.evaluation.loaders import Promise, Reading, Tally, dataset_sources, read_promise
from lightning_ddp_guard.evaluation.needs import Need, Needs, needs_of_code
from lightning_ddp_guard.evaluation.training_rules import Replica, replicas_differ
from lightning_ddp_guard.records.findings import Finding


@dataclass
class History:
    """What earlier passes over the present loaders have shown."""

    loaders: Callable[[], object] = lambda: None
    extents: dict[int, int | None] = field(default_factory=dict)
    sanity_batches: dict[int, int] = field(default_factory=dict)
    compared: bool = False  # whether the ranks have compared their datasets
    needs_of_code: Needs | None = None

    def start_over(self, loaders: object) -> None:
        self.loaders = weakref.ref(loaders) if loaders is not None else lambda: None
        self.extents, self.sanity_batches, self.compared = {}, {}, False


@dataclass(frozen=True)
class _Opening:
    promises: list[Promise]
    fresh: bool  # the loaders are new since the last pass
    resuming: bool
    needs: Needs
    columns: list[dict[str, datasets.Column]]
    replica: Replica | None


class DataAudit:
    """One pass's data. Making one is a collective."""

    def __init__(self, context: Context, history: History, stage: str) -> None:
        self._context, self._history, self._stage = context, history, stage
        self._sanity = bool(context.trainer.sanity_checking)
        combined = context.loops.combined_loader
        self._loaders: list[Any] = list(combined.flattened) if combined is not None else []
        self._promises = [read_promise(*pair) for pair in zip(self._loaders, self._limits(), strict=True)]
        self._tallies = [Tally(promise, self._may_repeat(promise)) for promise in self._promises]
        self._taken: dict[int, Callable[[], int | None]] = {}
        self._first_shortened: dict[int, int] = {}
        self._openings = context.exchange(f"the start of {stage}", self._opening(combined))
        if any(opening.fresh for opening in self._openings):
            history.start_over(combined)
        self._needs = Needs()
        for opening in self._openings:
            self._needs |= opening.needs
        # Per loader, one promise for each rank. A rank with fewer loaders than the others has nothing in the rest.
        self._everyone = [
            [opening.promises[n] if n < len(opening.promises) else Promise(0, 0) for opening in self._openings]
            for n in range(max(len(opening.promises) for opening in self._openings))
        ]
        self._kept = self._decide_padding()

    @property
    def ranks_with_batches(self) -> list[bool]:
        """For each rank, whether Lightning would start the pass on it."""
        return [any(promise.limit for promise in opening.promises) for opening in self._openings]

    @property
    def separate(self) -> bool:
        """Whether Lightning keeps the logged values of several loaders apart."""
        return len(self._everyone) > 1 and self._context.loops.mode == "sequential"

    @property
    def withholds(self) -> bool:
        return bool(self._unpadded())

    @property
    def loses_steps(self) -> bool:
        return any(padding.may_lose_a_step(promise, self._needs) for promise in self._unpadded())

    def _unpadded(self) -> list[Promise]:
        pairs = zip(self._everyone, self._kept, strict=True)
        return [promise for promises, kept in pairs for promise in promises if promise.reaches_padding and not kept]

    @property
    def shortens_here(self) -> bool:
        return bool(self._first_shortened)

    def is_shortened(self, loader: int, batch: int) -> bool:
        firsts = [first for n, first in self._first_shortened.items() if n == loader or not self.separate]
        return any(batch >= first for first in firsts)

    def install(self, patches: Patches) -> None:
        withheld: dict[int, int] = {}  # a loader may be given twice
        for n, (loader, promise) in enumerate(zip(self._loaders, self._promises, strict=True)):
            if promise.reaches_padding and not self._kept[n]:
                if id(loader) not in withheld:
                    withheld[id(loader)] = padding.withhold(patches, loader, promise, bool(self._needs.no_single))
                self._first_shortened[n] = withheld[id(loader)]
            if promise.stream and promise.drop_last and not promise.workers and type(loader) is DataLoader:
                self._taken[n] = eval_data.count_stream_items(patches, loader.dataset)
        if not self._loaders:
            return
        parts, tallies = self._context.loops.parts_of_batch(), self._tallies

        def count(proceed: Callable[[], Any]) -> Any:
            fetched = proceed()
            for n, batch in parts(fetched):
                if batch is not None:
                    tallies[n].add(batch)
            return fetched

        intercept(patches, self._context.loops.combined_loader, "__next__", count)

    def readings(self) -> list[Reading]:
        """This rank's, once its batches have ended."""
        return [
            tally.reading(n in self._first_shortened, self._taken[n]() if n in self._taken else None)
            for n, tally in enumerate(self._tallies)
        ]

    def promised_readings(self) -> list[list[Reading]]:
        """Every rank's, for a pass in which not all take part, so that the real ones cannot be exchanged."""
        return [
            [
                Reading(batches := int(min(p.length or 0, p.limit)), (p.size or 0) if batches else 0)
                for p in each.promises
            ]
            for each in self._openings
        ]

    def conclude(self, readings: Sequence[list[Reading]]) -> list[LoaderPass]:
        """Put every rank's readings together, and remember them for the next pass."""
        history, passes, repairing = self._history, [], self._context.repairing
        dealing = getattr(self._context.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        model_parallel = dealing.get("num_replicas", len(readings)) < len(readings)
        for n, promises in enumerate(self._everyone):
            of_ranks = [mine[n] if n < len(mine) else Reading(0, 0) for mine in readings]
            before, used = history.extents.get(n), history.sanity_batches.pop(n, 0)
            read = LoaderPass(self._name(n), promises, of_ranks, repairing, self._kept[n], before, used, model_parallel)
            if self._sanity:
                history.sanity_batches[n] = sum(read.batches)
            elif not self._resuming:
                history.extents[n] = read.extent
            passes.append(read)
        return passes

    def findings_at_start(self) -> list[Finding]:
        """This may be a collective."""
        findings = list(replicas_differ([opening.replica for opening in self._openings]))
        for n, promises in enumerate(self._everyone):
            if len(promises) > 1 and all(map(_is_dealt, promises)) and not self._history.compared:
                glances = [opening.columns[n] for opening in self._openings]
                column = None
                if any(glance != glances[0] for glance in glances):
                    mine = datasets.read_columns(dataset_sources(self._loaders[n]), datasets.CLOSE_LOOK)
                    column = datasets.differing_column(self._context.exchange("the datasets", mine))
                findings += filter(None, [data_rules.datasets_differ(self._name(n), promises, column)])
        self._history.compared = True
        return findings

    def findings(self, passes: Sequence[LoaderPass]) -> Iterator[Finding]:
        if not self._resuming:  # the rest of an interrupted pass is short on purpose
            for read in passes:
                yield from data_rules.audit(read)

    @property
    def _resuming(self) -> bool:
        return any(opening.resuming for opening in self._openings)

    def _name(self, n: int) -> str:
        return f"{self._stage} loader {n}" if len(self._everyone) > 1 else f"the {self._stage} loader"

    def _limits(self) -> list[float]:
        loops = self._context.loops
        if not self._loaders:
            return []
        if loops.mode == "sequential":
            return loops.limits
        return [(min if loops.mode == "min_size" else max)(loops.limits)] * len(self._loaders)

    def _may_repeat(self, promise: Promise) -> bool:
        by_ranks = self._context.distributed and not (_is_dealt(promise) and promise.deal and promise.deal.standard)
        return not self._sanity and (by_ranks or promise.workers > 1)

    def _opening(self, combined: object) -> _Opening:
        context, history, trainer = self._context, self._history, self._context.trainer
        fresh = history.loaders() is not combined
        needs = context.needs_seen.get(self._stage, Needs())
        padded = any(promise.reaches_padding for promise in self._promises)
        if padded and context.repairing and context.padding != "keep" and not self._sanity:
            if history.needs_of_code is None:
                history.needs_of_code = needs_of_code(trainer.lightning_module, trainer.callbacks, self._stage)
            needs |= history.needs_of_code
        compare = context.distributed and (fresh or not history.compared)
        columns = [
            datasets.read_columns(dataset_sources(loader), datasets.GLANCE) if compare and _is_dealt(promise) else {}
            for loader, promise in zip(self._loaders, self._promises, strict=True)
        ]
        replica = None if self._sanity else context.replica()
        return _Opening(self._promises, fresh, context.loops.resuming, needs, columns, replica)

    def _decide_padding(self) -> list[Need | None]:
        context, count = self._context, len(self._everyone)
        if not context.repairing:
            return [Need("ValSyncCheck only audits here")] * count
        if self._sanity or context.padding == "keep":
            return [Need('you passed padding="keep"')] * count
        if context.padding == "drop":
            return [None] * count
        if count > 1 and not self.separate:
            return [padding.reason_to_keep_together(self._everyone, context.loops.mode, self._needs)] * count
        return [padding.reason_to_keep(promises, self._needs) for promises in self._everyone]


def _is_dealt(promise: Promise) -> bool:
    return promise.deal is not None and promise.deal.replicas > 1
