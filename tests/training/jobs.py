"""A small training job that is described by a `Plan`, and runs on several ranks or on one process."""

import itertools
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard import GuardedDDP, GuardWarning, TrainSyncCheck, ValSyncCheck
from tests.harness import trainer

BATCH = 2


class Plan(NamedTuple):
    samples: tuple  # of each rank
    skips: tuple = ()  # (rank, batch)
    data: str = "stream"  # or "sized stream", "list" or "limited stream"
    uneven: str = "finish"
    accumulate: int = 1
    clip: float | None = None
    scaler: bool = False
    finds_unused: bool = False
    val_every: int | float = 1.0
    val_check: bool = True
    guarded: bool = True


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class SizedStream(Stream):
    def __len__(self):
        return len(self.items)


class Rows(Logger):
    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append(dict(metrics))


def samples_of(rank, count):
    return torch.arange(float(count)) / 8 + rank


def loader_of(kind, items, batch_size=BATCH):
    return DataLoader({"list": list, "sized stream": SizedStream}.get(kind, Stream)(items), batch_size)


class Net(LightningModule):
    """A negative sample is corrupt. `spare` is never used, so weight decay must leave it alone."""

    def __init__(self, has_spare=False):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
        self.spare = nn.Parameter(torch.ones(1)) if has_spare else None
        self.seen, self.validated_at, self.epoch_values = [], [], []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[:, None]

    def loss(self, batch):
        return (self.net(batch) - batch.sin()).square().mean()

    def training_step(self, batch, index):
        self.seen += batch.flatten().tolist()
        if batch.min() < 0:
            return None
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("largest", batch.max(), reduce_fx="max", sync_dist=True)
        self.log("count", float(len(batch)), reduce_fx="sum", sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.validated_at.append(self.global_step)

    def on_train_epoch_end(self):
        self.epoch_values.append(float(self.trainer.callback_metrics.get("loss_epoch", -1)))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5, weight_decay=0.01)
        each_step, each_epoch = (torch.optim.lr_scheduler.ExponentialLR(optimizer, rate) for rate in (0.9, 0.5))
        return [optimizer], [{"scheduler": each_step, "interval": "step"}, each_epoch]

    def weights(self):
        return torch.cat([parameter.flatten() for parameter in self.parameters()]).tolist()


def _fit(plan, loader, **options):
    model, logger = Net(plan.finds_unused), Rows()
    if plan.scaler:  # without autocast, whose rounding would depend on the batches
        options["plugins"] = [precision := MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]
        precision.forward_context = lambda: torch.autocast("cpu", enabled=False)
    run = trainer(
        max_epochs=2,
        accumulate_grad_batches=plan.accumulate,
        gradient_clip_val=plan.clip,
        val_check_interval=plan.val_every,
        limit_train_batches=4 if plan.data == "limited stream" else None,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
        logger=logger,
        log_every_n_steps=1,
        **options,
    )
    run.fit(model, loader, DataLoader([torch.tensor(float(run.global_rank))]))
    numbers = {"weights": model.weights(), "rate": run.optimizers[0].param_groups[0]["lr"], "steps": run.global_step}
    return numbers | {"validated at": model.validated_at, "epoch values": model.epoch_values}, logger.rows, model.seen


def on_ranks(plan):
    """The numbers that must be those of one process, the logger's rows, the samples seen, and the findings."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    rank, check = dist.get_rank(), TrainSyncCheck(plan.uneven, batch_size_fn=len)
    items = samples_of(rank, plan.samples[rank])
    for batch in (batch for skipper, batch in plan.skips if skipper == rank):
        items[batch * BATCH : batch * BATCH + 1] = -1 - rank - batch / 8
    strategy = (GuardedDDP if plan.guarded else DDPStrategy)(find_unused_parameters=plan.finds_unused)
    callbacks = [ValSyncCheck(), check] if plan.val_check else [check]
    return *_fit(plan, loader_of(plan.data, items), strategy=strategy, callbacks=callbacks), check.report


def on_one_process(plan):
    """Its batch is every rank's joined, less those that are skipped."""
    shards = [samples_of(rank, count).split(BATCH) if count else () for rank, count in enumerate(plan.samples)]
    batches = []
    for index, step in enumerate(
        zip(*shards, strict=False) if plan.uneven == "stop" else itertools.zip_longest(*shards)
    ):
        kept = [batch for rank, batch in enumerate(step) if batch is not None and (rank, index) not in plan.skips]
        batches.append(torch.cat(kept or [-torch.ones(1)]))
    callbacks = [TrainSyncCheck(batch_size_fn=len)] if plan.accumulate > 1 else []  # see test_batch_weights.py
    alone = {"strategy": SingleDeviceStrategy(), "devices": 1, "num_nodes": 1}
    return _fit(plan, loader_of(plan.data, batches, None), callbacks=callbacks, **alone)


def fit(model, loader, check=None, **options):
    """The Trainer after a fit with a TrainSyncCheck, and the text of the guard's warnings."""
    options.setdefault("use_distributed_sampler", False)
    run = trainer(callbacks=[*options.pop("callbacks", ()), check or TrainSyncCheck()], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run.fit(model, loader)
    return run, "\n".join(str(each.message) for each in caught if each.category is GuardWarning)


def own_stream(*samples, kind="stream"):
    """This rank's, of streams with so many samples."""
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return loader_of(kind, samples_of(dist.get_rank(), samples[dist.get_rank()]))
