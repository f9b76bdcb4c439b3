"""Changes that are proposed for Lightning, imitated on the installed release, and harms that its own tests showed."""

import functools
import inspect
import os
import signal
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import progress, training_epoch_loop
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.trainer.connectors import signal_connector
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, GuardWarning, TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.loop.tracker import HookCalls
from tests.harness import guard_lines, run_ranks, trainer
from tests.models import Scripted, Shards, loader
from tests.resuming import jobs


def everything_on(*callbacks, **options):
    warnings.filterwarnings("error", ".*an installed library lacks", GuardWarning)
    return trainer(
        strategy=GuardedDDP(resume=True), callbacks=[*callbacks, ValSyncCheck(), TrainSyncCheck()], **options
    )


# A function gains a keyword


def with_a_new_keyword():
    """Each wrapped function of Lightning's is called with `novel`. Returns whether it came through, if any call did."""
    wrap, arrivals = Patches.wrap, {}

    def wrap_between(patches, owner, name, wrapper):
        home = getattr(owner, "__module__", None) or getattr(owner, "__name__", "")
        if not home.startswith("lightning") or isinstance(inspect.getattr_static(owner, name), property):
            return wrap(patches, owner, name, wrapper)

        def caller(wrapped, instance, args, kwargs):
            def callee(*args, novel=False, **kwargs):
                arrivals.setdefault(name, set()).add(novel)
                return wrapped(*args, **kwargs)

            known = inspect.signature(wrapped)
            added = inspect.Parameter("novel", inspect.Parameter.KEYWORD_ONLY, default=False)
            parameters = sorted([*known.parameters.values(), added], key=lambda each: each.kind)
            callee.__name__, callee.__signature__ = name, known.replace(parameters=parameters)
            return wrapper(callee, instance, args, {**kwargs, "novel": True})

        return wrap(patches, owner, name, caller)

    def noting_between(hooks, call, of_callbacks, noting=HookCalls._noting):
        def callee(*args, novel=False, **kwargs):
            arrivals.setdefault(call.__name__, set()).add(novel)
            return call(*args, **kwargs)

        return functools.partial(noting(hooks, callee, of_callbacks), novel=True)

    with mock.patch.object(Patches, "wrap", wrap_between), mock.patch.object(HookCalls, "_noting", noting_between):
        saving = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1)
        for path in (None, "checkpoints/step=1.ckpt"):
            run = everything_on(saving, enable_checkpointing=True, max_epochs=2)
            run.fit(Scripted(), DataLoader(Shards(3, 2)), loader(3), ckpt_path=path)
        run.test(Scripted(), loader(3), verbose=False)
        run.predict(Scripted(), loader(4))
    return run.global_step, arrivals


def test_every_wrapper_passes_on_a_keyword_that_it_does_not_know():
    for steps, arrivals in run_ranks(with_a_new_keyword).values:
        assert steps == 6
        assert {"metrics", "update_metrics", "advance", "dump_checkpoint", "_call_strategy_hook"} <= set(arrivals)
        assert [name for name, arrived in arrivals.items() if arrived != {True}] == []


# Scheduler configs are dicts, and a batch is counted before on_train_batch_end


class DictConfig(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]


class CountsEarly(progress._BatchProgress):
    def increment_processed(self):
        super().increment_processed()
        super().increment_completed()

    def increment_completed(self):
        pass


def imitate_dicts_and_early_count():
    set_up, init = Strategy.setup_optimizers, training_epoch_loop._TrainingEpochLoop.__init__

    def setup_optimizers(strategy, *args):
        set_up(strategy, *args)
        configs = strategy.lr_scheduler_configs
        strategy.lr_scheduler_configs = [DictConfig(each if isinstance(each, dict) else vars(each)) for each in configs]

    def init_loop(loop, *args, **kwargs):
        init(loop, *args, **kwargs)
        loop.batch_progress = CountsEarly()

    Strategy.setup_optimizers, training_epoch_loop._TrainingEpochLoop.__init__ = setup_optimizers, init_loop


def resumed_from_each_step():
    imitate_dicts_and_early_count()
    options = {"every": 1, "max_epochs": 1, "val_check_interval": 3, "noisy": False, "data": "stream"}
    unbroken, _ = jobs.fit(**options)
    paths = sorted(Path("checkpoints").iterdir())
    torch.distributed.barrier()
    return [jobs.fit(None, path, **options)[0] == unbroken for path in paths]


def test_a_resume_is_exact_with_dicts_for_configs_and_a_batch_that_is_counted_early():
    assert run_ranks(resumed_from_each_step).values == [[True] * 3] * 2


def validations_after_a_stock_checkpoint():
    imitate_dicts_and_early_count()
    saving = ModelCheckpoint("checkpoints", "{step}", every_n_train_steps=2, save_top_k=-1)
    options, steps = {"val_check_interval": 2, "num_sanity_val_steps": 0, "enable_checkpointing": True}, []
    trainer(strategy=DDPStrategy(), callbacks=[saving], **options).fit(Scripted(), loader(12), loader(2))
    model = Scripted(on_validation_end=lambda module: steps.append(module.global_step))
    everything_on(**options).fit(model, loader(12), loader(2), ckpt_path="checkpoints/step=2.ckpt")
    return steps


