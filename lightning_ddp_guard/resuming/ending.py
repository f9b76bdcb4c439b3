"""A run is finished when its script ends well, and not when ``fit`` returns: a fault in ``test`` loses no training.

It works in the script's own process, which under ``spawn`` and ``fork`` is the ranks' parent.
"""

import functools
import os

from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.processes import before_joining_threads, last_uncaught, on_exit_with_error
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import files, job, launches, lease
from lightning_ddp_guard.resuming.index import CheckpointIndex, ListedCheckpoint
from lightning_ddp_guard.resuming.launches import IndexLocation

_MOST_WAITING = 10  # each may keep a checkpoint on the disk, and a sweep makes fits without end


class TrainedRun(Struct, frozen=True):
    """A run whose ``fit`` has returned, as the first rank of a node knows it."""

    location: IndexLocation
    job_anywhere: str
    attempts: list[str]  # the last is the present one
    rescues: list[ListedCheckpoint]
    leads: bool  # this is rank 0's node. Another clears only a disk of its own

    def finish(self) -> None:
        """The job's next run starts afresh."""
        index = CheckpointIndex(self.location.report_dir, self.location.job)
        try:
            if index.remove(self.attempts, TIMING.checkpoint_look, only_locally=not self.leads):
                launches.forget(self.job_anywhere)
        except OSError as error:
            say(f"ddp-guard: warning: the next run may take this one for unfinished: {index.report_dir}: {error}")
            return
        with tolerating(OSError, when="removing the rescues of a finished run"):
            files.remove(self.rescues if self.leads else ())


class _Script:
    """The trained runs of one process, and what is known of how it ends."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.runs: list[TrainedRun] = []
        self.has_failed = False
        self._earlier_error = last_uncaught()
        on_exit_with_error(functools.partial(note_outcome, has_failed=True))
        before_joining_threads(self._end)

    def _end(self) -> None:
        if os.getpid() != self.pid:  # a forked child, such as a loader's worker
            return
        has_failed = self.has_failed or last_uncaught() is not self._earlier_error
        for run in self.runs:
            if not has_failed:
                run.finish()
            elif run.leads:
                lease.release(CheckpointIndex(run.location.report_dir, run.location.job), run.attempts[-1])


_script: _Script | None = None


def finish_with_script(run: TrainedRun) -> None:
    global _script
    if job.is_hosted():  # the process of a notebook or a Ray worker outlives the user's code
        run.finish()
        return
    if _script is None or _script.pid != os.getpid():
        _script = _Script()
    if run.leads:
        lease.renew(CheckpointIndex(run.location.report_dir, run.location.job), run.attempts[-1])
    _script.runs.append(run)
    if len(_script.runs) > _MOST_WAITING:
        _script.runs.pop(0).finish()


def note_outcome(*, has_failed: bool) -> None:
    """Of a Trainer call. A script whose last one failed has not ended well, however it goes on to exit."""
    if _script is not None:
        _script.has_failed = has_failed
