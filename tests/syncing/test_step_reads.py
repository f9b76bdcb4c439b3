"""A script that reads an evaluation step's synced value gets that of all ranks."""

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from lightning_ddp_guard import ValSyncCheck
from tests.harness import run_ranks, trainer
from tests.training.jobs import Rows, Stream


class Reads(LightningModule):
    def __init__(self, reads):
        super().__init__()
        self.reads, self.read = reads, []

    def validation_step(self, batch):
        self.log("total", batch.sum(), on_step=True, on_epoch=True, reduce_fx="sum", sync_dist=True)

    def on_validation_batch_end(self, outputs, batch, index):
        if (self.global_rank, index) in self.reads:
            self.read.append(self.trainer.logged_metrics["total_step"].item())


def reading():
    dist.init_process_group("gloo")
    results, samples = [], torch.tensor([[1.0, 2, 3], [10, 20]][dist.get_rank()])
    for reads in ([(0, 0), (0, 1), (0, 2), (1, 0), (1, 1)], [(0, 0), (0, 2)], [(0, 1), (1, 0)]):
        model, logger = Reads(reads), Rows()
        run = trainer(callbacks=[ValSyncCheck()], logger=logger)
        (scores,) = run.validate(model, DataLoader(Stream(samples)), verbose=False)
        results.append((model.read, scores, [row["total_step"] for row in logger.rows if "total_step" in row]))
    return results


def test_whichever_ranks_read_it_in_whichever_steps():
    first, second = run_ranks(reading).values
    assert [read for read, *_ in first] == [[11, 22, 3], [11, 3], [22]]
    assert [read for read, *_ in second] == [[11, 22], [], [11]]
    assert [rest for _, *rest in first] == [[{"total_epoch": 36}, [11, 22, 3]]] * 3
