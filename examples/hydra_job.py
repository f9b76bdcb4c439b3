"""A Hydra script, with a new output folder for each start, that is pre-empted once and then loses a rank.

    torchrun --nproc-per-node 2 --max-restarts 2 examples/hydra_job.py

It ends with the weights, the best checkpoint and the test score of a run with no fault:

    torchrun --nproc-per-node 2 examples/hydra_job.py faults=false

It needs `pip install hydra-core`.
"""

import hashlib
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import hydra
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_ddp_guard import GuardedDDP, ValSyncCheck

# By the number of restarts so far: the step at which rank 1 gets a signal, and the signal.
FAULTS = {"0": (13, signal.SIGTERM), "1": (55, signal.SIGKILL)}


@dataclass
class Config:
    lr: float = 0.05
    output: str = "${hydra:runtime.output_dir}"
    faults: bool = True


class Regression(LightningModule):
    def __init__(self, config: DictConfig) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 1))

    def loss(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        step, number = FAULTS.get(os.environ["TORCHELASTIC_RESTART_COUNT"], (None, 0))
        if self.hparams.config.faults and (self.global_rank, self.global_step) == (1, step):
            os.kill(os.getpid(), number)
        return self.loss(batch)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.config.lr)


def noisy_data(size: int) -> DataLoader:
    inputs = torch.randn(size, 8)
    return DataLoader(TensorDataset(inputs, inputs[:, :1].sin() + torch.randn(size, 1)), batch_size=8)


ConfigStore.instance().store("job", Config)


@hydra.main(config_name="job", version_base=None)
def main(config: DictConfig) -> None:
    seed_everything(0)
    train, validation, test = noisy_data(160), noisy_data(64), noisy_data(64)
    model, best = Regression(config), ModelCheckpoint(monitor="val_loss")
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy=GuardedDDP(resume=True),
        callbacks=[best, ValSyncCheck()],
        default_root_dir=HydraConfig.get().runtime.output_dir,
        max_epochs=7,
        enable_progress_bar=False,
    )
    trainer.fit(model, train, validation)
    weights = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).detach().numpy()).hexdigest()[:16]
    (scores,) = trainer.test(model, test, ckpt_path="best", weights_only=False, verbose=False)
    if trainer.is_global_zero:
        print(f"Weights {weights}, best {Path(best.best_model_path).name}, test loss {scores['test_loss']:.6f}")


if __name__ == "__main__":
    main()
