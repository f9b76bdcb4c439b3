"""What ranks with no batch do, and the jobs in which none can go on alone."""

import copy
import os
import pickle
import signal

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.training.lockstep import reason_in_setup
from tests import nccl_timing, sharded
from tests.harness import guard_lines, run_ranks, trainer
from tests.models import marked_line
from tests.training.jobs import Net, Rows, Stream, fit, own_stream, samples_of


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"uneven": "finnish"}, ValueError, "Did you mean 'finish'"),
        ({"uneven": None}, ValueError, "finish, stop"),
        ({"ignore": ["slow-ranks"]}, ValueError, "Did you mean 'slow-rank'"),
        ({"strict": "maybe"}, ValueError, "strict"),
        ({"batch_size_fn": 32}, TypeError, "function from a batch to a count"),
        ({"unevn": "stop"}, TypeError, "Did you mean 'uneven'"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, error, words):
    with pytest.raises(error, match=words):
        TrainSyncCheck(**options)


class Noisy(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
        self.lasts = []

    def on_fit_start(self):
        pickle.dumps(copy.copy(self.trainer.callbacks))

    def training_step(self, batch, index):
        self.lasts.append(self.trainer.is_last_batch)
        return super().training_step(batch, index)


class Buckets:
    """It draws random numbers even to count its batches."""

    def __iter__(self):
        return iter(torch.randperm(9).view(3, 3).tolist())

    def __len__(self):
        return sum(1 for _ in self)


def even_data():
    dist.init_process_group("gloo")
    sizes = [[3, 2, 5, 4], [2, 6, 3, 2], [4, 4, 2, 3]][dist.get_rank()]
    jobs = [
        (lambda: DataLoader(torch.arange(31.0), 3, shuffle=True), {"accumulate_grad_batches": 3}),
        (lambda: own_stream(8, 8, 8), {"precision": "bf16-mixed"}),
        (lambda: DataLoader(Stream(samples_of(dist.get_rank(), 6 + dist.get_rank())), 4), {}),  # short last batches
        (lambda: DataLoader(Stream(samples_of(dist.get_rank(), sum(sizes)).split(sizes)), None), {"precision": 64}),
    ]
    no_sampler = {"use_distributed_sampler": False}
    jobs.append((lambda: DataLoader(own_stream(9, 9, 9).dataset.items, batch_sampler=Buckets()), no_sampler))
    results = []
    for make_loader, options in jobs:
        for checks in ([], [TrainSyncCheck(strict=True), ValSyncCheck()]):
            seed_everything(0)
            model, logger, strategy = Noisy(), Rows(), GuardedDDP() if checks else DDPStrategy()
            run = trainer(
                strategy=strategy, callbacks=checks, max_epochs=2, logger=logger, log_every_n_steps=1, **options
            )
            run.fit(model, make_loader())
            rows = [row for row in logger.rows if "count" in row]
            results.append(([value.tolist() for value in model.state_dict().values()], model.lasts, rows))
    return results


def test_on_even_data_no_bit_changes_and_nothing_is_said():
    outcome = run_ranks(even_data, ranks=3)
    for results in outcome.values:
        for stock, checked in zip(results[::2], results[1::2], strict=True):
            assert checked[:2] == stock[:2]
            assert checked[2] == [pytest.approx(row, rel=1e-6) for row in stock[2]]
    assert guard_lines(outcome.output) == []


class Watches(Callback):
    def __init__(self):
        self.ends = []

    def on_train_batch_end(self, run, module, outputs, batch, index):
        self.ends.append((batch is None, outputs["loss"].item(), run.callback_metrics["loss"].item()))


class WithStatistics(Net):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(1, momentum=None), nn.Linear(1, 1))
        self.net[1].weight.register_hook(lambda gradient: gradient * 1)

    def training_step(self, batch, index):
        self.log("own", float(index))
        return super().training_step(batch, index)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def rank_zero_runs_out():
    model, watches, logger = WithStatistics(), Watches(), Rows()
    saving = ModelCheckpoint("saved", "{step}", monitor="largest", mode="max", every_n_train_steps=1)
    options = {"enable_checkpointing": True, "enable_progress_bar": True, "logger": logger, "log_every_n_steps": 1}
    strategy = GuardedDDP(find_unused_parameters=True)
    fit(model, own_stream(2, 8, kind="list"), callbacks=[watches, saving], strategy=strategy, **options)
    state = torch.load(saving.best_model_path)["state_dict"]
    return watches.ends, state["net.0.num_batches_tracked"].item(), os.listdir("saved"), logger.rows


