"""Follow the data of each evaluation pass: compare the loaders before it, count during it, and judge after it."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, field
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.lightning.evaluation import Loops
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.data import count_stream_items
from lightning_ddp_guard.data import rules
from lightning_ddp_guard.data.checksums import ChecksumSample, batch_size, copies_among
from lightning_ddp_guard.data.datasets import compare_datasets
from lightning_ddp_guard.data.loaders import LoaderSpec, describe_loader, index_sampler, shard_of
from lightning_ddp_guard.data.padding import Outcome, PaddingMode, PaddingPlan
from lightning_ddp_guard.data.rules import LoaderCounts
from lightning_ddp_guard.loop import Order, Proceed, Scope, Subscriber
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed
from lightning_ddp_guard.syncing.replicas import ReplicaSample, replicas_differ, sample_replica
from lightning_ddp_guard.syncing.reporter import Reporter

if TYPE_CHECKING:
    import lightning.pytorch as pl

T = TypeVar("T")

_MOST_BATCHES, _MOST_CHECKSUMS = 64, 256  # bounds of the sample in which duplicates are sought


def find_copies(trainer: "pl.Trainer", data: Hashable = None) -> dict[int, int]:
    """The ranks that have both the data-parallel rank and the ``data`` of an earlier one, each with the first.

    It is a collective where several ranks have one data-parallel rank.
    """
    shard, shards = shard_of(trainer)
    if not is_distributed(trainer) or shards >= trainer.world_size:
        return {}
    return copies_among(exchange("the data-parallel ranks", (shard, data)))


@dataclass
class AuditContext:
    """ValSyncCheck's options for one Trainer call, and how its ranks share out the data."""

    trainer: "pl.Trainer"
    repairing: bool
    padding: PaddingMode
    reporter: Reporter

    def __post_init__(self) -> None:
        self.loops = Loops(self.trainer)
        self.distributed = is_distributed(self.trainer)
        self.copies = find_copies(self.trainer)  # ranks that are meant to read an earlier rank's data

    def exchange(self, name: str, mine: T) -> list[T]:
        """Each rank's object, also on one device."""
        return exchange(name, mine) if self.distributed else [mine]

    def sample_replica(self) -> ReplicaSample | None:
        """None where the ranks' models are not meant to be the same."""
        is_replicated = self.loops.ddp_model is not None
        if self.trainer.state.fn != "fit":  # the model is not wrapped then, and Lightning broadcasts it
            is_replicated = kind_of(type(self.trainer.strategy)) is StrategyKind.DDP
        if not is_replicated or not self.distributed or self.loops.averages_models:
            return None
        return sample_replica(self.trainer)


class PassHistory(Struct):
    """What the earlier passes of a Trainer call have shown. The dicts are by loader, and go with the loaders."""

    combined_loader: Callable[[], object] = lambda: None  # a weak reference
    sizes: dict[int, int | None] = field(default_factory=dict)
    sanity_batches: dict[int, int] = field(default_factory=dict)

    def start_over(self, combined_loader: object) -> None:
        self.combined_loader = lambda: None
        if combined_loader is not None:
            self.combined_loader = weakref.ref(combined_loader)
        self.sizes, self.sanity_batches = {}, {}


class _StartMessage(Struct, frozen=True):
    """What each rank tells the others before a pass."""

    specs: list[LoaderSpec]
    new_loaders: bool
    resuming: bool
    replica: ReplicaSample | None


