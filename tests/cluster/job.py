"""A two-node Lightning job that can be told to go wrong. It prints one line that starts with RESULT."""

import argparse
import json
import os
import time
from pathlib import Path

import psutil
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_ddp_guard import GuardedDDP


class Model(BoringModel):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def validation_step(self, batch, index):
        if self.fault == "hang" and self.global_rank == 1 and index == 1:
            time.sleep(3600)  # the line at fault
        if self.fault == "cut" and index == 1:
            Path(f"validating{self.global_rank}").touch()
            while not Path("cut").exists():
                time.sleep(0.05)
        self.log("loss", self.step(batch), sync_dist=True)


def listening():
    return sorted({entry.laddr.port for entry in psutil.Process().net_connections() if entry.status == "LISTEN"})


def fit(fault=None, **options):
    if fault == "hang-once":
        fault = None if list(Path().glob("ddp_guard/*/incident.json")) else "hang"
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(
        max_epochs=1, limit_train_batches=4, limit_val_batches=4, num_sanity_val_steps=0, **quiet, **options
    )
    model = Model(fault)
    trainer.fit(model)
    capabilities = next(line for line in Path("/proc/self/status").read_text().splitlines() if "CapEff" in line)
    result = {
        "world_size": trainer.world_size,
        "weights": model.layer.weight.sum().item(),
        "listening": listening(),
        "capabilities": int(capabilities.split()[1], 16),
        "interface": os.environ.get("GLOO_SOCKET_IFNAME"),
    }
    print(f"RESULT {json.dumps(result)}\n", end="", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fault", choices=["hang", "hang-once", "cut"])
    parser.add_argument("--num-nodes", type=int, default=2)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--accelerator", default="auto")
    fit(strategy=GuardedDDP(), **vars(parser.parse_args()))
