"""The findings on the data of both kinds of loop: pure functions of every rank's specs, counts and checksums.

Each rule yields at most one finding. To add one on evaluation, write its function and list it in ``audit``.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct

from lightning_ddp_guard.data.checksums import Checksums, duplicate_ranks, overlapping
from lightning_ddp_guard.data.loaders import LoaderSpec
from lightning_ddp_guard.data.padding import Outcome
from lightning_ddp_guard.records import Finding, Stage, align, group_by, name_ranks

_MOST_ROWS = 8


class LoaderCounts(Struct, frozen=True):
    """What one loader gave one rank."""

    batches: int
    samples: int
    checksums: Checksums = ()
    dropped: int | None = None  # by a stream's drop_last, where they could be counted
    counted: bool = True  # false if `samples` is a guess from the shapes of the batches
    indices: tuple[int, int] | None = None  # that a sampler of the user's own gave: in all, and in the largest batch
    padding: Outcome = Outcome()
    inner: tuple[int, int] | None = None  # the repeats and the samples of a sampler inside the script's own iterable


@dataclass
class LoaderPass:
    """One pass over one loader. The sequences have one item per rank."""

    name: str  # "the validation loader", "test loader 1"
    specs: Sequence[LoaderSpec]
    counts: Sequence[LoaderCounts]
    repairing: bool = False
    size_before: int | None = None  # the `size` of the pass before
    sanity_batches: int = 0  # taken by a sanity check since the loader was made
    copies: Collection[int] = ()  # ranks that are meant to read the same data as an earlier one
    has_kept: bool = False  # whether the steps kept something or made a collective, on some rank

    def __post_init__(self) -> None:
        self.ranks = list(zip(self.specs, self.counts, strict=True))
        self.batches = [counts.batches for counts in self.counts]
        self.samples = [counts.samples for counts in self.counts]
        self.counted = [rank for rank in range(len(self.counts)) if rank not in self.copies]
        self.total = sum(self.samples[rank] for rank in self.counted)
        self.withheld = sum(self.counts[rank].padding.is_withheld for rank in self.counted)
        # The ranks that have scored a repeat.
        self.repeating = [
            rank
            for rank, (spec, counts) in enumerate(self.ranks)
            if spec.reaches_padding and not counts.padding.is_withheld
        ]
        at_limit = any(spec.length is None and counts.batches >= spec.limit for spec, counts in self.ranks)
        self.limited = at_limit or any(spec.limited for spec in self.specs)  # by limit_*_batches, on some rank

    @property
    def size(self) -> int | None:
        """In samples, whatever became of the padding."""
        if self.limited:
            return None
        stated = {rank: spec.size for rank, spec in enumerate(self.specs) if spec.size is not None and not spec.stream}
        return sum(stated.get(rank, self.samples[rank]) for rank in self.counted)

    @cached_property
    def duplicates(self) -> list[tuple[int, int]]:
        return duplicate_ranks(self.specs, [counts.checksums for counts in self.counts], self.copies)

    @property
    def is_split(self) -> bool:
        """Whether several ranks had data, and not the same."""
        counts = [self.counts[rank] for rank in self.counted if self.batches[rank]]
        is_repeated = any(one != other for one, other in self.duplicates)
        return len(counts) > 1 and not is_repeated and (self.specs[0].is_sharded or len(set(counts)) > 1)

    def stock_batches(self, rank: int) -> int:
        """The rank's batches, had the padding stayed."""
        if self.counts[rank].padding.is_withheld:
            return self.specs[rank].length or 0
        return self.batches[rank]


def name_loader(stage: Stage, index: int, count: int) -> str:
    """What a finding calls one of the ``count`` loaders of a stage."""
    kind = "training" if stage == Stage.TRAIN else stage
    return f"{kind} loader {index}" if count > 1 else f"the {kind} loader"


def audit(read: LoaderPass) -> Iterator[Finding]:
    """All findings on a pass."""
    on_repeats = same_data, padding_stayed, own_padding
    for rule in (uneven_batches, *on_repeats, dropped_samples, pass_changed, shorter_than_promised):
        yield from rule(read)


