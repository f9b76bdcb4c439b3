"""The findings on one loader's pass: pure functions of what every rank was promised and given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lightning_ddp_guard.evaluation.duplicates import find_copies
from lightning_ddp_guard.evaluation.loaders import Promise, Reading
from lightning_ddp_guard.evaluation.needs import Need
from lightning_ddp_guard.records.findings import Finding
from lightning_ddp_guard.records.wording import name_ranks

_MOST_ROWS = 8


@dataclass(frozen=True)
class LoaderPass:
    """One pass over one loader. The sequences have one item per rank."""

    name: str  # "the validation loader", "test loader 1"
    promises: Sequence[Promise]
    readings: Sequence[Reading]
    repairing: bool = False
    kept: Need | None = None  # why the padding stayed; None if it was withheld
    before: int | None = None  # the `extent` of the pass before
    sanity_batches: int = 0  # taken by a sanity check since the loader was made
    model_parallel: bool = False  # so that some ranks are meant to read the same data

    @property
    def batches(self) -> list[int]:
        return [reading.batches for reading in self.readings]

    @property
    def samples(self) -> list[int]:
        return [reading.samples for reading in self.readings]

    @property
    def padding(self) -> int:
        """The repeated samples that were scored or withheld."""
        return sum(promise.reaches_padding for promise in self.promises)

    @property
    def withheld(self) -> int:
        return 0 if self.kept else self.padding

    @property
    def limited(self) -> bool:
        """Whether ``limit_*_batches`` cut it short on some rank."""
        return any(
            promise.limited or (promise.length is None and reading.batches >= promise.limit)
            for promise, reading in zip(self.promises, self.readings, strict=True)
        )

    @property
    def extent(self) -> int | None:
        """Its size in samples, whatever became of the padding."""
        if self.limited:
            return None
        pairs = zip(self.promises, self.samples, strict=True)
        return sum(samples if promise.stream or promise.size is None else promise.size for promise, samples in pairs)

    def stock_batches(self, rank: int) -> int:
        """The rank's batches, had the padding stayed."""
        promise = self.promises[rank]
        return (promise.length or 0) if promise.reaches_padding and not self.kept else self.readings[rank].batches


