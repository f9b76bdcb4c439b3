"""Follow the data of each evaluation pass: agree on the padding before it, count during it, and judge after it."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, TypeVar

from msgspec import Struct, field

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.data import datasets, rules
from lightning_ddp_guard.data.counting import BatchCounter, LoaderCounts
from lightning_ddp_guard.data.loaders import LoaderSpec, describe_loader
from lightning_ddp_guard.data.padding import PaddingMode, PaddingPlan, reasons_to_keep
from lightning_ddp_guard.data.requirements import Reason, Requirements, requirements_of_code
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed
from lightning_ddp_guard.syncing.replicas import ReplicaSample, replicas_differ, sample_replica
from lightning_ddp_guard.syncing.reporter import Reporter

T = TypeVar("T")


@dataclass
class AuditContext:
    """ValSyncCheck's options for one Trainer call, and how its ranks share out the data."""

    trainer: Any
    repairing: bool
    padding: PaddingMode
    reporter: Reporter
    observed: dict[str, Requirements]  # by stage: what the collectives that the script made have shown

    def __post_init__(self) -> None:
        self.loops = Loops(self.trainer)
        self.distributed = is_distributed(self.trainer)
        sampler = getattr(self.trainer.strategy, "distributed_sampler_kwargs", None) or {}
        self._shard = sampler.get("rank")
        self.copies: frozenset[int] = frozenset()  # ranks that are meant to read an earlier rank's data
        if self.distributed and sampler.get("num_replicas", math.inf) < self.trainer.world_size:
            self.copies = self.find_copies(None)

    def find_copies(self, data: Hashable) -> frozenset[int]:
        """The ranks that have both the data-parallel rank and the ``data`` of an earlier one. It is a collective."""
        everyone = exchange("the data-parallel ranks", (self._shard, data))
        firsts = {theirs: rank for rank, theirs in reversed(list(enumerate(everyone)))}
        return frozenset(range(len(everyone))) - set(firsts.values())

    def exchange(self, name: str, mine: T) -> list[T]:
        """Each rank's object, also on one device."""
        return exchange(name, mine) if self.distributed else [mine]

    def sample_replica(self) -> ReplicaSample | None:
        """None where the ranks' models are not meant to be the same."""
        if self.loops.ddp_model is None or not self.distributed or self.loops.averages_models:
            return None
        return sample_replica(self.loops.ddp_model, self.trainer.optimizers)


class History(Struct):
    """What the earlier passes of a Trainer call have shown. The dicts are by loader, and go with the loaders."""

    combined_loader: Callable[[], object] = lambda: None  # a weak reference
    sizes: dict[int, int | None] = field(default_factory=dict)
    sanity_batches: dict[int, int] = field(default_factory=dict)
    compared: bool = False  # whether the ranks have compared their datasets
    requirements_of_code: Requirements | None = None

    def start_over(self, combined_loader: object) -> None:
        self.combined_loader = lambda: None
        if combined_loader is not None:
            self.combined_loader = weakref.ref(combined_loader)
        self.sizes, self.sanity_batches, self.compared = {}, {}, False


class _StartMessage(Struct, frozen=True):
    """What each rank tells the others before a pass."""

    specs: list[LoaderSpec]
    new_loaders: bool
    resuming: bool
    requirements: Requirements
    columns: dict[int, dict[str, datasets.Column]]  # by loader: the first rows of its dataset
    replica: ReplicaSample | None


