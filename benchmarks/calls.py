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
from lightning_ddp_guard.training import pace
from tests.harness import run_ranks, trainer

PACKAGE = os.path.dirname(lightning_ddp_guard.__file__) + os.sep
BATCHES = 200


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
        self.batches = []

    def on_train_batch_start(self, run, module, batch, index):
        self.batches.append(collections.Counter())
        sys.setprofile(self.note if index < BATCHES - 1 else None)

    def note(self, frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            self.batches[-1][frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_code.co_name] += 1


def count():
    """The calls of the busiest batch that is not timed, by file and function, and the frames above `training_step`."""
    pace._PERIOD_SECONDS = 1000  # however slow the machine, the first sample of the pace is the only one
    model, counter = Model(), CallCounter()
    run = trainer(strategy=GuardedDDP(resume=True), callbacks=[counter, ValSyncCheck(), TrainSyncCheck()])
    run.fit(model, DataLoader(torch.arange(8.0 * BATCHES).view(-1, 4).sin()))
    steady = [calls for calls in counter.batches[:-1] if not any("stopwatch" in file for file, _ in calls)]
    return max(steady, key=collections.Counter.total), model.frames


if __name__ == "__main__":
    calls, frames = run_ranks(count).values[1]
    for (file, function), times in sorted(calls.items()):
        print(f"{times:4}  {file}  {function}")
    print(f"{calls.total()} calls in {len({file for file, _ in calls})} files")
    print(f"{len(frames)} frames above training_step: {', '.join(frames)}")
