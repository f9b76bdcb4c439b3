"""Train a classifier on scikit-learn's 1,797 digits on three CPU ranks, with validation streamed from uneven shards.

    python examples/demo.py

It runs the same job four ways, each as a process of its own, and takes under a minute. The digits are the test part of
the UCI "Optical Recognition of Handwritten Digits" data, by E. Alpaydin and C. Kaynak.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_ddp_guard import GuardedDDP, GuardWarning, ValSyncCheck

RANKS, TRAINING, SHARDS = 3, 1199, (300, 200, 98)


class Shards(IterableDataset):
    """Deals whole shards out to the ranks, as a streaming dataset does."""

    def __init__(self, trainer: Trainer, images: Tensor, labels: Tensor) -> None:
        self.trainer, self.shards = trainer, list(zip(images.split(SHARDS), labels.split(SHARDS), strict=True))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in self.shards[self.trainer.global_rank :: self.trainer.world_size]:
            yield from zip(images, labels, strict=True)


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("accuracy", self.accuracy)
        self.log("loss", nn.functional.cross_entropy(logits, batch[1]), sync_dist=True)
        self.log("mean label", batch[1].float().mean(), sync_dist=True)
        self.losses.append(nn.functional.cross_entropy(logits, batch[1], reduction="none"))

    def on_validation_epoch_start(self) -> None:
        self.losses: list[Tensor] = []

    def on_validation_epoch_end(self) -> None:
        losses = torch.cat(self.losses)
        self.log("loss, averaged at epoch end", losses.mean(), sync_dist=True, batch_size=len(losses))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


class GatheringClassifier(Classifier):
    def validation_step(self, batch: list[Tensor]) -> None:
        losses = nn.functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none")
        self.losses.append(self.all_gather(losses.mean()))


def run(way: str) -> None:
    """One job. The guarded one trains; the others score its weights, so that the numbers can be compared."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("default", GuardWarning)
    warnings.formatwarning = lambda message, *_: f"{message}\n"
    seed_everything(0)
    guarded = way in ("guarded", "gathering")
    trainer = Trainer(
        accelerator="cpu",
        devices=1 if way == "one process" else RANKS,
        strategy=GuardedDDP() if guarded else DDPStrategy(),
        callbacks=[ValSyncCheck()] if guarded else [],
        max_epochs=5,
        num_sanity_val_steps=0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
    training = DataLoader(TensorDataset(images[:TRAINING], labels[:TRAINING]), batch_size=32, shuffle=True)
    validation = DataLoader(Shards(trainer, images[TRAINING:], labels[TRAINING:]), batch_size=50)
    model = GatheringClassifier() if way == "gathering" else Classifier()
    if guarded:
        trainer.fit(model, training, validation)
        trainer.save_checkpoint("trained.ckpt")
    else:
        trainer.validate(model, validation, ckpt_path="trained.ckpt", verbose=False)
    if trainer.is_global_zero:
        Path(f"{way}.json").write_text(json.dumps({k: v.item() for k, v in trainer.callback_metrics.items()}))


def launch(way: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, SCRIPT, way]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=way != "gathering"
    )


def main() -> None:
    print(f"1. Training on {RANKS} ranks, with validation shards of {SHARDS} digits:\n", flush=True)
    print(launch("guarded").stdout)

    print("2. The same weights, scored three ways:\n", flush=True)
    ways = ("one process", "stock DDP", "guarded")
    for way in ways[:2]:
        launch(way)
    scores = [json.loads(Path(f"{way}.json").read_text()) for way in ways]
    print(f"  {'':28}" + "".join(f"{way:>14}" for way in ways))
    for name in scores[0]:
        print(f"  {name:28}" + "".join(f"{each[name]:14.6f}" for each in scores))

    print("\n3. The same job with an all_gather in its validation step:", flush=True)
    start, stopped = time.monotonic(), launch("gathering")
    print(stopped.stdout.partition("Traceback")[0].removesuffix("]: ").rpartition("\n")[0])
    print(f"\nExit status {stopped.returncode}, {time.monotonic() - start:.0f} s after its launch.")
    if stopped.returncode == 0 or any(abs(scores[0][name] - scores[2][name]) > 1e-4 for name in scores[0]):
        sys.exit("The guard did not do what this demo says.")


SCRIPT = os.path.abspath(__file__)

if __name__ == "__main__" and len(sys.argv) > 1:
    run(sys.argv[1])
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
