"""Train on two CPU processes with no internet, and keep what would have been uploaded.

    python examples/offline.py
    ddp-guard telemetry list ddp_guard
    ddp-guard telemetry send ddp_guard --dsn https://KEY@HOST/PROJECT    # later, from a machine that is online

With wandb installed the metrics go to an offline run, and otherwise to a CSV file.
"""

import os
from importlib.util import find_spec

import lightning as L
import sentry_sdk
import torch
from lightning.pytorch.loggers import CSVLogger, WandbLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_ddp_guard import GuardedDDP


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        x, y = batch
        loss = torch.nn.functional.mse_loss(self.layer(x), y)
        self.log("loss", loss)
        return loss

    def on_train_end(self):
        sentry_sdk.capture_message(f"rank {self.global_rank} finished training")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    sentry_sdk.init(os.environ.get("SENTRY_DSN", "https://key@sentry.invalid/1"))
    logger = WandbLogger(project="offline-example") if find_spec("wandb") else CSVLogger(".")
    trainer = L.Trainer(
        strategy=GuardedDDP(offline=True),
        accelerator="cpu",
        devices=2,
        max_epochs=2,
        logger=logger,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    x = torch.linspace(-1, 1, 64).unsqueeze(1)
    trainer.fit(Line(), DataLoader(TensorDataset(x, 3 * x + 1), batch_size=8))
