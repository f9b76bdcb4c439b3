"""What Lightning's own callbacks would forget at a restart, or refuse to go on with."""

import copy
import os
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch import pruning
from lightning_ddp_guard.compat.torch.weights import WeightCopy
from lightning_ddp_guard.loop import Order, Proceed, Subscriber, points_of
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.resuming.index import ABSENT, CheckpointIndex
from lightning_ddp_guard.resuming.points import ResumePointRecorder
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl


def keep_best_checkpoints(trainer: "pl.Trainer", states: dict[str, Any]) -> None:
    """Edit the callbacks' ``states`` before they are loaded. It is a collective.

    ModelCheckpoint drops its scores when its folder is new. And it may list a file that it did not live to write.
    """
    savers: list[Any] = [
        each for each in trainer.checkpoint_callbacks if "best_k_models" in states.get(each.state_key, {})
    ]
    paths = [path for saver in savers for path in states[saver.state_key]["best_k_models"]]
    gone = exchange("the best checkpoints", list(filter(_is_gone, paths)) if trainer.is_global_zero else [])[0]
    for saver in savers:
        state = states[saver.state_key]
        if state.get("dirpath") != saver.dirpath:
            state.update(dirpath=saver.dirpath, last_model_path="")
        scores = {path: score for path, score in state["best_k_models"].items() if path not in gone}
        if len(scores) == len(state["best_k_models"]):
            continue
        if not scores:
            del states[saver.state_key]
            continue
        ranked = sorted(scores, key=scores.__getitem__, reverse=saver.mode == "max")
        state.update(best_k_models=scores, best_model_path=ranked[0], best_model_score=scores[ranked[0]])
        state.update(kth_best_model_path=ranked[-1], kth_value=scores[ranked[-1]])


def _is_gone(path: str) -> bool:
    try:
        remote.request(path, lambda files, inner: files.info(inner))
    except OSError as error:
        return isinstance(error, ABSENT)
    return False


def prune_again(trainer: "pl.Trainer", masks: dict[str, Any]) -> None:
    """Rewinding to a lottery ticket can leave the model sharing the ticket's memory, so that is repeated too."""
    pruning.prune_again(trainer.lightning_module, masks)
    for callback in trainer.callbacks if masks else ():  # type: ignore[attr-defined]
        if getattr(callback, "_original_layers", None):
            weights = WeightCopy(trainer.lightning_module)
            callback.apply_lottery_ticket_hypothesis()
            weights.put_back()


def allow_same_config(trainer: "pl.Trainer", index: CheckpointIndex) -> None:
    """LightningCLI refuses a folder that has a config file. Let it write the same one again for an unfinished job."""
    callbacks: list[Any] = trainer.callbacks  # type: ignore[attr-defined]
    savers = [each for each in callbacks if "SaveConfigCallback" in (cls.__name__ for cls in type(each).__mro__)]
    for saver in savers:
        path, is_same = os.path.join(trainer.log_dir or "", saver.config_filename), False
        with tolerating(Exception, when="comparing the config file, if there is one"):
            if trainer.is_global_zero:
                saved = remote.request(path, lambda files, inner: files.cat_file(inner)).decode()
                is_same = saved == saver.parser.dump(saver.config, skip_none=False) and bool(index.entries()[0])
        saver.overwrite |= exchange("the config file", is_same)[0]


class LearningRateSearches(Subscriber):
    """Keeps what each LearningRateFinder found, so that a resumed run need not search again.

    A search ends by restoring a checkpoint of its own, which makes Lightning forget the one that it was to resume from.
    """

    order = Order.RESUMING

    def __init__(self, trainer: "pl.Trainer", recorder: ResumePointRecorder) -> None:
        self.found: dict[str, Any] = {}  # by the callback's key: its results, and the attributes that it set
        self.are_over = False  # until the resumed run is back at its place
        self._trainer, self._recorder = trainer, recorder

    def find_learning_rate(self, proceed: Proceed, owner: Any) -> None:
        recorder, was_paused = self._recorder, self._recorder.is_paused
        if self.are_over and was_paused:
            self._put(owner)
            return
        before, recorder.is_paused = self._rates(), True
        proceed()
        recorder.is_paused = was_paused
        if owner.optimal_lr is not None:
            rates = {name: rate for name, rate in self._rates().items() if rate != before.get(name)}
            self.found[owner.state_key] = copy.deepcopy(vars(owner.optimal_lr)), rates

    def _rates(self) -> dict[str, float]:
        module = self._trainer.lightning_module
        return {name: value for name, value in {**module.hparams, **vars(module)}.items() if type(value) is float}

    def _put(self, callback: Any) -> None:
        if callback.state_key in self.found:
            results, rates = self.found[callback.state_key]
            callback.optimal_lr = object.__new__(lightning_module(self._trainer, "tuner.lr_finder")._LRFinder)
            vars(callback.optimal_lr).update(results)
            for name, rate in rates.items():
                parsing = lightning_module(self._trainer, "utilities.parsing")
                parsing.lightning_setattr(self._trainer.lightning_module, name, rate)


SEARCHES = Feature(
    "a job with a LearningRateFinder may not resume",
    (*points_of(LearningRateSearches), "{tree}.tuner.lr_finder:_LRFinder"),
)
