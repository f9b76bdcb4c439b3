"""A Lightning script that knows nothing of the guard. In its first attempt, rank 1 is killed in mid-epoch.

    ddp-guard run --resume -- torchrun --nproc-per-node 2 --max-restarts 2 examples/unedited.py

It ends on the same weights as a run with no fault:

    NO_FAULT=1 torchrun --nproc-per-node 2 examples/unedited.py
"""

import hashlib
import os
import signal
import time
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

KILLED = Path("killed")


class Regression(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def on_train_start(self) -> None:
        if KILLED.exists() and self.global_rank == 0:
            print(f"Back at step {self.global_step}, {time.time() - KILLED.stat().st_mtime:.1f} s after the kill")

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        is_due = (self.global_rank, self.current_epoch, index) == (1, 1, 11)
        if is_due and not KILLED.exists() and not os.environ.get("NO_FAULT"):
            print(f"Killing rank 1 at step {self.global_step}", flush=True)
            KILLED.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        inputs, targets = batch
        return nn.functional.mse_loss(self.net(inputs), targets)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


if __name__ == "__main__":
    seed_everything(0)
    inputs, model = torch.randn(640, 8), Regression()
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True).sin()), batch_size=16, shuffle=True)
    nodes = int(os.environ.get("SLURM_NNODES", 1))
    trainer = Trainer(
        accelerator="cpu",
        devices=2 // nodes,
        num_nodes=nodes,
        max_epochs=3,
        accumulate_grad_batches=2,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader)
    if trainer.is_global_zero:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print(f"Weights after {trainer.global_step} steps: {hashlib.sha256(weights).hexdigest()[:16]}")
