"""What the promises share: a small classifier, its data, and a fit with both callbacks."""

import time

import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests.harness import trainer

CLASSES = 4
cuda_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


class Classifier(LightningModule):
    """Each step calls `training(module, logits, labels)` or `validation(...)` between the forward and the loss."""

    def __init__(self, training=None, validation=None):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, CLASSES))
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")
        self.in_training, self.in_validation, self.steps_run = training, validation, 0

    def score(self, batch, action):
        features, labels = batch
        logits = self.net(features)
        if action:
            action(self, logits, labels)
        return logits, nn.functional.cross_entropy(logits, labels)

    def training_step(self, batch):
        self.steps_run += 1
        _, loss = self.score(batch, self.in_training)
        self.log("train_loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        logits, loss = self.score(batch, self.in_validation)
        self.accuracy.update(logits, batch[1])
        self.log("val_accuracy", self.accuracy)
        self.log("val_loss", loss, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def samples(count=48, **options):
    """48 make six batches on each of two ranks."""
    features = torch.randn(count, 8, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(features, features[:, :CLASSES].argmax(1)), batch_size=4, **options)


def fit(training=None, validation=None, guard=None, **options):
    """Two epochs under the guard and both callbacks. `guard` holds the strategy's arguments."""
    seed_everything(0)
    model, strategy = Classifier(training, validation), GuardedDDP(**{"rescue": True} | (guard or {}))
    callbacks = [ValSyncCheck(), TrainSyncCheck()]
    run = trainer(strategy=strategy, callbacks=callbacks, max_epochs=2, num_sanity_val_steps=0, **options)
    run.fit(model, samples(shuffle=True), samples(24))
    return {name: value.tolist() for name, value in model.state_dict().items()}, model.steps_run


def keep_busy(device, seconds):
    """Enqueue one kernel that runs for about that long. On the CPU, the host is the device."""
    if device.type == "cuda":
        torch.cuda._sleep(int(seconds * 2e9))  # in clock cycles
    else:
        time.sleep(seconds)
