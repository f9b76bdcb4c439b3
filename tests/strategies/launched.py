"""A user's script for the launcher tests: `launched.py START_METHOD FAULT`."""

import os
import signal
import sys

import lightning_ddp_guard  # before Lightning: the name below must be registered all the same

if True:
    from lightning.pytorch import Trainer

    from tests.models import Scripted, loader


def fault(module, batch, index):
    kind = os.environ["FAULT"]
    if module.global_rank == 1 and module.trainer.testing:
        if kind == "mismatch":
            module.all_gather(batch)  # here
        elif kind == "raise":
            raise ValueError("corrupt sample")
        else:
            os.kill(os.getpid(), signal.SIGKILL)


def killed_in_a_step(module, batch, index):
    if os.environ["FAULT"] == "kill in fit" and (module.global_rank, index) == (1, 3):
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    method, os.environ["FAULT"] = sys.argv[1:]
    strategy = "guarded_ddp" if method == "popen" else lightning_ddp_guard.GuardedDDP(start_method=method)
    trainer = Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, logger=False, enable_progress_bar=False
    )
    model = Scripted(test_step=fault, training_step=killed_in_a_step)
    if method != "spawn" or os.environ["FAULT"] == "kill in fit":  # each call costs two more interpreters there
        trainer.fit(model, loader(), loader())
    trainer.test(model, loader())
