"""Read the hooks of one stage, and the code that runs after the Trainer call, into a ``Script``."""

import itertools
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.data.loaders import LoaderSpec
from lightning_ddp_guard.data.requirements import gathers_through_files
from lightning_ddp_guard.evaluation.scoring import source
from lightning_ddp_guard.evaluation.scoring.context import Context, Trace
from lightning_ddp_guard.evaluation.scoring.flow import Flow
from lightning_ddp_guard.evaluation.scoring.values import Form, Logged, Misuse, Source, Span, Value
from lightning_ddp_guard.records import Location, Stage
from lightning_ddp_guard.syncing.code_scan import reachable_uses, users_frames, uses_in_callers
from lightning_ddp_guard.syncing.columns import ValueSpec
from lightning_ddp_guard.syncing.uses import Use

_BATCH = Value(Source.SHARE, is_batches=True)


class Script(Struct, frozen=True):
    """What the user's code does with the outputs of one stage. The default is a script that could not be read."""

    logged: Sequence[Logged] = ()
    shown: Sequence[Location] = ()  # where one rank prints a score of its share, or gives it to a logger
    misuses: Sequence[Misuse] = ()
    gathers: Sequence[Span] = ()  # those that the reading has followed
    is_sure: bool = False  # false if other collectives may have brought the ranks' outputs together

    def calls_behind(self, spec: ValueSpec) -> list[Logged]:
        """The calls that may have logged the value. A helper's line stands for several."""
        here = [each for each in self.logged if each.hook == spec.call.hook and each.span.holds(spec.location)]
        return [each for each in here if each.name == spec.call.name] or [each for each in here if each.name is None]


def read_script(module: Any, callbacks: Sequence[object], stage: str, loaders: Sequence[LoaderSpec] = ()) -> Script:
    """``stage`` is ``train``, ``validation``, ``test`` or ``predict``. ``loaders`` are those of that stage."""
    with tolerating(Exception, when="reading the script"):
        return _Reading(module, callbacks, stage, loaders).script()
    return Script()


class _Reading:
    def __init__(self, module: Any, callbacks: Sequence[object], stage: str, loaders: Sequence[LoaderSpec]) -> None:
        self._module, self._owners, self._stage = module, (*callbacks, module), stage
        self._dealt = [spec for spec in loaders if spec.sharding and spec.sharding.deals_in_turn and spec.batch_size]
        self._trace = Trace(module, frozenset(spec.sharding.size for spec in self._dealt if spec.sharding))
        self._flow = Flow(self._trace)
        self._hooks: list[str] = []  # those that have been read

    def script(self) -> Script:
        trace, stage = self._trace, self._stage
        for stepping in (Stage.TRAIN, Stage.VALIDATION) if stage == Stage.TRAIN else (stage,):
            self._read_steps(stepping)
        if stage == Stage.PREDICT:
            self._read("write_on_epoch_end", trace.predictions)
        self._read(f"on_{stage}_epoch_end")
        self._read(f"on_{stage}_end")
        if stage == Stage.VALIDATION:
            self._read("on_train_epoch_end")
        is_sure = self._has_followed(reachable_uses(itertools.product(self._owners, self._hooks), self._module))
        in_hooks = list(trace.shown)
        self._read_caller()
        shown = trace.shown if self._has_followed(uses_in_callers()) else in_hooks
        misuses = [misuse for misuse in trace.misuses if self._matters(misuse)]
        return Script(trace.logged, shown if is_sure else [], misuses, trace.gathers, is_sure)

    def _read_steps(self, stage: str) -> None:
        self._read(f"on_{stage}_batch_start", _BATCH, in_step=True)
        outputs = self._read("training_step" if stage == Stage.TRAIN else f"{stage}_step", _BATCH, in_step=True)
        self._read(f"on_{stage}_batch_end", outputs or _BATCH, _BATCH, in_step=True)
        if stage == Stage.PREDICT:
            batch = outputs or _BATCH
            self._trace.predictions = Value(batch.source, Form.SAMPLES, is_batches=True, is_compound=batch.is_compound)

    def _read(self, hook: str, *given: Value, in_step: bool = False) -> Value | None:
        """Read the hook of the callbacks and then of the module, and return what the last of them returns."""
        self._hooks.append(hook)
        returned = None
        for owner in self._owners:
            if function := source.method(owner, hook):
                first = [Value(known=owner)] + ([] if owner is self._module else [Value(), Value(known=self._module)])
                returned = self._flow.call(function, [*first, *given], {}, Context(self._trace, hook, in_step))
        return returned

    def _read_caller(self) -> None:
        """From the Trainer call on. Its locals are left alone: a look at them would keep them all alive."""
        for frame in users_frames()[:1]:
            code = frame.f_code
            scope = {name: value for name, value in frame.f_globals.items() if name not in code.co_varnames}
            context = Context(self._trace, "", stack=(code,), scope=scope, from_line=frame.f_lineno)
            self._flow.run(self._flow.sources.statements(code), context)

    def _has_followed(self, uses: list[Use]) -> bool:
        """Whether the reading has accounted for every collective among the uses."""
        gathers = [use for use in uses if use.carries_data() or use.names[-1] == "gather_all"]
        is_known = all(any(span.holds(use.location) for span in self._trace.gathers) for use in gathers)
        return is_known and not self._trace.is_lost and not gathers_through_files(uses)

    def _matters(self, misuse: Misuse) -> bool:
        """Batches of one are samples. And beside a second gather, which may be of ids, any order will do in a file."""
        if misuse.disorder.by_batch and all(spec.batch_size == 1 for spec in self._dealt):
            return False
        is_alone = len(set(self._trace.gathers)) < 2 and self._stage in (Stage.TEST, Stage.PREDICT)
        return bool(self._dealt) and (misuse.is_paired or misuse.disorder.by_batch or is_alone)