def _table(read: LoaderPass) -> str:
    """Batches and samples per rank; ranks with the same counts share a row."""
    groups = group_by(range(len(read.counts)), lambda rank: (read.batches[rank], read.samples[rank]))
    rows = [(name_ranks(ranks), f"{batches:7}", f"{samples:7}") for (batches, samples), ranks in groups.items()]
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: -int(row[1]))
        rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [("...", "", "")]
    total = ("all", f"{sum(read.batches[rank] for rank in read.counted):7}", f"{read.total:7}")
    return "\n".join(align([("", "batches", "samples"), *rows, total]))


def uneven_batches(read: LoaderPass) -> Iterator[Finding]:
    """The user's shards gave the ranks different numbers of batches."""
    counts = [read.stock_batches(rank) for rank in range(len(read.counts))]
    least, most = min(counts), max(counts)
    if least == most:
        return
    ranks = tuple(rank for rank, count in enumerate(counts) if count == least)
    few = {0: "no batches", 1: "1 batch"}.get(least, f"{least} batches")
    summary = f"In {read.name}, {name_ranks(ranks)} had {few} and rank {counts.index(most)} had {most}."
    fix = {
        True: "Logged values and torchmetrics count every sample once. A collective of your own in the step would "
        "still stop the job: use gather_all() at the epoch's end.",
        False: "Synced means are wrong and a collective in the step hangs. Give the ranks equal shards, or use "
        "GuardedDDP with ValSyncCheck(repair=True).",
    }
    yield Finding("uneven-batches", summary, fix[read.repairing], _table(read), read.repairing, ranks=ranks)


def padding_stayed(read: LoaderPass) -> Iterator[Finding]:
    """The sampler's repeats were scored."""
    sharding, outcomes = read.specs[0].sharding, [read.counts[rank].padding for rank in read.repeating]
    if not sharding or not outcomes:
        return
    reason = outcomes[0].reason or outcomes[0].trace or "the step that scored it could not be told from the others"
    fix = "GuardedDDP with ValSyncCheck(repair=True) withholds them."
    if read.repairing:
        fix = 'If the script can do without equal batches, pass padding="drop". gather_all() leaves them out by itself.'
    repeats = len(set(read.repeating) - set(read.copies))
    is_certain = all(outcome.reason and not outcome.trace for outcome in outcomes)
    yield _padding_finding(read, repeats, sharding.size, reason, fix, is_certain)


def own_padding(read: LoaderPass) -> Iterator[Finding]:
    """A sampler that splits in its own way, or sits in a wrapper, gave the ranks a few more indices than there are."""
    first, ranks = read.specs[0], [read.ranks[rank] for rank in read.counted]
    reason = "the loader or its sampler is of a kind that ValSyncCheck leaves alone"
    fix = (
        "Split without repeats, as indices[rank::world_size] does: with ValSyncCheck(repair=True) and GuardedDDP "
        "the ranks need not be even."
    )
    if read.limited or len(ranks) < 2 or (first.sharding and first.sharding.standard):
        return
    if all(counts.indices for _, counts in ranks) and len({spec.dataset_size for spec, _ in ranks}) == 1:
        size, given = first.dataset_size or 0, [counts.indices or (0, 0) for _, counts in ranks]
        if max(indices for indices, _ in given) >= size:  # each rank may hold a shard of its own
            return
    elif first.sharding:
        size, given = first.sharding.size, [(spec.size or 0, 1) for spec, _ in ranks]
    else:
        if inner := read.counts[0].inner:
            yield _padding_finding(read, *inner, reason, fix, False)
        return
    repeats = sum(indices for indices, _ in given) - size
    if 0 < repeats < len(ranks) * max(largest for _, largest in given):  # any more is no padding
        yield _padding_finding(read, repeats, size, reason, fix, not read.has_kept)


def _padding_finding(read: LoaderPass, repeats: int, size: int, reason: str, fix: str, is_certain: bool) -> Finding:
    summary = f"The sampler of {read.name} repeats {repeats} of {size} samples to make the ranks even."
    harm = "Those samples count twice" + ("." if is_certain else ", unless the script cuts them off.")
    return Finding(
        "duplicate-samples", f"{summary} The padding stayed because {reason}.", f"{harm} {fix}", certain=is_certain
    )


