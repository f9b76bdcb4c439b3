"""A small job for two or more nodes. The files beside this one start it with torchrun, SLURM, submitit and Ray."""

import argparse

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_ddp_guard import GuardedDDP


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loader(seed):
    inputs = torch.randn(256, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)


def fit(trainer):
    trainer.fit(Regression(), loader(0), loader(1))
    loss = trainer.callback_metrics["val_loss"].item()
    if trainer.is_global_zero:
        print(f"trained on {trainer.world_size} ranks: val_loss {loss:.4f}")
    return loss


def train(num_nodes, devices):
    # Behind a firewall, add port_range=(20000, 20100) or set DDP_GUARD_PORT_RANGE.
    strategy = GuardedDDP(stage_timeouts={"startup": "5m", "validation": "2m"})
    return fit(Trainer(strategy=strategy, num_nodes=num_nodes, devices=devices, max_epochs=2, logger=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--devices", type=int, default=1, help="per node")
    train(**vars(parser.parse_args()))
