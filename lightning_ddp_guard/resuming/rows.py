"""The rows that an unfinished run has logged, kept so that a restart can give them to its logger again.

CSVLogger deletes the file that it finds, and a new logger version starts empty. Loggers with a server keep their own.
"""

import functools
import io
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.loggers import file_loggers, has_rows
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.resuming.index import CheckpointIndex
from lightning_ddp_guard.resuming.points import ResumePointRecorder

if TYPE_CHECKING:
    import lightning.pytorch as pl


class LoggerRows(Subscriber):
    """Keeps rank 0's in the index. The file's first line has the loggers' folders, and each other line a row."""

    order = Order.RESUMING

    def __init__(
        self, trainer: "pl.Trainer", recorder: ResumePointRecorder, index: CheckpointIndex, attempt: str
    ) -> None:
        self._loggers = file_loggers(trainer) if trainer.is_global_zero else []
        self._were_used = list(map(has_rows, self._loggers))  # by an earlier try in this process
        self._recorder, self._index, self._name = recorder, index, f"{attempt}.rows"
        self._file: io.FileIO | None = None  # it has no buffer, which a forked child would write once more
        self._unwritten: list[str] = []

    def follow(self, scope: Scope, earlier_attempt: str, progress: tuple[int, ...]) -> None:
        """Begin with the rows that ``earlier_attempt`` had logged by that epoch, batch and phase, if there is one."""
        if not self._loggers:
            return
        self._position, folders = scope.position, [logger.log_dir for logger in self._loggers]
        with tolerating(OSError, when="opening the file of logged rows"):
            self._file = scope.enter_context(io.FileIO(self._index.local_path(self._name), "w"))
        self._write(folders)
        with tolerating(OSError, ValueError, when="reading the earlier rows, of which the last may be cut short"):
            if earlier_attempt and (lines := self._index.read(f"{earlier_attempt}.rows").splitlines()):
                self._log_again(lines, folders, progress)
        self._flush()
        for number, logger in enumerate(self._loggers):
            scope.patches.intercept(logger, "log_metrics", functools.partial(self._log, number))
        scope.subscribe(self)

    def upload(self) -> None:
        """With each checkpoint. Any thread may call it."""
        if self._file is not None:
            self._flush()
            with tolerating(OSError, when="uploading the logged rows"):
                self._index.upload(self._name, Path(self._index.local_path(self._name)).read_bytes)

    def evaluating(self, owner: Any) -> Span:
        yield None
        self._flush()

    def _log_again(self, lines: list[bytes], folders: list[str], progress: tuple[int, ...]) -> None:
        earlier_folders = json.loads(lines[0])
        if len(earlier_folders) != len(folders):
            return
        are_kept = [
            was_used or (before == now and not hasattr(logger.experiment, "metrics_file_path"))
            for logger, was_used, before, now in zip(
                self._loggers, self._were_used, earlier_folders, folders, strict=True
            )
        ]
        for row in map(json.loads, lines[1:]):
            number, logged_at, step, metrics = row
            if tuple(logged_at) <= progress:
                self._write(row)
                if not are_kept[number]:
                    self._loggers[number].log_metrics(metrics, step)

    def _log(self, number: int, proceed: Proceed, /, *args: Any, **kwargs: Any) -> None:
        if self._recorder.is_paused and self._position.in_new_epoch:  # the hooks that start the epoch run again
            return
        proceed(*args, **kwargs)
        row = dict(zip(("metrics", "step"), args, strict=False)) | kwargs
        self._write([number, self._recorder.progress_of_row(), row.get("step"), dict(row.get("metrics", {}))])
        if not self._position.owes_validation:  # a validation step that writes is taken to keep its outputs
            self._flush()

    def _write(self, line: object) -> None:
        with tolerating(Exception, when="keeping a logged row"):
            self._unwritten.append(json.dumps(line, default=lambda number: number.item()) + "\n")

    def _flush(self) -> None:
        lines, self._unwritten = self._unwritten, []
        with tolerating(OSError, ValueError, when="keeping the logged rows"):
            if self._file is not None:
                self._file.write("".join(lines).encode())
