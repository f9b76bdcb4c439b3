"""The two ways in which Lightning ends a job from outside its loops. The guard has a word before each."""

from collections.abc import Callable
from typing import Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.monitor.guard import Guard


def defer_to_guard(guard: Guard, trainer: Any) -> None:
    def handle_signal(wrapped: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if guard.thread is not None:  # Lightning keeps its handlers after the call, and a forked child inherits them
            guard.interrupt()
        return wrapped(*args, **kwargs)

    def check_children(wrapped: Callable[..., Any], observer: object, args: Any, kwargs: Any) -> Any:
        """Lightning's launcher kills all ranks once one has failed. Let the report and the rescue come first."""
        if guard.thread is not None and private.a_child_failed(observer) and guard.await_verdict(TIMING.launcher_kill):
            return False  # its next look comes in a few seconds: by then the ranks have raised GuardError
        return wrapped(*args, **kwargs)

    private.wrap_signal_handlers(guard.patches, trainer, handle_signal)
    private.wrap_launcher_kill(guard.patches, trainer, check_children)
