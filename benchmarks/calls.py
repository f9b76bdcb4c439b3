"""How much of the guard's code one steady training batch runs, with everything on: python -m benchmarks.calls"""

import collections
import os
import sys
import traceback

import torch
from lightning.pytorch import Callback, LightningModule
from torch.utils.data import DataLoader

import lightning_ddp_guard
from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests.harness import run_ranks, trainer

PACKAGE = os.path.dirname(lightning_ddp_guard.__file__) + os.sep
STEADY_BATCH = 43  # past the audit of the first batches, and not one of those that are timed


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.frames = [frame.name for frame in traceback.extract_stack() if frame.filename.startswith(PACKAGE)]
        self.log("loss", loss := self.net(batch).square().mean(), sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class CallCounter(Callback):
    """Counts from the start of one batch to the start of the next. A generator counts each time it is resumed."""

    def __init__(self):
        self.calls = collections.Counter()

    def on_train_batch_start(self, run, module, batch, index):
        sys.setprofile(self.note if index == STEADY_BATCH else None)

    def note(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            self.calls[frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_code.co_name] += 1


def count():
    """The calls by file and function, and the guard's frames above `training_step`."""
    model, counter = Model(), CallCounter()
    run = trainer(strategy=GuardedDDP(resume=True), callbacks=[counter, ValSyncCheck(), TrainSyncCheck()])
    run.fit(model, DataLoader(torch.arange(8.0 * (STEADY_BATCH + 4)).view(-1, 4).sin()))
    return counter.calls, model.frames


if __name__ == "__main__":
    calls, frames = run_ranks(count).values[1]
    for (file, function), times in sorted(calls.items()):
        print(f"{times:4}  {file}  {function}")
    print(f"{calls.total()} calls in {len({file for file, _ in calls})} files")
    print(f"{len(frames)} frames above training_step: {', '.join(frames)}")