def test_rank_zero_without_a_batch_runs_its_hooks_and_saves_the_others_buffers():
    (ends, batches, saved, rows), (other_ends, *_) = run_ranks(rank_zero_runs_out).values
    assert [has_none for has_none, *_ in ends] == [False, True, True, True]
    assert [end[1:] for end in ends[1:]] == [end[1:] for end in other_ends[1:]]
    assert (batches, saved) == (4, ["step=4.ckpt"])
    assert [(row["count"], row.get("own")) for row in rows[:4]] == [(4, 0), (2, None), (2, None), (2, None)]


class NeedsTheBatch(Net):
    def on_train_batch_end(self, outputs, batch, index):
        len(batch)


def hook_needs_the_batch():
    trainer(callbacks=[TrainSyncCheck()]).fit(NeedsTheBatch(), own_stream(2, 6))


def test_a_hook_that_needs_the_batch_is_told_why_it_has_none():
    assert "rank 0 has no batch in this step" in run_ranks(hook_needs_the_batch).outputs[0]


class Gathers(Net):
    def loss(self, batch):
        return self.all_gather(super().loss(batch), sync_grads=True).mean()  # here


class GathersAndSkips(Gathers):
    def __init__(self, *skippers):
        super().__init__()
        self.skippers = skippers

    def training_step(self, batch, index):
        loss = self.loss(batch)
        return None if index == 1 and self.global_rank in self.skippers else loss


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class Fetches(Net):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0][:, None])


class AveragesByHand(GuardedDDP):
    def configure_ddp(self):
        pass

    def post_backward(self, closure_loss):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad.div_(self.world_size))


def in_lockstep():
    jobs = {
        "gathers": (Gathers(), own_stream(8, 4), {}),
        "sized": (Gathers(), own_stream(12, 8, kind="list"), {"val_check_interval": 0.5}),
        "empty": (Manual(), own_stream(0, 4), {"max_epochs": -1}),
        "unguarded": (Gathers(), own_stream(8, 4), {"strategy": DDPStrategy()}),
        "manual": (Manual(), own_stream(8, 4), {}),
        "fetches": (Fetches(), own_stream(8, 4, kind="list"), {}),
        "by hand": (Net(), own_stream(8, 4), {"strategy": AveragesByHand()}),
        "skips": (GathersAndSkips(1), own_stream(8, 8), {"accumulate_grad_batches": 2}),
        "all skip": (GathersAndSkips(0, 1), own_stream(8, 8), {}),
    }
    results = {}
    for name, (model, loader, options) in jobs.items():
        run, said = fit(model, loader, **{"max_epochs": 2} | options)
        results[name] = run.global_step, model.weights(), said
    return results, jobs["sized"][0].trainer.val_check_batch


def test_where_zero_gradients_cannot_pair_the_epoch_ends_with_the_shortest_and_says_why():
    (results, val_check_batch), (others, *_) = run_ranks(in_lockstep).values
    assert {name: result[:2] for name, result in results.items()} == {name: each[:2] for name, each in others.items()}
    assert [steps for steps, *_ in results.values()] == [4, 8, 0, 4, 4, 4, 4, 4, 8]
    assert "Repaired. Gradients" in results["all skip"][2]
    assert val_check_batch == 2
    reasons = {
        "gathers": "self.all_gather",
        "sized": "dropped 2 batches of rank 0",
        "empty": "after 0 batches",
        "unguarded": f"test_steps.py:{marked_line(Gathers.loss)}",
        "manual": "manual optimization",
        "fetches": "dataloader_iter",
        "by hand": "without DDP's wrapper",
        "skips": "were dropped too",
    }
    for name, words in reasons.items():
        code = "batch-skipped" if name == "skips" else "dropped-samples"
        assert all(each in results[name][2] for each in (code, words, "Not repaired")), results[name][2]


def reason_for(part):
    run, model = trainer(), Net()
    model.part = part
    run.strategy.connect(model)
    return getattr(reason_in_setup(run), "text", None)