class EvaluationAudit(Subscriber):
    """Audits the data of one evaluation pass, and withholds its padding.

    Making one is a collective, after which every rank knows the loaders of all. It reports at once if their replicas
    or their datasets differ.
    """

    order = Order.EVALUATION

    def __init__(self, state: AuditContext, history: PassHistory) -> None:
        self._state, self._history = state, history
        self.stage = Stage.TEST if state.trainer.testing else Stage.VALIDATION
        self.sanity = bool(state.trainer.sanity_checking)
        self.passes: list[rules.LoaderPass] = []  # one for each loader, from `conclude`
        pairs = state.loops.loaders_and_limits()
        self._loaders = [loader for loader, _ in pairs]
        self._specs = [describe_loader(loader, limit) for loader, limit in pairs]
        self._counters = [BatchCounter(spec, self._may_repeat(spec)) for spec in self._specs]
        new_loaders = history.combined_loader() is not state.loops.combined_loader
        replica = None if self.sanity else state.sample_replica()
        mine = _StartMessage(self._specs, new_loaders, state.loops.resuming, replica)
        self._starts = state.exchange(f"the start of {self.stage}", mine)
        self._resuming = any(start.resuming for start in self._starts)
        # Per loader, the spec of each rank. A rank with fewer loaders than the others has nothing in the rest.
        self._everyone = list(zip_longest(*(start.specs for start in self._starts), fillvalue=LoaderSpec(0, 0)))
        # For each rank, whether Lightning would start the pass on it.
        self.ranks_with_batches = [any(spec.limit for spec in start.specs) for start in self._starts]
        # Whether Lightning keeps the logged values of several loaders apart.
        self.separate = len(self._everyone) > 1 and state.loops.mode == "sequential"
        self.padding = PaddingPlan(self._loaders, self._specs, state.loops.mode)
        self.doubts: list[Finding] = []  # on padding that the script may yet deal with, from `conclude`
        self._inner: tuple[int, int] | None = None
        self.replicas = [start.replica for start in self._starts]  # before the hooks that start the pass
        self._early = list(replicas_differ(self.replicas)) if state.loops.ddp_model is not None else []
        if any(start.new_loaders for start in self._starts):
            history.start_over(state.loops.combined_loader)
            if state.distributed:
                self._early += compare_datasets(self.stage, self._loaders, [start.specs for start in self._starts])
        state.reporter.findings(self.stage, self._early)

    def follow(self, scope: Scope) -> None:
        """Withhold or watch the padding, and count the batches."""
        state = self._state
        if self.sanity:
            pass  # its numbers are thrown away
        elif not state.repairing:
            self.padding.watch(scope.patches, "ValSyncCheck only audits here")
        elif state.padding is PaddingMode.DROP:
            self.padding.drop(scope.patches)
        else:
            self.padding.watch(scope.patches, 'you passed padding="keep"' * (state.padding is PaddingMode.KEEP))
        if state.distributed and any(spec.stream for spec in self._specs):
            scope.patches.wrap(DistributedSampler, "__iter__", self._note_sampler)
        for loader, counter in zip(self._loaders, self._counters, strict=True):
            counter.count_stream(scope.patches, loader, warn=self._state.trainer.is_global_zero)
            if self._state.distributed and not self.sanity:
                counter.count_indices(scope.patches, loader)
        scope.subscribe(self)

    def next_batch(self, proceed: Proceed, owner: Any) -> Any:
        """Each batch is counted as it is fetched, before it is moved to a device."""
        fetched, loops = proceed(), self._state.loops
        if owner is loops.combined_loader:
            for loader, batch in loops.parts_of(fetched):
                if batch is not None:
                    self._counters[loader].add(batch, self._inner)
            self._inner = None
        return fetched

    def _note_sampler(self, wrapped: Proceed, sampler: Any, args: Any, kwargs: Any) -> Any:
        """A sampler that starts while a loader is read, and is no loader's own, sits in an iterable of the script's."""
        with tolerating(AttributeError, TypeError, when="looking into a DistributedSampler"):
            repeats = sampler.total_size - len(sampler.dataset)
            if repeats > 0 and not any(sampler is index_sampler(loader) for loader in self._loaders):
                self._inner = repeats, len(sampler.dataset)
        return wrapped(*args, **kwargs)

    @property
    def has_own_split(self) -> bool:
        """Whether a sampler of the script's own splits some dataset, and may pad it."""
        return any(not spec.stream and not spec.has_standard_split for spec in self._specs)

    def specs_of(self, loader: int) -> Sequence[LoaderSpec]:
        """Each rank's."""
        return self._everyone[loader]

    def common_batches(self) -> list[int]:
        """For each loader, how many batches every rank is sure to have: a stream's length is only a promise."""

        def sure(spec: LoaderSpec) -> int:
            is_unsure = spec.stream or spec.own_loop or self._resuming or self._state.loops.mode != "sequential"
            return 0 if is_unsure else int(min(spec.length or 0, spec.limit)) - 1  # the last may be padding

        return [min(map(sure, specs)) for specs in self._everyone]

    def counts(self) -> list[LoaderCounts]:
        """This rank's, once its batches have ended."""
        return [counter.counts(self.padding.outcomes.get(n, Outcome())) for n, counter in enumerate(self._counters)]

    def fingerprint(self) -> Hashable:
        """Equal on ranks that have read the same data, once their batches have ended."""
        counts = tuple((each.batches, each.samples, each.checksums) for each in self.counts())
        return tuple(spec.sharding and spec.sharding.rank for spec in self._specs), counts

    def expected_counts(self) -> list[list[LoaderCounts]]:
        """Every rank's, for a pass in which not all take part, so that the real ones cannot be exchanged."""

        def expected(spec: LoaderSpec) -> LoaderCounts:
            batches = int(min(spec.length or 0, spec.limit))
            return LoaderCounts(batches, (spec.size or 0) if batches else 0)

        return [list(map(expected, start.specs)) for start in self._starts]

    def conclude(self, counts: Sequence[list[LoaderCounts]], has_kept: bool = False) -> None:
        """Put every rank's counts together, remember them for the next pass, and report."""
        state, history = self._state, self._history
        by_loader = list(zip_longest(*counts, fillvalue=LoaderCounts(0, 0)))
        for n, specs in enumerate(self._everyone):
            earlier = history.sizes.get(n), history.sanity_batches.pop(n, 0)
            name = rules.name_loader(self.stage, n, len(self._everyone))
            read = rules.LoaderPass(name, specs, by_loader[n], state.repairing, *earlier, state.copies, has_kept)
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
        self.doubts = [finding for finding in findings if not finding.certain]
        state.reporter.findings(self.stage, [finding for finding in findings if finding.certain])

    def active_ranks(self, loader: int | None) -> set[int]:
        """The ranks that had batches of this loader, or for None of any."""
        passes = [read for n, read in enumerate(self.passes) if loader in (n, None)]
        return {rank for read in passes for rank, batches in enumerate(read.batches) if batches}

    def _may_repeat(self, spec: LoaderSpec) -> bool:
        """Whether two ranks or two workers could read the same data, in a way that only checksums would show."""
        return not self.sanity and ((self._state.distributed and not spec.has_standard_split) or spec.workers > 1)


