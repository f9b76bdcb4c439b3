"""Whether a checkpoint is there, whole, and the one that the index means. Nothing is unpickled to find out."""

import functools
import os
import zipfile
from typing import Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.records import Name
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.resuming.index import ListedCheckpoint

TOKEN_PREFIX = "ddp-guard-checkpoint-"
_METADATA = ("meta.pt", "model_states.pt")  # where FSDP and DeepSpeed keep Lightning's part of a checkpoint


class Condition(Name):
    SOUND = "sound"
    ABSENT = "absent"  # or overwritten
    DAMAGED = "damaged"


def condition_of(entry: ListedCheckpoint) -> Condition:
    try:
        return remote.request(
            entry.path, functools.partial(_inspect, token=entry.token, sizes=entry.sizes), TIMING.checkpoint_look
        )
    except OSError:
        return Condition.ABSENT


def is_unclaimed(path: str) -> bool:
    """Whether it is whole, and was written without ``resume=True``: so nothing says whose it is."""

    def look(files: Any, inner: str) -> bool:
        sizes = _sizes(files, inner)
        return _inspect(files, inner, TOKEN_PREFIX, sizes) is Condition.ABSENT and bool(files.exists(inner))

    try:
        return remote.request(path, look, TIMING.checkpoint_look)
    except OSError:
        return False


def sizes_in(path: str) -> dict[str, int]:
    """Of a folder's files. Raises OSError."""
    return remote.request(path, _sizes)


def download(url: str, folder: str, sizes: dict[str, int]) -> None:
    """Lightning's sharded strategies load only from a local path. Raises OSError."""

    def get(files: Any, inner: str) -> None:
        for name in sizes or [""]:
            if os.pardir in name.split("/"):
                raise OSError(f"{name} is outside the checkpoint")
            target = os.path.join(folder, name).rstrip("/")
            os.makedirs(os.path.dirname(target), exist_ok=True)
            files.get_file(f"{inner}/{name}".rstrip("/"), target)

    remote.request(url, get, max(TIMING.rescue, remote.time_for(sum(sizes.values()))))


def _sizes(files: Any, path: str) -> dict[str, int]:
    if not files.isdir(path):
        return {}
    return {name.removeprefix(f"{path}/"): each["size"] for name, each in files.find(path, detail=True).items()}


def _inspect(files: Any, path: str, token: str, sizes: dict[str, int]) -> Condition:
    if not files.exists(path):
        return Condition.ABSENT
    holder = next((f"{path}/{name}" for name in sizes if name.endswith(_METADATA)), path)
    try:
        with files.open(holder) as file, zipfile.ZipFile(file) as archive:
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    except (zipfile.BadZipFile, StopIteration, FileNotFoundError, IsADirectoryError):
        return Condition.DAMAGED  # an archive's table of contents is at its end
    if token.encode() not in pickled:
        return Condition.ABSENT
    return Condition.SOUND if sizes.items() <= _sizes(files, path).items() else Condition.DAMAGED
