"""Follows a training loop that no Trainer runs, from inside torch: its loaders, DDP's forward, and each backward.

DDP makes its collectives in C++. A Trainer tells the guard when they are due, and here these wrappers do. They are on
classes and modules, so they also see a model that was wrapped before the guard began.
"""

import functools
import weakref
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.torch import data, reducer
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.compat.torch.execution import in_backward, uncompiled
from lightning_ddp_guard.monitor.collectives.intercept import caller
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.node import Node
from lightning_ddp_guard.monitor.position import Position
from lightning_ddp_guard.records import PlainStep, Stage


class PlainLoop:
    """Journals DDP's collectives, and counts each batch and backward as progress. Other threads' calls pass."""

    def __init__(self, node: Node, recorder: Recorder, position: Position) -> None:
        self._recorder, self._move, self._counts = recorder, position.move, node.me.memory.counts
        self._thread: int | None = None  # while the patches are in place
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # `backwards` as each began

    def install(self, patches: Patches) -> None:
        patches.set(self, "_thread", get_ident())
        patches.wrap(torch.autograd, "backward", uncompiled(self._run_backward))
        reducer.wrap_own_calls(patches, check=uncompiled(self._check_parameters), order=uncompiled(self._start_forward))
        data.wrap_next_batch(patches, uncompiled(self._next_batch))

    def _run_backward(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        if get_ident() != self._thread or in_backward():  # reentrant checkpointing runs one within another
            return wrapped(*args, **kwargs)
        self._recorder.hold_if_halted()
        self._counts.backwards += 1
        self._move(Stage.OTHER, PlainStep.BACKWARD)
        self._recorder.start_backward(_first_tensor(args[0] if args else kwargs.get("tensors")), caller())
        try:
            return wrapped(*args, **kwargs)
        finally:
            self._recorder.end_backward()
            self._move(Stage.OTHER)

    def _start_forward(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        """DDP comes here in each forward that needs gradients. Once, it broadcasts the order of its buckets."""
        if get_ident() != self._thread:
            return wrapped(*args, **kwargs)
        self._move(Stage.OTHER, PlainStep.FORWARD)
        self._recorder.start_reordering(caller())
        try:
            return wrapped(*args, **kwargs)
        finally:
            self._recorder.end_backward()

    def _check_parameters(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        run = functools.partial(wrapped, *args, **kwargs)
        if get_ident() != self._thread or not args or args[0] is not dist.group.WORLD:
            return run()
        return self._recorder.collective("check of the parameters", Arguments(), caller(), True, run)

    def _next_batch(self, wrapped: Proceed, iterator: object, args: Any, kwargs: Any) -> Any:
        if get_ident() != self._thread:
            return wrapped(*args, **kwargs)
        self._move(Stage.OTHER)
        self._passes.setdefault(iterator, self._counts.backwards)
        try:
            return wrapped(*args, **kwargs)
        except StopIteration:
            if self._passes.pop(iterator) < self._counts.backwards:  # so it was a training epoch
                self._counts.train_passes += 1
                self._counts.train_batches = data.batches_given(iterator)
            raise


def _first_tensor(roots: object) -> torch.Tensor | None:
    first = roots[0] if isinstance(roots, list | tuple) and roots else roots
    return first if isinstance(first, torch.Tensor) else None
