"""Ray Train jobs for test_ray.py: ray_job.py FUNCTION [PORT_RANGE]"""

import os
import sys

import job
import ray
import torch
from ray.train import ScalingConfig
from ray.train.lightning import RayLightningEnvironment
from ray.train.torch import TorchTrainer

from lightning_ddp_guard.integrations.ray import GuardedRayDDP, GuardedTorchConfig

FOLDER = os.getcwd()


def plain():
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    with open(f"{FOLDER}/plain{torch.distributed.get_rank()}", "w") as out:
        print(int(total), *job.listening(), file=out)


def hang():
    strategy = GuardedRayDDP(stage_timeouts={"validation": 5})
    job.fit("hang", strategy=strategy, plugins=[RayLightningEnvironment()], default_root_dir=FOLDER)


if __name__ == "__main__":
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}})
    config = GuardedTorchConfig(port_range=sys.argv[2] if sys.argv[2:] else None)
    TorchTrainer(globals()[sys.argv[1]], torch_config=config, scaling_config=ScalingConfig(num_workers=2)).fit()