def same_data(read: LoaderPass) -> Iterator[Finding]:
    """Two ranks, or two workers of one rank, read the same data."""
    if read.duplicates:
        who, how, ranks = _name_readers(read.duplicates, read.specs)
        summary = f"In {read.name}, {who} read the same data: {read.total} samples were scored, counting repeats."
        yield Finding("duplicate-samples", summary, f"Sums and counts come out too large. {how}", ranks=ranks)


def same_training_data(
    specs: Sequence[LoaderSpec], checksums: Sequence[Checksums], copies: Collection[int]
) -> Iterator[Finding]:
    """Two ranks, or two workers of one rank, train on the same samples."""
    shuffled = "If the ranks shuffle a list before they split it, they must do so with one seed."
    if pairs := duplicate_ranks(specs, checksums, copies):
        who, how, ranks = _name_readers(pairs, specs)
        fix = f"Those samples count more than once in each epoch. {how} {shuffled}"
        yield Finding("duplicate-samples", f"In training, {who} read the same data.", fix, ranks=ranks)
    elif sharing := overlapping({rank: sum(each, ()) for rank, each in enumerate(checksums) if rank not in copies}):
        summary = f"In training, {name_ranks(sharing)} read some of the same samples."
        fix = f"Those count more than once in each epoch, and others may never. {shuffled}"
        yield Finding("duplicate-samples", summary, fix, ranks=tuple(sharing))


def _name_readers(pairs: Sequence[tuple[int, int]], specs: Sequence[LoaderSpec]) -> tuple[str, str, tuple[int, ...]]:
    """Who read the same data, how to split it between them, and their ranks."""
    ranks = sorted({rank for one, other in pairs if one != other for rank in (one, other)})
    with_workers = sorted({one for one, other in pairs if one == other})
    who, split_by = name_ranks(ranks), "rank (trainer.global_rank)"
    if with_workers:
        workers = f"the {specs[with_workers[0]].workers} DataLoader workers"
        by_worker = "worker (get_worker_info())"
        if ranks:
            who, split_by = f"{who}, and {workers} of each,", f"{split_by} and by {by_worker}"
        else:
            who, split_by = workers, by_worker
    fix = "Leave use_distributed_sampler=True, or give each rank a DistributedSampler with its own rank."
    if specs[0].stream:
        fix = f"Lightning does not shard a stream: split it by {split_by}."
    return who, fix, tuple(ranks or with_workers)


def dropped_samples(read: LoaderPass) -> Iterator[Finding]:
    """A ``drop_last`` left samples out."""
    if read.limited or not (any(read.batches) or any(spec.size for spec in read.specs)):
        return
    first, (dropped, source) = read.specs[0], _dropped(read)
    if dropped is None:
        amount = f"can leave up to {len(read.specs) * max(first.workers, 1) * ((first.batch_size or 1) - 1)} samples"
    else:
        amount = f"left {dropped} of {read.total + dropped} samples"
    if dropped != 0:
        fix = f"Pass drop_last=False to the {source}: with ValSyncCheck the ranks need not be even."
        yield Finding("dropped-samples", f"drop_last of the {source} {amount} of {read.name} unscored.", fix)


def _dropped(read: LoaderPass) -> tuple[int | None, str]:
    """How many samples were dropped, or None if some may have been; and by what."""
    first, sharding = read.specs[0], read.specs[0].sharding
    if first.whole is not None:
        return max(first.whole - read.total, 0), "dataset"
    by_loader = by_sampler = 0
    if not first.stream:
        by_loader = sum(_dropped_indices(read.specs[rank], read.samples[rank]) for rank in read.counted)
    elif first.drop_last and first.batch_size != 1 and first.size != read.total:
        for spec, counts in (read.ranks[rank] for rank in read.counted):
            if counts.batches == spec.length:  # Lightning asks for no more
                by_loader += spec.remainder
            elif counts.dropped is None:
                return None, "loader"
            else:
                by_loader += counts.dropped
    if sharding and sharding.standard:
        by_sampler = max(sharding.size - sharding.per_rank * sharding.replicas, 0)
    return by_loader + by_sampler, "loader" if by_loader else "sampler"


