"""Whether a checkpoint is there, whole, and the one that the index means. Nothing is unpickled to find out."""

import contextlib
import functools
import itertools
import math
import os
import pickletools
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import Name
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.resuming.index import ABSENT, ListedCheckpoint, read_patiently, remove_tree

TOKEN_PREFIX = "ddp-guard-checkpoint-"
PARTIAL = ".partial"  # ends the name of a sharded checkpoint of the guard's own, until it is whole
_METADATA = ("meta.pt", "model_states.pt")  # where FSDP and DeepSpeed keep Lightning's part of a checkpoint
_UNFINISHED = ".ddp-guard-unfinished"


class Condition(Name):
    SOUND = "sound"
    ABSENT = "absent"  # or overwritten
    DAMAGED = "damaged"


class Contents(Struct, frozen=True):
    """What can be told of a checkpoint that no index need list."""

    condition: Condition
    step: float = math.inf  # infinite in a format of the user's own
    is_claimed: bool = False  # it was saved with resume=True
    is_own: bool = False  # by the job that was asked about
    has_nan: bool = False


def condition_of(entry: ListedCheckpoint) -> Condition:
    """Raises OSError if that cannot be told."""
    return read_patiently(entry.path, functools.partial(_condition, entry), TIMING.checkpoint_look)


def contents_of(path: str, job: str) -> Contents:
    """Raises OSError if they cannot be read."""
    return read_patiently(path, functools.partial(_contents, job), TIMING.checkpoint_look)


def sizes_in(path: str) -> dict[str, int]:
    """Of a folder's files. Raises OSError."""
    return remote.request(path, _sizes)


@contextlib.contextmanager
def marked_unfinished(path: str) -> Iterator[None]:
    """A folder is rewritten file by file, with the same names and sizes. A kill in the block leaves a mark in it."""
    mark = Path(path, _UNFINISHED)
    with tolerating(OSError, when="marking a checkpoint that is rewritten, if it is a folder"):
        mark.touch()
    yield
    with tolerating(OSError, when="unmarking a checkpoint"):
        mark.unlink()


def remove(entries: Iterable[ListedCheckpoint]) -> None:
    """Unless something else has since been written there. Raises OSError."""
    for entry in entries:
        if condition_of(entry) is not Condition.ABSENT:
            remote.request(entry.path, remove_tree, TIMING.checkpoint_look)


def download(url: str, folder: str, sizes: dict[str, int]) -> None:
    """Lightning's sharded strategies load only from a local path. Raises OSError."""

    def get(files: Any, inner: str) -> None:
        for name in sizes or [""]:
            if os.pardir in name.split("/"):
                raise OSError(f"{name} is outside the checkpoint")
            target = os.path.join(folder, name).rstrip("/")
            os.makedirs(os.path.dirname(target), exist_ok=True)
            files.get_file(f"{inner}/{name}".rstrip("/"), target)

    read_patiently(url, get, max(TIMING.rescue, remote.time_for(sum(sizes.values()))))


def _sizes(files: Any, path: str) -> dict[str, int]:
    if files.info(path)["type"] != "directory":  # `isdir` would hide an error
        return {}
    return {name.removeprefix(f"{path}/"): each["size"] for name, each in files.find(path, detail=True).items()}


def _condition(entry: ListedCheckpoint, files: Any, path: str) -> Condition:
    try:
        sizes = _sizes(files, path)
    except ABSENT:
        return Condition.ABSENT
    pickled = _pickle_in(files, path, sizes)
    if pickled is not None and entry.token.encode() not in pickled:
        return Condition.ABSENT
    return Condition.SOUND if pickled and entry.sizes.items() <= sizes.items() else Condition.DAMAGED


def _contents(job: str, files: Any, path: str) -> Contents:
    try:
        pickled = _pickle_in(files, path, _sizes(files, path))
    except ABSENT:
        return Contents(Condition.ABSENT)
    if pickled is None:
        return Contents(Condition.DAMAGED)
    values, is_claimed = _scalars_in(pickled, "global_step", "is_sound"), TOKEN_PREFIX.encode() in pickled
    step, has_nan = values.get("global_step"), values.get("is_sound") is False
    return Contents(Condition.SOUND, math.inf if step is None else step, is_claimed, job.encode() in pickled, has_nan)


def _pickle_in(files: Any, path: str, sizes: dict[str, int]) -> bytes | None:
    """Lightning's part, without the tensors. It is None if that is damaged, and empty if torch did not write it."""
    holders = [name for name in sorted(sizes) if name.endswith(_METADATA) and "expert" not in name]
    if _UNFINISHED in sizes or (sizes and not holders):
        return None
    try:
        with files.open(f"{path}/{holders[0]}" if holders else path) as file:
            if not b"PK".startswith(file.read(2)):
                return b""
            with zipfile.ZipFile(file) as archive:
                return archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (zipfile.BadZipFile, StopIteration, IsADirectoryError) as error:
        if isinstance(error.__context__, OSError):  # zipfile calls a file bad when a read of it fails
            raise error.__context__ from None
        return None  # an archive's table of contents is at its end


def _scalars_in(pickled: bytes, *keys: str) -> dict[str, Any]:
    """The number, or False, that first follows each of those keys in a pickle."""
    opcodes = pickletools.genops(pickled) if pickled else ()
    constants = (False if op.name == "NEWFALSE" else arg for op, arg, _ in opcodes if not op.name.endswith("PUT"))
    values: dict[str, Any] = {}
    for key, value in itertools.pairwise(constants):
        if key in keys:
            values.setdefault(key, value)
    return values