class BatchCounter:
    """Counts one loader's batches as they go by. ``seek_duplicates`` also takes checksums of the first few."""

    def __init__(self, spec: LoaderSpec, seek_duplicates: bool) -> None:
        self._spec = spec
        self._batches, self._samples, self._counted = 0, 0, True
        self._sample = ChecksumSample(spec.workers, _MOST_BATCHES if seek_duplicates else 0, _MOST_CHECKSUMS)
        self._taken: Callable[[], int | None] = lambda: None  # the samples that the loader took from its stream
        self._index_counts: list[int] = []  # for each batch
        self._inner: tuple[int, int] | None = None

    def count_stream(self, patches: Patches, loader: Any, *, warn: bool) -> None:
        """Also count what ``drop_last`` drops from a stream, if the loader reads it in this process."""
        if self._spec.stream and self._spec.drop_last and not self._spec.workers and type(loader) is DataLoader:
            self._taken = count_stream_items(patches, loader.dataset, warn=warn)

    def count_indices(self, patches: Patches, loader: Any) -> None:
        """Also count the indices from a sampler that splits in its own way. Its ``len`` may count batches."""
        spec = self._spec
        if spec.dataset_size is None or spec.batch_size is not None or spec.own_loop or spec.has_standard_split:
            return
        is_batcher = loader.batch_sampler is not None
        sampler = loader.batch_sampler if is_batcher else loader.sampler

        def size(item: Any) -> int:
            if isinstance(item, slice):
                return len(range(spec.dataset_size or 0)[item])
            is_array = getattr(item, "ndim", 0) > 0
            if isinstance(item, list | range) or is_array or (is_batcher and isinstance(item, Sized)):
                return len(item)
            return 1

        def counted(items: Iterator[Any]) -> Iterator[Any]:
            """A ``__len__`` may run through the sampler too, so each run has a count of its own."""
            counts: list[int] = []
            for item in items:
                counts.append(size(item))
                if len(counts) >= len(self._index_counts):
                    self._index_counts = counts
                yield item

        if type(sampler) in (list, tuple):
            self._index_counts = list(map(size, sampler))
        elif inspect.isfunction(getattr(type(sampler), "__iter__", None)):
            patches.intercept(sampler, "__iter__", lambda proceed: counted(proceed()))

    def add(self, batch: Any, inner: tuple[int, int] | None = None) -> None:
        """``inner`` is the padding of a sampler that has started inside the loader since the last batch."""
        full, self._inner = self._spec.batch_size, self._inner or inner
        if self._spec.stream or full is None:  # otherwise the sampler tells the size of each batch
            size = batch_size(batch)
            if not self._batches:
                self._counted = size is not None and size == full
            if size is None or (full and size > full):
                size = full or 1
            self._samples += size
        self._sample.add(batch)
        self._batches += 1

    def counts(self, padding: Outcome) -> LoaderCounts:
        """The result, once the batches have ended."""
        spec, samples, dropped = self._spec, self._samples, None
        if not spec.stream and spec.batch_size is not None:
            samples = self._batches * spec.batch_size
            if spec.size is not None:
                samples = min(samples, spec.size)
        if padding.is_withheld and spec.size is not None:
            samples = spec.size - 1
        if spec.batch_size and (taken := self._taken()) is not None:
            dropped = taken % spec.batch_size
        indices = None
        if sizes := self._index_counts[: self._batches]:
            indices = sum(sizes), max(sizes)
        batches, checksums = self._batches - padding.has_lost_step, self._sample.checksums
        return LoaderCounts(batches, samples, checksums, dropped, self._counted, indices, padding, self._inner)
