"""The two lines that guard a job, on two CPU ranks: python examples/quickstart.py"""

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, ValSyncCheck


class Model(LightningModule):
    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("mean", batch.mean(), sync_dist=True)


if __name__ == "__main__":
    trainer = Trainer(accelerator="cpu", devices=2, logger=False, strategy=GuardedDDP(), callbacks=[ValSyncCheck()])
    # The mean of 0 to 6 is 3. Stock DDP scores the first sample twice, and reports 2.625.
    (scores,) = trainer.validate(Model(), DataLoader(torch.arange(7.0), batch_size=2))
    assert scores["mean"] == 3.0
