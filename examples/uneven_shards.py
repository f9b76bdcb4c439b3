"""Train on webdataset shards of unequal size, one of which holds a corrupt image: python examples/uneven_shards.py

It needs scikit-learn, for its 1,797 digits (from the UCI repository, by E. Alpaydin and C. Kaynak), and webdataset.
Three ranks train on a shard each. Then one process trains on the same batches joined, and the weights are compared.
"""

import itertools
from pathlib import Path

import torch
import webdataset as wds
from lightning.pytorch import LightningModule, Trainer, seed_everything
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck

SIZES, CORRUPT, BATCH, EPOCHS = (900, 330, 567), 1000, 32, 3
SHARDS = [f"digits-{number}.tar" for number in range(len(SIZES))]


def write_shards() -> None:
    samples = enumerate(zip(*load_digits(return_X_y=True), strict=True))
    for shard, size in zip(SHARDS, SIZES, strict=True):
        with wds.TarWriter(shard) as writer:
            for key, (image, label) in itertools.islice(samples, size):
                pixels = image.astype("float32") * (float("nan") if key == CORRUPT else 1 / 16)
                writer.write({"__key__": str(key), "npy": pixels, "cls": int(label)})


def read(shards: list[str], nodesplitter: object) -> wds.WebDataset:
    return wds.WebDataset(shards, shardshuffle=False, nodesplitter=nodesplitter).decode().to_tuple("npy", "cls")


class Classifier(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        seed_everything(0)
        self.net = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))

    def prepare_data(self) -> None:
        write_shards()

    def train_dataloader(self) -> DataLoader:
        return DataLoader(read(SHARDS, wds.split_by_node), BATCH)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor | None:
        images, labels = batch
        if images.isnan().any():
            return None  # the other ranks' batches are still learnt
        return nn.functional.cross_entropy(self.net(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def on_one_process() -> Classifier:
    model = Classifier()
    optimizer = model.configure_optimizers()
    shards = [list(read([shard], nodesplitter=iter)) for shard in SHARDS]
    for _, start in itertools.product(range(EPOCHS), range(0, max(SIZES), BATCH)):
        batches = [shard[start : start + BATCH] for shard in shards]
        sound = [batch for batch in batches if all(image.max() >= 0 for image, _ in batch)]
        optimizer.zero_grad()
        model.training_step(default_collate(list(itertools.chain(*sound)))).backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    model = Classifier()
    trainer = Trainer(
        accelerator="cpu",
        devices=len(SHARDS),
        strategy=GuardedDDP(),
        callbacks=[TrainSyncCheck(batch_size_fn=lambda batch: len(batch[0]))],
        max_epochs=EPOCHS,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model)
    if trainer.is_global_zero:
        pairs = zip(model.parameters(), on_one_process().parameters(), strict=True)
        difference = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        print(f"After {trainer.global_step} steps, the weights differ from those of one process by {difference:.1e}")
        for shard in SHARDS:
            Path(shard).unlink()
