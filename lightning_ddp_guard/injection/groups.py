"""Guards a process group that no Trainer makes, from ``init_process_group`` until it is destroyed or the process ends.

The group is made under the start-up checks, and then an unasked ``guard()`` block is opened. No ``with`` statement is
there to close it, so Python's exit hooks do.
"""

import atexit
import contextlib
import functools
import inspect
import multiprocessing.util
import os
import sys
import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.boot import TRAIN_CHECK
from lightning_ddp_guard.compat.processes import before_joining_threads, last_uncaught
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.injection import leave_receipt
from lightning_ddp_guard.monitor import process
from lightning_ddp_guard.preflight.checks import gpus
from lightning_ddp_guard.preflight.checks.launcher import number
from lightning_ddp_guard.preflight.network import ports
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import Library, Placement, libraries
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.preflight.rollcall.process_group import is_watching_init, watching_init
from lightning_ddp_guard.records import Incident, Stage
from lightning_ddp_guard.reporting.folder import report_dir
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.standalone import Block
from lightning_ddp_guard.strategies.call import calls


def make_guarded(init: "functools.partial[Any]", settings: Settings) -> Any:
    """``init`` is the script's call of ``init_process_group``."""
    backend = _backend_of(init)
    has_own_guard = Block.asked or calls or is_watching_init()
    if has_own_guard or dist.is_initialized() or not libraries(backend):  # a "fake" group, for one, has no peers
        return init()
    _end_block(None)  # its group was aborted, or destroyed by another thread
    leave_receipt()
    with contextlib.ExitStack() as checks:
        patches = Patches()
        checks.callback(patches.undo)
        c10d.before_new_store(patches, functools.partial(_call_roll, checks, settings, backend))
        if settings.port_range:  # a group that meets through a file or a store of its own has no roll call
            ports.confine(settings.port_range)
        result = init()
    if dist.get_rank() == 0:
        _say_what_needs_a_trainer(settings)
    _open_block(settings)
    return result


def _backend_of(init: "functools.partial[Any]") -> str:
    arguments = dict(zip(inspect.signature(init.func).parameters, init.args, strict=False)) | init.keywords
    backend = str(arguments.get("backend") or "undefined").lower()
    if backend == "undefined":
        return Library.NCCL if torch.cuda.device_count() else Library.GLOO
    return backend


def _call_roll(
    checks: contextlib.ExitStack,
    settings: Settings,
    backend: str,
    master: tuple[str, int],
    rank: int,
    size: int,
    timeout: timedelta,
) -> None:
    """Hold the roll call, and watch over the rest of ``init_process_group`` until ``checks`` is closed."""

    def blame_gpus(error: Exception) -> Incident | None:
        return gpus.blame(error, rank) if Library.NCCL in backend else None

    per_node = number(os.environ, "LOCAL_WORLD_SIZE") or 1
    place = Placement(rank, size, *master, backend, per_node=per_node, port_range=settings.port_range)
    limit = settings.limit(Stage.STARTUP) or timeout.total_seconds()
    call = checks.enter_context(RollCall(place, Publisher(report_dir(settings.report_dir)), settings.warn_after, limit))
    call.run()
    checks.enter_context(watching_init(call, blame_gpus))


def _say_what_needs_a_trainer(settings: Settings) -> None:
    asked = {"--resume": settings.resume, "--train-check": os.getenv(TRAIN_CHECK), "DDP_GUARD_RESCUE": settings.rescue}
    if options := [option for option, is_on in asked.items() if is_on]:
        say(
            f"ddp-guard: warning: {' and '.join(options)} cannot act without a Lightning Trainer, and this job has "
            "made its process group without one. Only a Trainer call that comes later is served."
        )
    stages = [] if settings.stage_timeouts == "auto" else set(settings.stage_timeouts) - {Stage.STARTUP, Stage.OTHER}
    if stages:
        say(
            f"ddp-guard: warning: the limit of {' and '.join(sorted(stages))} acts only in a Lightning Trainer or a "
            "stage() of that name. All other code is in the stage `other`."
        )


def _open_block(settings: Settings) -> None:
    if threading.current_thread() is not threading.main_thread():  # it may end, or leave the training to another
        if dist.get_world_size() == 1:
            return
        process.note_failure(f"rank {dist.get_rank()} has made its process group on another thread than the main one")
    Block.unasked = block = Block(settings)
    block.open()
    if block.guard is None:
        block.close(None)
    if multiprocessing.parent_process() is None:
        atexit.unregister(_end_block)
        atexit.register(_end_block, None)  # after the monitor's own hook, so that it runs before
    else:  # a child of multiprocessing may run no other hook
        multiprocessing.util.Finalize(None, _end_in_child, exitpriority=sys.maxsize)


def _end_block(error: BaseException | None) -> None:
    """The incident has been printed, and the monitor's own exit hook sees to the status."""
    if Block.unasked is not None:
        with contextlib.suppress(GuardError):
            Block.unasked.close(error)


def _end_on_error() -> None:
    """At once, since the script's threads may never end. A healthy script's may still be making collectives."""
    if error := last_uncaught():
        _end_block(error)


def _end_in_child() -> None:
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):  # torch.multiprocessing turns an exception into one
        error = (error.__context__ or error) if error.code else None
    guard = Block.unasked.guard if Block.unasked else None
    _end_block(error)
    if guard and (error or guard.incident):
        guard.leave()


before_joining_threads(_end_on_error)
