"""Ray Train jobs for test_ray.py: ray_job.py plain|hang"""

import os
import sys

import job
import pytest
import ray
import torch
from ray.train import ScalingConfig, TrainingFailedError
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


def run(function, port_range):
    config = GuardedTorchConfig(port_range=port_range)
    TorchTrainer(function, torch_config=config, scaling_config=ScalingConfig(num_workers=2)).fit()


if __name__ == "__main__":
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}})
    run(globals()[sys.argv[1]], "20000-20100")
    if sys.argv[1] == "plain":
        with pytest.raises(TrainingFailedError) as raised:
            run(plain, None)
        print(raised.value)