def test_a_stock_checkpoint_whose_batch_was_counted_early_goes_on_with_the_next_batch():
    assert run_ranks(validations_after_a_stock_checkpoint).values == [[4, 6]] * 2


# Signal handlers only set a flag, which a callback acts on


class SignalFlag:
    state = False

    def __call__(self, number, frame):
        self.state = True


class ActsOnFlags(Callback):
    def on_before_backward(self, run, module, loss):
        connector = run._signal_connector
        connector.received_sigterm |= connector.sigterm_flag.state
        if connector.requeue_flag.state:
            connector.requeue_flag.state = False
            run.save_checkpoint("hpc.ckpt")
            run.should_stop = True


def imitate_flags():
    def register(connector):
        connector.sigterm_flag, connector.requeue_flag = SignalFlag(), SignalFlag()
        for number, flag in ((signal.SIGTERM, connector.sigterm_flag), (signal.SIGUSR1, connector.requeue_flag)):
            connector._original_handlers[number] = signal.signal(number, flag)

    signal_connector._SignalFlag = SignalFlag
    signal_connector._SignalConnector.register_callback = lambda connector: None  # ActsOnFlags stands in
    signal_connector._SignalConnector.register_signal_handlers = register
    for name in {"_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"} & set(vars(signal_connector._SignalConnector)):
        delattr(signal_connector._SignalConnector, name)


def signalled(number, ranks):
    def signal_self(module, batch, index):
        if module.global_step == 2 and not module.trainer.ckpt_path:
            module.trainer.strategy.barrier()  # a rank that heard of it before this step might stop a step later
            if module.global_rank in ranks:
                os.kill(os.getpid(), number)

    imitate_flags()
    run, status = everything_on(ActsOnFlags(), enable_checkpointing=True), "returned"
    try:
        run.fit(Scripted(training_step=signal_self), loader(12))
    except SystemExit:
        status = "exited"
    return status, run.global_step


def test_a_sigterm_that_only_sets_a_flag_on_one_rank_ends_all_after_the_same_step():
    outcome = run_ranks(signalled, signal.SIGTERM, [1])
    assert outcome.values == [("exited", 3)] * 2
    start, end = guard_lines(outcome.output)
    assert start == "ddp-guard: starting afresh: this job has no unfinished run."
    assert end.startswith("ddp-guard: pre-empted by SIGTERM at step 3. Training state saved")


def test_a_requeue_that_lets_fit_return_leaves_the_run_unfinished(tmp_path):
    assert run_ranks(signalled, signal.SIGUSR1, [0, 1], folder=tmp_path).values == [("returned", 3)] * 2
    requeued = run_ranks(signalled, signal.SIGUSR1, [0, 1], folder=tmp_path)
    assert requeued.values == [("returned", 6)] * 2
    assert "resuming from" in requeued.output


class _SignalHandlerCallback(Callback):
    def __init__(self):
        for hook in (name for name in dir(Callback) if name.startswith("on_")):
            setattr(self, hook, lambda *args, **kwargs: None)


def one_fold(fold):
    steps = []

    class Fold(Scripted):
        def train_dataloader(self):
            return loader(12 + 4 * fold)

        def on_train_batch_start(self, batch, index):
            steps.append(self.global_step)
            if (fold, self.global_rank, self.global_step) == (0, 1, 2):
                raise ValueError("a passing fault")

    everything_on(_SignalHandlerCallback()).fit(Fold())
    return steps[0]


def test_the_callback_that_looks_for_signals_lets_another_fold_start_afresh(tmp_path):
    assert "Training state saved" in run_ranks(one_fold, 0, folder=tmp_path).output
    second = run_ranks(one_fold, 1, folder=tmp_path)
    assert (second.codes, second.returned) == ([0, 0], {0: 0, 1: 0})
    assert "differs in the training data" in second.output


# From Lightning's own tests


def one_step_and_no_batch():
    model, outputs = Scripted(), []
    model.unused = torch.nn.Linear(1, 1)
    run = everything_on(fast_dev_run=True)
    run.fit(model, loader(4), loader(4))

    class Keeps(Callback):
        def on_train_batch_end(self, run, module, output, batch, index):
            outputs.append(output)

    everything_on(Keeps()).fit(Scripted(), loader(4, collate_fn=lambda samples: None))
    return "val_loss" in run.callback_metrics, outputs


@pytest.fixture(scope="module")
def as_in_stock():
    return run_ranks(one_step_and_no_batch).values


def test_a_run_of_one_step_validates_though_a_parameter_is_unused(as_in_stock):
    assert [validated for validated, _ in as_in_stock] == [True, True]


def test_a_batch_that_is_none_on_all_ranks_has_none_for_outputs(as_in_stock):
    assert [outputs for _, outputs in as_in_stock] == [[None, None]] * 2
