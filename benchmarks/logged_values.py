"""A rank's own work to sync its logged values, in a job of many ranks.

    python -m benchmarks.logged_values [--ranks 1024] [--keys 50]

One process runs ``LoggedValueSync`` for a real Trainer. Only the collective is replaced: it gives this rank's bytes for
every rank, and its time is left out. For comparison, the same values are then unpickled from one object for each rank.
"""

import argparse
import importlib
import pickle
import statistics
import time
from unittest import mock

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.syncing import logged_values
from lightning_ddp_guard.syncing.columns import Columns
from lightning_ddp_guard.syncing.metrics import MetricSync

exchange = importlib.import_module("lightning_ddp_guard.syncing.exchange")
ROUNDS = 15


class Logs(LightningModule):
    def __init__(self, ranks: int, keys: int) -> None:
        super().__init__()
        self.ranks, self.keys, self.columns = ranks, keys, Columns()
        self.own_work: list[float] = []
        self.unpickling: list[float] = []
        self.in_collectives = 0.0

    def all_gather_alone(self, everyone: list[torch.Tensor], mine: torch.Tensor) -> None:
        start = time.perf_counter()
        for row in everyone:
            row.copy_(mine)
        self.in_collectives += time.perf_counter() - start

    def validation_step(self, batch: torch.Tensor) -> None:
        metrics, scope = MetricSync(self, lambda: False), Scope(self.trainer)
        values = logged_values.LoggedValueSync(self.trainer, metrics, self.columns, "x", training=False, repairing=True)
        values.follow(scope)
        for key in range(self.keys):
            self.log(f"metric_{key}", batch.mean() + key, sync_dist=True)
        values._collect()
        as_objects = pickle.dumps(values._outbox)

        self.in_collectives, start = 0.0, time.perf_counter()
        values.sync()
        findings = list(values.findings(lambda _: set(range(self.ranks)), lambda _: True))
        self.own_work.append(time.perf_counter() - start - self.in_collectives)
        assert not findings and len(values._received) == self.keys
        scope.close()

        start = time.perf_counter()
        objects = [pickle.loads(as_objects) for _ in range(self.ranks)]
        self.unpickling.append(time.perf_counter() - start)
        assert len(objects[-1]) == self.keys


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--keys", type=int, default=50)
    options = parser.parse_args()
    model = Logs(options.ranks, options.keys)
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    with (
        mock.patch.object(logged_values, "is_distributed", lambda _: True),
        mock.patch.object(exchange, "world_size", lambda: options.ranks),
        mock.patch.object(exchange, "_collective_device", lambda: torch.device("cpu")),
        mock.patch.object(torch.distributed, "all_gather", model.all_gather_alone),
    ):
        trainer.validate(model, DataLoader(torch.ones(1 + ROUNDS)), verbose=False)
    first, later = model.own_work[0], statistics.median(model.own_work[1:])
    objects = statistics.median(model.unpickling)
    print(f"{options.ranks} ranks, {options.keys} keys")
    print(f"first exchange, which agrees on the names: {first * 1000:.1f} ms")
    print(f"each later exchange: {later * 1000:.1f} ms")
    print(f"unpickling one object for each rank: {objects * 1000:.0f} ms, {objects / later:.0f} times as long")


if __name__ == "__main__":
    main()
