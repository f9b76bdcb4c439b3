"""A private name that Lightning drops costs the features that list it, a line each, and never a healthy job."""

import ast
import collections
import contextlib
import importlib
import inspect
import itertools
import os
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning.pytorch
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from torchmetrics import MeanMetric

import lightning_ddp_guard
from lightning_ddp_guard import GuardedDDP, GuardWarning, TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.compat import features
from lightning_ddp_guard.loop.events import SIGNAL_HANDLERS
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader

PACKAGE = Path(lightning_ddp_guard.__file__).parent
PARTS = 8
PUBLIC = ("Trainer.strategy", "Trainer.precision_plugin", "Trainer.lightning_module", "Trainer.fit_loop")
NOT_IN_A_HEALTHY_FIT = {"predict needs equal shards", "a rank whose device is blocked may hang"}
# A name in these files that has moved costs a detail of a message.
DESCRIBING = ("callers.py", "loggers.py")
OPTIONAL = {
    # The package looks whether these are there, and goes on without them.
    *("_model_averager", "_start_method", "_ddp_kwargs", "_ddp_params_and_buffers_to_ignore", "_forward_redirection"),
    *("_resuming_from_checkpoint", "_loaded_from_state_dict", "_iterator", "_TunerExitException"),
    "_val_check_time_interval",
    *("_original_layers", "_save_distributed_checkpoint"),
    # `ddp-guard run` and `guard()` have their own check of these.
    *("_AcceleratorConnector", "_init_strategy", "_call_and_handle_interrupt"),
    *("_trainer", "_metric_attributes"),  # a change of these is no trace of the script's
    "_TrainingEpochLoop",  # in an annotation
    # Lightning has these too, but they are torch's, torchmetrics' and the package's own.
    *("_computed", "_step", "_start", "_strategy", "_Loop", "_device", "_version"),
}


