"""Run train.py's model on a Ray cluster, through a firewall. Run it from this folder: python with_ray.py [--gpu]"""

import argparse

import ray
import train
from lightning.pytorch import Trainer
from ray.train import ScalingConfig
from ray.train.lightning import RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

from lightning_ddp_guard.integrations.ray import GuardedRayDDP, GuardedTorchConfig


def worker():
    trainer = Trainer(
        strategy=GuardedRayDDP(stage_timeouts={"validation": "2m"}),
        plugins=[RayLightningEnvironment()],
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
    )
    train.fit(prepare_trainer(trainer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()

    ray.cloudpickle.register_pickle_by_value(train)  # the other nodes may not have this folder
    TorchTrainer(
        worker,
        torch_config=GuardedTorchConfig(port_range=(20000, 20100)),
        scaling_config=ScalingConfig(num_workers=options.workers, use_gpu=options.gpu),
    ).fit()
