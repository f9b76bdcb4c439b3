"""Ray Train restarts the workers after a fault, and each attempt resumes by itself. The first one fails on purpose.

python ray_restarts.py FOLDER      # one that every node can read, or a URL
"""

import os
import sys

from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.demos.boring_classes import BoringModel
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.lightning import RayLightningEnvironment
from ray.train.torch import TorchTrainer

from lightning_ddp_guard.integrations.ray import GuardedRayDDP, GuardedTorchConfig


class Model(BoringModel):
    def on_train_batch_start(self, batch: object, index: int) -> None:
        if self.global_rank == 1 and index == 5 and self.trainer.ckpt_path is None:
            raise RuntimeError("a fault in the first attempt")


def train(config: dict[str, str]) -> None:
    seed_everything(0)  # the model draws its data, and a run on other data is another job
    trainer = Trainer(
        strategy=GuardedRayDDP(resume=True),
        plugins=[RayLightningEnvironment()],
        default_root_dir=config["folder"],
        max_epochs=1,
        limit_val_batches=0,
        enable_progress_bar=False,
    )
    trainer.fit(Model())
    print(f"finished at step {trainer.global_step}")


if __name__ == "__main__":
    TorchTrainer(
        train,
        train_loop_config={"folder": sys.argv[1] if "://" in sys.argv[1] else os.path.abspath(sys.argv[1])},
        torch_config=GuardedTorchConfig(port_range=(20000, 20100)),
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(failure_config=FailureConfig(max_failures=3)),
    ).fit()