def lightning_names():
    """The names of Lightning's that each feature lists, by what the user loses without it."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        if "Feature(" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
            for feature in filter(lambda value: isinstance(value, features.Feature), vars(module).values()):
                found[feature.without] = [name for name in feature.names if name.startswith(("Trainer", "Strat", "{"))]
    return found


def with_parents(name):
    module, colon, path = name.rpartition(":")
    parts = path.split(".")
    return [module + colon + ".".join(parts[:end]) for end in range(1 if colon else 2, len(parts) + 1)]


class Hidden:
    """An attribute that is there for Lightning and gone for the guard, as if both its name and its uses had changed."""

    def __init__(self, cls, name):
        self.name, self.inherited = name, inspect.getattr_static(cls, name, self)

    def __get__(self, instance, cls):
        self.refuse_the_guard()
        if instance is not None and self.name in vars(instance):
            return vars(instance)[self.name]
        if self.inherited is self and instance is None:
            return self
        if self.inherited is self:
            raise AttributeError(self.name)
        return self.inherited.__get__(instance, cls) if hasattr(self.inherited, "__get__") else self.inherited

    def __set__(self, instance, value):
        self.refuse_the_guard()
        if isinstance(self.inherited, property):
            self.inherited.fset(instance, value)
        else:
            vars(instance)[self.name] = value

    def refuse_the_guard(self):
        if sys._getframe(2).f_code.co_filename.startswith(f"{PACKAGE}{os.sep}"):
            raise AttributeError(self.name)


@contextlib.contextmanager
def hidden(owner, attribute):
    with contextlib.ExitStack() as stack:
        if inspect.ismodule(owner):
            stack.callback(setattr, owner, "__class__", type(owner))
            owner.__class__ = type("Module", (type(owner),), {})
        cls, assigns = owner if isinstance(owner, type) else type(owner), features._assigns
        stack.enter_context(mock.patch.object(cls, attribute, Hidden(cls, attribute), create=True))
        stack.enter_context(
            mock.patch.object(features, "_assigns", lambda *at: at != (cls, attribute) and assigns(*at))
        )
        yield


def logs(module, batch, index):
    module.mean.update(batch)
    module.log("mean", module.mean, on_step=False, on_epoch=True)
    module.log("first", batch[0], on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)


def fit(path=None):
    """Two steps with everything on, of which a resumed run has the second to take."""
    model = Scripted(training_step=logs, validation_step=logs)
    model.mean = MeanMetric()
    saving = ModelCheckpoint(
        "checkpoints", "{step}", every_n_train_steps=1, save_top_k=-1, enable_version_counter=False
    )
    callbacks = [saving, ValSyncCheck(), TrainSyncCheck()]
    run = trainer(
        strategy=GuardedDDP(resume=True),
        callbacks=callbacks,
        enable_checkpointing=True,
        num_sanity_val_steps=0,
        max_steps=2,
    )
    run.fit(model, loader(4), loader(2), ckpt_path=path)
    return run


def fit_without_each(part):
    """For each name: the steps taken, the lines that the user got, and the features that list the name."""
    sample, results = fit(), {}
    listing = collections.defaultdict(set)
    for without, names in lightning_names().items():
        for name in itertools.chain.from_iterable(map(with_parents, names)):
            listing[name].add(without)
    for name in sorted(name for name in listing if name not in PUBLIC and not name.endswith("__"))[part::PARTS]:
        if name in SIGNAL_HANDLERS and not features.exists(name, sample):  # this release has flags in their place
            continue
        print("without", name)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with hidden(*features.owner_of(name, sample.strategy if name.startswith("Strategy") else sample)):
                steps = fit("checkpoints/step=1.ckpt").global_step
        lines = [str(each.message) for each in caught if each.category is GuardWarning]
        if any("resume=True does nothing" in line or "stages are neither" in line for line in lines):
            lines = [line for line in lines if "its loader starts again" not in line]  # as it then does
        results[name] = steps, lines, listing[name]
    return results


@pytest.mark.parametrize("part", [0, *(pytest.param(part, marks=pytest.mark.slow) for part in range(1, PARTS))])
def test_a_healthy_job_ends_well_without_any_one_name_and_hears_once_of_each_feature(part):
    first, second = run_ranks(fit_without_each, part).values
    for name, (steps, lines, listing) in first.items():
        lost = [re.fullmatch(r"ddp-guard: an installed library lacks .*?, so (.*)\. Use .*", line)[1] for line in lines]
        assert steps == second[name][0] == 2, name
        assert len(lost) == len(set(lost)), lines
        assert lost or listing <= NOT_IN_A_HEALTHY_FIT, name


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("_sigterm_notifier_fn", {"a pre-empted job may look like a fault"}),
        ("_should_accumulate", {"TrainSyncCheck does nothing"}),
        ("_logged_outputs", {"ValSyncCheck audits without repairing"}),
        ("_should_check_val_epoch", {"ValSyncCheck does nothing"}),
        ("_num_ready_batches_reached", {"resume=True does nothing"}),
    ],
)
def test_a_name_takes_no_feature_with_it_that_does_not_use_it(name, lost):
    listing = {without for without, names in lightning_names().items() if any(name in each for each in names)}
    assert listing == lost


def words_in(path):
    """Its strings, and the attributes that it takes from other objects than `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and not (isinstance(node.value, ast.Name) and node.value.id == "self"):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_every_private_name_that_the_package_takes_from_lightning_is_in_a_feature():
    files = Path(lightning.pytorch.__file__).parent.rglob("*.py")
    defined = r"(?:def |class |self\.)(_[A-Za-z]\w+)\b(?:\(|:| =)"
    lightnings = {name for path in files for name in re.findall(defined, path.read_text())}
    paths = [path for path in PACKAGE.rglob("*.py") if path.name not in DESCRIBING]
    used = {name for path in paths for name in words_in(path)}
    listed = {part for names in lightning_names().values() for name in names for part in re.split("[.:]", name)}
    assert len(used & lightnings & listed) > 30
    assert (used & lightnings) - listed - OPTIONAL == set()
