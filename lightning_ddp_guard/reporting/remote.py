"""Folders that fsspec reaches by a URL, such as ``s3://bucket/reports``.

A server may be down or slow, so every request has a deadline. A file is written to the local disk first, and that copy
goes only once the server has the file. fsspec is slow to import, and its back ends raise errors of every class: here it
is imported on first use, and they all become OSError.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

T = TypeVar("T")


def is_url(path: str) -> bool:
    return "://" in path


def local_twin(report_dir: str) -> str:
    """Where the files of ``report_dir`` are first written: the folder itself, unless it is remote."""
    if not is_url(report_dir):
        return report_dir
    return os.path.abspath("ddp_guard" if os.access(".", os.W_OK) else Path(tempfile.gettempdir(), "ddp_guard"))


def request(path: str, action: Callable[["AbstractFileSystem", str], T], seconds: float = TIMING.remote) -> T:
    """Call ``action`` with the file system of ``path``, local or not, and the path within it. Raises OSError."""

    def call() -> T:
        import fsspec

        try:
            files, inner = fsspec.core.url_to_fs(path)
            files.invalidate_cache()  # other processes write there too
            return action(files, inner)
        except OSError:
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error

    return within(seconds, call)


def write_bytes(url: str, data: bytes, seconds: float = TIMING.remote) -> None:
    """Raises OSError."""

    def write(files: "AbstractFileSystem", path: str) -> None:
        make_parent(files, path)
        files.pipe_file(path, data)

    request(url, write, seconds)


def upload(local: str, url: str, most_seconds: float) -> None:
    """Copy a file or a folder, in a time that suits its size. Raises OSError."""
    sources = [Path(local)] if os.path.isfile(local) else [path for path in Path(local).rglob("*") if path.is_file()]

    def put(files: "AbstractFileSystem", root: str) -> None:
        for source in sources:
            target = root + str(source).removeprefix(str(Path(local)))
            make_parent(files, target)
            files.put_file(str(source), target)

    request(url, put, min(most_seconds, time_for(sum(source.stat().st_size for source in sources))))


def time_for(size: int) -> float:
    """The seconds allowed for moving that many bytes."""
    return TIMING.remote + size / 1e9 * TIMING.remote_gigabyte


def discard(local: str, twin: str) -> None:
    """Remove a local copy, and the folders up to ``twin`` that this leaves empty."""
    with tolerating(OSError, when="removing a local copy, whose folder may hold more"):
        if os.path.isdir(local):
            shutil.rmtree(local)
        else:
            os.unlink(local)
        for folder in Path(local).parents:
            if folder.is_relative_to(twin):
                folder.rmdir()


def make_parent(files: "AbstractFileSystem", path: str) -> None:
    """An object store has no folders, and would take this for a request to create the bucket."""
    if not files.async_impl:
        files.makedirs(os.path.dirname(path), exist_ok=True)
