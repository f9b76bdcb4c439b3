"""Test on three ranks, and get every prediction once, in the dataset's order.

    python examples/gather_predictions.py

100 samples do not divide by 3. The sampler repeats two, so each rank holds 34 predictions. ``self.all_gather`` would
return 102 of them; ``gather_all`` leaves the repeats out.
"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ddp_guard import GuardedDDP, ValSyncCheck, gather_all


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 3)

    def on_test_epoch_start(self):
        self.ids, self.predictions = [], []

    def test_step(self, batch):
        ids, features = batch
        self.ids.append(ids)
        self.predictions.append(self.net(features).argmax(dim=1))

    def on_test_epoch_end(self):
        mine = {"id": torch.cat(self.ids), "prediction": torch.cat(self.predictions)}
        everything = gather_all(mine, interleave=True)  # on every rank
        in_order = everything["id"].tolist() == list(range(100))
        self.print(f"{len(everything['prediction'])} predictions, in dataset order: {in_order}")


if __name__ == "__main__":
    torch.manual_seed(0)  # every rank must make the same data
    data = TensorDataset(torch.arange(100), torch.randn(100, 8))
    trainer = Trainer(
        accelerator="cpu",
        devices=3,
        strategy=GuardedDDP(),
        callbacks=[ValSyncCheck()],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.test(Classifier(), DataLoader(data, batch_size=16))