class DataAudit:
    """One pass's data. Making one is a collective, after which every rank knows the loaders of all."""

    def __init__(self, state: AuditContext, history: History) -> None:
        self._state, self._history = state, history
        self.stage = Stage.TEST if state.trainer.testing else Stage.VALIDATION
        self.sanity = bool(state.trainer.sanity_checking)
        self.passes: list[rules.LoaderPass] = []  # one for each loader, from `conclude`
        self._early: list[Finding] = []  # from `report_start`
        pairs = state.loops.loaders_and_limits()
        self._loaders = [loader for loader, _ in pairs]
        self._specs = [describe_loader(loader, limit) for loader, limit in pairs]
        self._counters = [BatchCounter(spec, self._may_repeat(spec)) for spec in self._specs]
        self._starts = state.exchange(f"the start of {self.stage}", self._start_message())
        if any(start.new_loaders for start in self._starts):
            history.start_over(state.loops.combined_loader)
        self._resuming = any(start.resuming for start in self._starts)
        # Per loader, the spec of each rank. A rank with fewer loaders than the others has nothing in the rest.
        self._everyone = list(zip_longest(*(start.specs for start in self._starts), fillvalue=LoaderSpec(0, 0)))
        # For each rank, whether Lightning would start the pass on it.
        self.ranks_with_batches = [any(spec.limit for spec in start.specs) for start in self._starts]
        # Whether Lightning keeps the logged values of several loaders apart.
        self.separate = len(self._everyone) > 1 and state.loops.mode == "sequential"
        self.padding = self._plan_padding()

    def report_start(self) -> None:
        """Report replicas and datasets that differ between the ranks. This may be a collective."""
        self._early = list(replicas_differ([start.replica for start in self._starts]))
        for n, specs in enumerate(self._everyone):
            if len(specs) > 1 and all(spec.is_sharded for spec in specs) and not self._history.compared:
                column = None
                if any(start.columns.get(n, {}) != self._starts[0].columns.get(n, {}) for start in self._starts):
                    mine = datasets.read_columns(self._loaders[n], datasets.MANY_ROWS)
                    column = datasets.differing_column(self._state.exchange("the datasets", mine))
                self._early += rules.datasets_differ(self._name(n), specs, column)
        self._history.compared = True
        self._state.reporter.findings(self.stage, self._early)

    def install(self, patches: Patches) -> None:
        """Withhold the padding, and count the batches."""
        self.padding.install(patches, self._loaders, self._specs)
        for loader, counter in zip(self._loaders, self._counters, strict=True):
            counter.count_stream(patches, loader, warn=self._state.trainer.is_global_zero)
            if self._state.distributed and not self.sanity:
                counter.count_indices(patches, loader)
        if self._loaders:
            self._state.loops.on_batch(patches, lambda n, batch: self._counters[n].add(batch))

    def common_batches(self) -> list[int]:
        """For each loader, how many batches every rank is sure to have: a stream's length is only a promise."""

        def sure(spec: LoaderSpec) -> int:
            is_unsure = spec.stream or spec.own_loop or self._resuming or self._state.loops.mode != "sequential"
            return 0 if is_unsure else int(min(spec.length or 0, spec.limit)) - 1  # the last may be padding

        return [min(map(sure, specs)) for specs in self._everyone]

    def counts(self) -> list[LoaderCounts]:
        """This rank's, once its batches have ended."""
        return [counter.counts(n in self.padding.first_shortened) for n, counter in enumerate(self._counters)]

    def fingerprint(self) -> Hashable:
        """Equal on ranks that have read the same data, once their batches have ended."""
        return tuple(spec.sharding and spec.sharding.rank for spec in self._specs), tuple(self.counts())

    def expected_counts(self) -> list[list[LoaderCounts]]:
        """Every rank's, for a pass in which not all take part, so that the real ones cannot be exchanged."""
        return [[_expected(spec) for spec in start.specs] for start in self._starts]

    def conclude(self, counts: Sequence[list[LoaderCounts]]) -> None:
        """Put every rank's counts together, remember them for the next pass, and report."""
        state, history = self._state, self._history
        by_loader = list(zip_longest(*counts, fillvalue=LoaderCounts(0, 0)))
        for n, specs in enumerate(self._everyone):
            earlier = history.sizes.get(n), history.sanity_batches.pop(n, 0)
            kept = self.padding.kept[n]
            read = rules.LoaderPass(self._name(n), specs, by_loader[n], state.repairing, kept, *earlier, state.copies)
            self.passes.append(read)
            if self.sanity:
                history.sanity_batches[n] = sum(read.batches)
            elif not self._resuming:
                history.sizes[n] = read.size
        if self.sanity:  # two batches say nothing of the whole
            return
        rows = [{"batches": it.batches, "samples": it.samples, "padding_withheld": it.withheld} for it in self.passes]
        state.reporter.counts(self.stage, rows)
        findings = list(self._early)
        if not self._resuming:  # the rest of an interrupted pass is short on purpose
            findings += [finding for read in self.passes for finding in rules.audit(read)]
        state.reporter.findings(self.stage, findings)

    def active_ranks(self, loader: int | None) -> set[int]:
        """The ranks that had batches of this loader, or for None of any."""
        passes = [read for n, read in enumerate(self.passes) if loader in (n, None)]
        return {rank for read in passes for rank, batches in enumerate(read.batches) if batches}

    def _name(self, n: int) -> str:
        if len(self._everyone) > 1:
            return f"{self.stage} loader {n}"
        return f"the {self.stage} loader"

    def _may_repeat(self, spec: LoaderSpec) -> bool:
        """Whether two ranks or two workers could read the same data, in a way that only checksums would show."""
        return not self.sanity and ((self._state.distributed and not spec.has_standard_split) or spec.workers > 1)

    def _start_message(self) -> _StartMessage:
        state, history, trainer = self._state, self._history, self._state.trainer
        new_loaders = history.combined_loader() is not state.loops.combined_loader
        requirements = state.observed.get(self.stage, Requirements())
        padded = any(spec.reaches_padding for spec in self._specs)
        if padded and state.repairing and state.padding is not PaddingMode.KEEP and not self.sanity:
            if history.requirements_of_code is None:
                module = trainer.lightning_module
                history.requirements_of_code = requirements_of_code(module, trainer.callbacks, self.stage)
            requirements |= history.requirements_of_code
        compare = state.distributed and (new_loaders or not history.compared)
        sharded = [n for n, spec in enumerate(self._specs) if compare and spec.is_sharded]
        columns = {n: datasets.read_columns(self._loaders[n], datasets.FEW_ROWS) for n in sharded}
        replica = None if self.sanity else state.sample_replica()
        return _StartMessage(self._specs, new_loaders, state.loops.resuming, requirements, columns, replica)

    def _plan_padding(self) -> PaddingPlan:
        state, loaders, requirements = self._state, len(self._everyone), Requirements()
        for start in self._starts:
            requirements |= start.requirements
        kept: Sequence[Reason | None] = [None] * loaders
        if not state.repairing:
            kept = [Reason("ValSyncCheck only audits here")] * loaders
        elif self.sanity or state.padding is PaddingMode.KEEP:
            kept = [Reason('you passed padding="keep"')] * loaders
        elif state.padding is PaddingMode.AUTO:
            kept = reasons_to_keep(self._everyone, state.loops.mode, requirements)
        return PaddingPlan(self._everyone, kept, requirements, self.separate)


def _expected(spec: LoaderSpec) -> LoaderCounts:
    if batches := int(min(spec.length or 0, spec.limit)):
        return LoaderCounts(batches, spec.size or 0)
    return LoaderCounts(0, 0)