def table(read: LoaderPass) -> str:
    """Batches and samples per rank; ranks with the same counts share a row."""
    groups: dict[tuple[int, int], list[int]] = {}
    for rank, reading in enumerate(read.readings):
        groups.setdefault((reading.batches, reading.samples), []).append(rank)
    rows = [(name_ranks(ranks), *map(str, counts)) for counts, ranks in groups.items()]
    if len(rows) > _MOST_ROWS:
        rows.sort(key=lambda row: -int(row[1]))
        rows[_MOST_ROWS // 2 : -_MOST_ROWS // 2] = [("...", "", "")]
    rows = [("", "batches", "samples"), *rows, ("all", str(sum(read.batches)), str(sum(read.samples)))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(f"{a:<{widths[0]}}   {b:>{widths[1]}}   {c:>{widths[2]}}".rstrip() for a, b, c in rows)


def uneven_batches(read: LoaderPass) -> Finding | None:
    counts = [read.stock_batches(rank) for rank in range(len(read.readings))]
    if min(counts) == max(counts):
        return None
    fewest = tuple(rank for rank, count in enumerate(counts) if count == min(counts))
    return Finding(
        "uneven-batches",
        f"In {read.name}, {name_ranks(fewest)} had {min(counts) or 'no'} batch{'es' * (min(counts) != 1)} "
        f"and rank {counts.index(max(counts))} had {max(counts)}.",
        "Logged values and torchmetrics count every sample once. A collective of your own in the step would still "
        "stop the job: use gather_all() at the epoch's end."
        if read.repairing
        else "Synced means are wrong and a collective in the step hangs. Give the ranks equal shards, or use "
        "GuardedDDP with ValSyncCheck(repair=True).",
        table(read),
        read.repairing,
        ranks=fewest,
    )


def padding_stayed(read: LoaderPass) -> Finding | None:
    deal = read.promises[0].deal
    if deal is None:
        return None
    if not deal.standard:
        dealt = sum(promise.size or 0 for promise in read.promises)
        repeats = 0 if read.limited or dealt - deal.size >= deal.replicas else max(dealt - deal.size, 0)
        kept: Need | None = Need("the loader or its sampler is of a kind that ValSyncCheck leaves alone")
    else:
        repeats, kept = read.padding, read.kept
    if not repeats or not kept:
        return None
    return Finding(
        "duplicate-samples",
        f"The sampler of {read.name} repeats {repeats} of {deal.size} samples to make the ranks even. "
        f"The padding stayed because {kept.reason}.",
        "Those samples count twice. Gather with gather_all(), which needs no padding; or, if the script can do "
        'without equal batches, pass padding="drop".'
        if read.repairing
        else "Those samples count twice. GuardedDDP with ValSyncCheck(repair=True) withholds them.",
        location=kept.location,
    )


def same_data(read: LoaderPass) -> Finding | None:
    hands: dict[tuple[int, int], int] = {}
    pairs = [
        ((hands[promise.deal.rank, promise.deal.replicas], 0), (rank, 0))
        for rank, promise in enumerate(read.promises)
        if promise.deal and promise.deal.standard and promise.deal.replicas > 1
        if hands.setdefault((promise.deal.rank, promise.deal.replicas), rank) != rank
    ]
    pairs += find_copies(
        {
            (rank, worker): prints
            for rank, reading in enumerate(read.readings)
            for worker, prints in enumerate(reading.prints)
        }
    )
    pairs = [(one, other) for one, other in pairs if one[0] == other[0] or not read.model_parallel]
    ranks = sorted({rank for (one, _), (other, _) in pairs if one != other for rank in (one, other)})
    by_workers = sorted({one for (one, _), (other, _) in pairs if one == other})
    if not pairs:
        return None
    workers = f"the {read.promises[by_workers[0]].workers} DataLoader workers" if by_workers else ""
    who = f"{name_ranks(ranks)}, and {workers} of each," if ranks and workers else workers or name_ranks(ranks)
    if read.promises[0].stream:
        by = ["rank (trainer.global_rank)"] * bool(ranks) + ["worker (get_worker_info())"] * bool(workers)
        fix = f"Lightning does not shard a stream: split it by {' and by '.join(by)}."
    else:
        fix = "Leave use_distributed_sampler=True, or give each rank a DistributedSampler with its own rank."
    return Finding(
        "duplicate-samples",
        f"In {read.name}, {who} read the same data: {sum(read.samples)} samples were scored, counting repeats.",
        f"Sums and counts come out too large. {fix}",
        ranks=tuple(ranks or by_workers),
    )


def dropped_samples(read: LoaderPass) -> Finding | None:
    if read.limited or not any(read.batches + [promise.size or 0 for promise in read.promises]):
        return None
    dropped, source = _dropped(read)
    if dropped == 0:
        return None
    first = read.promises[0]
    most = len(read.promises) * max(first.workers, 1) * ((first.batch_size or 1) - 1)
    amount = (
        f"left {dropped} of {sum(read.samples) + dropped} samples" if dropped else f"can leave up to {most} samples"
    )
    return Finding(
        "dropped-samples",
        f"drop_last of the {source} {amount} of {read.name} unscored.",
        f"Pass drop_last=False to the {source}: with ValSyncCheck the ranks need not be even.",
    )


def _dropped(read: LoaderPass) -> tuple[int | None, str]:
    """How many samples were dropped, or None if some may have been; and by what."""
    first, deal = read.promises[0], read.promises[0].deal
    if first.whole is not None:
        return max(first.whole - sum(read.samples), 0), "dataset"
    by_loader = _dropped_from_streams(read) if first.stream else sum(map(_dropped_indices, read.promises, read.samples))
    by_sampler = max(deal.size - deal.each * deal.replicas, 0) if deal and deal.standard else 0
    if by_loader is None:
        return None, "loader"
    return by_loader + by_sampler, "loader" if by_loader else "sampler"


def _dropped_indices(promise: Promise, samples: int) -> int:
    if not promise.drop_last or promise.size is None:
        return 0
    padding = promise.deal is not None and promise.deal.padded
    return max(promise.size - samples - padding, 0)


def _dropped_from_streams(read: LoaderPass) -> int | None:
    first, total = read.promises[0], 0
    if not first.drop_last or first.batch_size == 1 or first.size == sum(read.samples):
        return 0
    for promise, reading in zip(read.promises, read.readings, strict=True):
        if reading.batches == promise.length:  # Lightning asks for no more
            total += promise.remainder
        elif reading.dropped is None:
            return None
        else:
            total += reading.dropped
    return total


def pass_changed(read: LoaderPass) -> Finding | None:
    afresh = "Return a DataLoader or another object whose __iter__ starts afresh, not a generator or an iterator."
    if not any(read.batches) and any(promise.length != 0 for promise in read.promises):
        stale = " Values logged by an earlier pass stay in place as if they were new."
        return Finding("pass-changed", f"A pass over {read.name} was empty.{stale}", afresh)
    if read.promises[0].one_shot and read.sanity_batches and not read.limited:
        lost = (
            f"The sanity check used up {read.sanity_batches} batches of {read.name}, and this pass went without them."
        )
        return Finding("pass-changed", lost, afresh)
    if read.before is not None and read.extent is not None and read.before != read.extent:
        changed = f"A pass over {read.name} had {read.extent} samples, and the one before had {read.before}."
        return Finding("pass-changed", changed, f"The two are not comparable. {afresh}", table(read))
    return None


def shorter_than_promised(read: LoaderPass) -> Finding | None:
    for rank, (promise, reading) in enumerate(zip(read.promises, read.readings, strict=True)):
        if promise.length is None or not any(read.batches):
            continue
        if read.stock_batches(rank) < (expected := min(promise.length, promise.limit)) and not promise.drop_last:
            gave = f"{reading.batches} batches where len() promised {expected}"
        elif _cut_off(promise, reading):
            gave = f"{reading.samples} samples where len() promised {promise.size}"
        else:
            continue
        return Finding(
            "pass-changed",
            f"On rank {rank}, {read.name} gave {gave}.",
            "Either data is missing or __len__ is wrong. A stream's __len__ must count this rank's samples, and each "
            "worker's last batch may be short; it is safest to define none.",
            table(read),
            ranks=(rank,),
        )
    return None


def _cut_off(promise: Promise, reading: Reading) -> bool:
    """Each worker ends on a short batch, so there are more batches than ``len()`` says, and Lightning stops there."""
    plain = promise.stream and promise.workers > 1 and reading.counted and not (promise.drop_last or promise.limited)
    return plain and reading.samples < (promise.size or 0)


def datasets_differ(name: str, promises: Sequence[Promise], column: tuple[str, list[int]] | None) -> Finding | None:
    """``column`` is a table of the dataset in which some ranks differ from rank 0, and those ranks."""
    deals = [promise.deal for promise in promises if promise.deal]
    if ranks := [rank for rank, deal in enumerate(deals) if deal.size != deals[0].size]:
        how = f"it has {deals[0].size} samples on rank 0 and {deals[ranks[0]].size} on rank {ranks[0]}"
    elif ranks := [rank for rank, deal in enumerate(deals) if deal.standard and deal.seed != deals[0].seed]:
        how = f"it is shuffled with seed {deals[0].seed} on rank 0 and {deals[ranks[0]].seed} on rank {ranks[0]}"
    elif column:
        how, ranks = f"{column[0]} on {name_ranks(column[1])} is not what rank 0 has", column[1]
    else:
        return None
    return Finding(
        "datasets-differ",
        f"The ranks share out the dataset of {name} as if it were one, but {how}.",
        "Some samples are scored twice, others never, and a split drawn per rank trains on validation samples. Seed "
        "the split: random_split(..., generator=torch.Generator().manual_seed(0)). If each rank holds a shard of its "
        "own, pass use_distributed_sampler=False.",
        ranks=tuple(ranks),
    )


_RULES: tuple[Callable[[LoaderPass], Finding | None], ...] = (
    uneven_batches,
    same_data,
    padding_stayed,
    dropped_samples,
    pass_changed,
    shorter_than_promised,
)


def audit(read: LoaderPass) -> Iterator[Finding]:
    return filter(None, (rule(read) for rule in _RULES))
