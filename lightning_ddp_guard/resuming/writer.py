"""Writes a checkpoint of the guard's own, from one rank or from all together. A half-written one never has its name."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_ddp_guard._deadlines import now
from lightning_ddp_guard._errors import GuardError, log, tolerating
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch.raw_shards import FLAT
from lightning_ddp_guard.compat.torch.sharding import blocks_of
from lightning_ddp_guard.compat.torch.weights import first_unsound
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.records import Stage
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import replacing
from lightning_ddp_guard.reporting.publishing import shown
from lightning_ddp_guard.resuming import blocked_shards
from lightning_ddp_guard.resuming.files import PARTIAL
from lightning_ddp_guard.resuming.saving import Saver
from lightning_ddp_guard.resuming.swapped_weights import SwappedWeights
from lightning_ddp_guard.syncing.exchange import exchange

T = TypeVar("T")


class NotSaved(RuntimeError):
    """Every rank that took part raises it, with the same cause."""


class Team:
    """The ranks that write together. This one is a rank by itself."""

    def gather(self, mine: T) -> list[T]:
        return [mine]

    def each(self, work: Callable[[], object], *, takes_part: bool = True) -> None:
        """Every rank that takes part does the work. If it fails on any, all raise NotSaved."""
        failure = ""
        try:
            if takes_part:
                work()
        except (GuardError, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # as torch's CheckpointException is
            log.debug("A part of saving failed", exc_info=True)
            failure = str(error) or type(error).__name__
        if first := next(filter(None, self.gather(failure)), None):
            raise NotSaved(first)


class AllRanks(Team):
    def gather(self, mine: T) -> list[T]:
        return exchange("the guard's checkpoint", mine)


class SideGroup(AllRanks):
    """All ranks, through a new group on the CPU, for when the job's own are blocked."""

    def __init__(self) -> None:
        self.group = dist.new_group(backend="gloo")

    def gather(self, mine: T) -> list[T]:
        everyone = [mine] * dist.get_world_size()
        dist.all_gather_object(everyone, mine, group=self.group)
        return everyone


class CheckpointWriter(Subscriber):
    """It follows the validations, in which the model may hold other weights. It works on any thread."""

    order = Order.RESUMING

    def __init__(self, scope: Scope, saver: Saver | None) -> None:
        self.is_sharded = kind_of(type(scope.trainer.strategy)) is not StrategyKind.DDP
        self._trainer, self._position, self._saver = scope.trainer, scope.position, saver
        self._swapped: SwappedWeights | None = None  # during the validation after a training batch
        scope.subscribe(self)

    def evaluating(self, owner: Any) -> Span:
        if self._position.stage is Stage.TRAIN:
            with tolerating(RuntimeError, when="sampling the weights"):
                self._swapped = SwappedWeights(self._trainer)
        yield None
        self._swapped = None  # not after an error, which a rescue may follow

    def starting_pass(self) -> Span:
        yield None
        if self._swapped is not None:
            self._swapped.batches_begin()

    def take_state(self, team: Team, to_host: Callable[[dict[str, Any]], dict[str, Any]] | None) -> dict[str, Any]:
        """``to_host`` moves the state there, where it is then checked. Raises NotSaved if it is not sound."""
        state: dict[str, Any] = {}
        team.each(
            lambda: self._settle_weights(is_raw=isinstance(team, SideGroup) and blocked_shards.is_raw(self._trainer))
        )
        team.each(lambda: state.update(checkpoint.dump(self._trainer)))
        weights = dict(self._trainer.lightning_module.named_parameters())
        if to_host is not None:
            state = to_host(state)
            weights = {
                name: each
                for name, each in checkpoint.trained_weights(state).items()
                if name in weights or name.startswith(FLAT)
            }
        if unsound := next(filter(None, team.gather(first_unsound(weights))), None):
            raise NotSaved(f"the parameter {unsound} is already NaN or infinite")
        if self._position.owes_validation:
            checkpoint.resume_before_validation(state)
        else:
            checkpoint.resume_before_batch(state, self._position.in_new_epoch)
        return state

    def _settle_weights(self, *, is_raw: bool) -> None:
        needs_blocks = self.is_sharded and (self._swapped is not None or not is_raw)
        if needs_blocks and (blocks := blocks_of(self._trainer.strategy.model)):
            blocks.reset()  # the main thread may be held in the middle of a forward
        if self._swapped is not None:
            self._swapped.restore()
        if self._saver is not None and self._saver.recorder.have_hooks_changed_weights():
            raise RuntimeError("a hook has changed the weights, and a resumed run would call it again")

    def store(self, state: dict[str, Any], team: Team, report_dir: str, name: str, deadline: float) -> str:
        """Write and list it as ``name`` under ``report_dir``. Returns where it is, or raises NotSaved."""
        twin, rank = remote.local_twin(report_dir), self._trainer.global_rank
        local, url = os.path.join(twin, name), os.path.join(report_dir, name)
        speaks = not isinstance(team, AllRanks) or (self._trainer.local_rank if self.is_sharded else rank) == 0
        if self.is_sharded:
            self._write_shards(dict(state), team, local)
        else:
            team.each(lambda: self._write_file(state, local), takes_part=speaks)
        team.each(lambda: self._list(state, local), takes_part=speaks)
        if not remote.is_url(report_dir):
            return shown(local)
        try:
            team.each(lambda: remote.upload(local, url, deadline - now()), takes_part=speaks)
        except NotSaved as error:
            return f"{shown(local)} on {socket.gethostname()}. It did not reach {url}: {str(error)[:200]}."
        team.each(lambda: self._list(state, url), takes_part=speaks)
        team.each(lambda: remote.discard(local, twin), takes_part=speaks)
        return url

    def _write_file(self, state: dict[str, Any], path: str) -> None:
        with replacing(path) as scratch:
            checkpoint.write(self._trainer, state, scratch)

    def _write_shards(self, state: dict[str, Any], team: Team, path: str) -> None:
        trainer, unfinished = self._trainer, path + PARTIAL
        write = functools.partial(trainer.strategy.save_checkpoint, state, unfinished)
        if isinstance(team, SideGroup):
            write = functools.partial(blocked_shards.write, trainer, state, unfinished, team.group)
        team.each(lambda: os.makedirs(os.path.dirname(path), exist_ok=True))
        try:
            team.each(write)
        except NotSaved:
            remote.discard(unfinished, path)
            raise

        def rename() -> None:
            with contextlib.suppress(FileNotFoundError):  # no error: another node shares the disk, or wrote alone
                os.rename(unfinished, path)

        team.each(rename, takes_part=trainer.local_rank == 0)

    def _list(self, state: dict[str, Any], path: str) -> None:
        if self._saver is not None and (listed := self._saver.list_checkpoint(state, path)):
            self._saver.remove_overtaken_rescues(listed)