def _dropped_indices(spec: LoaderSpec, samples: int) -> int:
    if not spec.drop_last or spec.size is None:
        return 0
    padding = spec.sharding is not None and spec.sharding.padded
    return max(spec.size - samples - padding, 0)


def pass_changed(read: LoaderPass) -> Iterator[Finding]:
    """The pass was empty, or unlike the one before."""
    name, used = read.name, read.sanity_batches
    fix = "Return a DataLoader or another object whose __iter__ starts afresh, not a generator or an iterator."
    if not any(read.batches) and any(spec.length != 0 for spec in read.specs):
        summary = f"A pass over {name} was empty. Values logged by an earlier pass stay in place as if they were new."
        yield Finding("pass-changed", summary, fix)
    elif read.specs[0].one_shot and used and not read.limited:
        summary = f"The sanity check used up {used} batches of {name}, and this pass went without them."
        yield Finding("pass-changed", summary, fix)
    elif None not in (read.size_before, read.size) and read.size_before != read.size:
        summary = f"A pass over {name} had {read.size} samples, and the one before had {read.size_before}."
        yield Finding("pass-changed", summary, f"The two are not comparable. {fix}", _table(read))


def shorter_than_promised(read: LoaderPass) -> Iterator[Finding]:
    """Some rank's loader gave less than its ``len()``."""
    for rank, (spec, counts) in enumerate(read.ranks):
        if spec.length is None or spec.drop_last or not any(read.batches):
            continue
        # Each worker ends on a short batch, so there are more batches than len() says, and Lightning stops there.
        cut_off = spec.stream and spec.workers > 1 and counts.counted and not spec.limited
        if read.stock_batches(rank) < (expected := min(spec.length, spec.limit)):
            gave = f"{counts.batches} batches where len() promised {expected}"
        elif cut_off and counts.samples < (spec.size or 0):
            gave = f"{counts.samples} samples where len() promised {spec.size}"
        else:
            continue
        fix = (
            "Either data is missing or __len__ is wrong. A stream's __len__ must count this rank's samples, and each "
            "worker's last batch may be short; it is safest to define none."
        )
        yield Finding("pass-changed", f"On rank {rank}, {read.name} gave {gave}.", fix, _table(read), ranks=(rank,))
        return


def datasets_differ(
    stage: Stage, name: str, specs: Sequence[LoaderSpec], column: tuple[str, list[int]] | None
) -> Iterator[Finding]:
    """``column`` is a column of the dataset in which some ranks differ from rank 0, and those ranks."""
    splits = [spec.sharding for spec in specs if spec.sharding]
    if ranks := [rank for rank, split in enumerate(splits) if split.size != splits[0].size]:
        how = f"it has {splits[0].size} samples on rank 0 and {splits[ranks[0]].size} on rank {ranks[0]}"
    elif ranks := [rank for rank, split in enumerate(splits) if split.standard and split.seed != splits[0].seed]:
        how = f"it is shuffled with seed {splits[0].seed} on rank 0 and {splits[ranks[0]].seed} on rank {ranks[0]}"
    elif column:
        how, ranks = f"{column[0]} on {name_ranks(column[1])} is not what rank 0 has", column[1]
    else:
        return
    harm = (
        "Some samples are scored twice, others never, and a split drawn per rank trains on validation samples. Seed "
        "the split: random_split(..., generator=torch.Generator().manual_seed(0))."
    )
    if stage == Stage.TRAIN:
        harm = (
            "Some samples are trained on twice in an epoch, and others never. Build and shuffle the dataset with one "
            "seed on every rank."
        )
    summary = f"The ranks share out the dataset of {name} as if it were one, but {how}."
    fix = f"{harm} If each rank holds a shard of its own, pass use_distributed_sampler=False."
    yield Finding("datasets-differ", summary, fix, ranks=tuple(ranks))