def test_layers_that_need_every_rank_are_known_before_the_first_step():
    assert reason_for(nn.BatchNorm1d(1)) is None
    assert "SyncBatchNorm" in reason_for(nn.SyncBatchNorm(1))
    assert "sparse" in reason_for(nn.Embedding(2, 2, sparse=True))


class SkipsOne(sharded.Blocks):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        return None if (index, self.global_rank) == self.skip else loss


def sharded_job(kind):
    dist.init_process_group("gloo")
    part, results = dist.get_rank() // (dist.get_world_size() // 2), []
    batches = list(samples_of(part, 10 - 2 * part).split(2))
    skip = None if "zero" in kind else (1, 1)  # DeepSpeed refuses a step with no loss
    for own, skip_, checks in ((batches, skip, [TrainSyncCheck()]), (batches[:4], None, [])):
        model = SkipsOne()
        model.skip = skip_
        if skip and not checks:
            del own[1]
        trainer(strategy=sharded.strategy(kind), callbacks=checks).fit(model, DataLoader(Stream(torch.cat(own)), 2))
        results.append([getattr(each, "ds_tensor", each) for each in model.parameters()])
        results[-1] = [(each.to_local() if hasattr(each, "to_local") else each).tolist() for each in results[-1]]
        results += [sorted(finding["code"] for finding in check.report["findings"]) for check in checks]
    return results


@sharded.kinds
def test_a_sharded_model_ends_with_the_shortest_stream_and_drops_a_skipped_batch_everywhere(kind):
    for checked, codes, evened in sharded.on_ranks(sharded_job, kind).values:
        assert checked == evened
        assert codes == ["batch-skipped", "dropped-samples"]["zero" in kind :]


def loader_gives_none():
    loader, model = own_stream(6, 6), Net()
    loader.collate_fn = lambda samples: None if samples[0] == 1.25 else torch.stack(samples)
    return fit(model, loader)[1], model.weights()


def test_a_batch_that_the_loader_gives_as_none_is_skipped():
    (said, weights), (_, others) = run_ranks(loader_gives_none).values
    assert "rank 1 skipped 1 batch; the first was batch 1" in said
    assert weights == others


class GetsSigterm(Net):
    def on_train_batch_start(self, batch, index):
        if index == 2 and self.global_rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def told_to_end(strategy):
    run = trainer(strategy=strategy(), callbacks=[TrainSyncCheck()])
    with pytest.raises(SystemExit):
        run.fit(GetsSigterm(), own_stream(20, 20))
    return run.global_step


@pytest.mark.parametrize("strategy", [DDPStrategy, GuardedDDP])
def test_a_sigterm_on_one_rank_ends_all_after_the_same_step(strategy):
    assert run_ranks(told_to_end, strategy).values == [3, 3]


class ManyKeys(Net):
    def training_step(self, batch, index):
        for key in range(10)[:: 1 - 2 * self.global_rank]:
            self.log(f"key{key}", batch.mean() + key, sync_dist=True)
        return self.loss(batch)


def on_nccl_timing():
    samples, waits, counts = torch.arange(80.0), [], []
    dist.init_process_group("gloo")
    loader = DataLoader(samples, 2, sampler=DistributedSampler(samples, shuffle=False))
    nccl_timing.install()
    synchronize = nccl_timing.device.synchronize
    nccl_timing.device.synchronize = lambda *args: waits.append(1) or synchronize(*args)
    model = ManyKeys()
    model.on_train_batch_end = lambda *_: counts.append((nccl_timing.device.enqueued, len(waits)))
    run, _ = fit(model, loader, callbacks=[ValSyncCheck()], strategy=GuardedDDP())
    per_step = [(late - early) / 10 for early, late in zip(counts[5], counts[15], strict=True)]
    return per_step, [run.callback_metrics[f"key{key}"].item() for key in (0, 9)]


def test_ten_keys_in_any_order_take_one_collective_and_one_read_a_step():
    for (collectives, waits), values in run_ranks(on_nccl_timing).values:
        assert collectives == 2  # the step exchange, and the gradients
        assert waits == 2  # the stand-in counts both calls of `.cpu().numpy()`
        assert values == [77.5, 86.5]
