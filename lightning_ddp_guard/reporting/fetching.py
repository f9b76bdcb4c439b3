"""A local copy of the reports at a URL, for ``explain`` and ``status``. Checkpoints are not fetched."""

import contextlib
import fnmatch
import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.records.opening import Unreadable
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import DEFAULT_REPORT_DIR, END_FILE, EVENTS_FILE, INCIDENT_FILE, STATUS_FILE

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_MOST_RUNS = 20  # the newest, by their names


@contextlib.contextmanager
def fetched(path: str) -> Iterator[str]:
    """Yield a local path that stands for ``path``. An ``Unreadable`` from the block names the URL again."""
    if not remote.is_url(path):
        yield path
        return
    url = path.rstrip("/")
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, os.path.basename(url))
        try:
            size = remote.request(url, lambda files, inner: files.info(inner)["size"] or 0)
            seconds = TIMING.remote + remote.time_for(size)
            remote.request(url, lambda files, inner: _copy(files, inner, local), seconds)
        except FileNotFoundError:
            raise Unreadable(f"{url} does not exist; a healthy run leaves nothing behind.") from None
        except OSError as error:
            raise Unreadable(f"{url} cannot be read: {error}.") from None
        try:
            yield local
        except Unreadable as error:
            raise Unreadable(str(error).replace(local, url)) from None


def _copy(files: "AbstractFileSystem", path: str, local: str) -> None:
    if not files.isdir(path):
        files.get_file(path, local)
        return
    os.makedirs(local)
    if files.isdir(f"{path}/{DEFAULT_REPORT_DIR}"):  # a Trainer's folder, which may hold much else
        path, local = f"{path}/{DEFAULT_REPORT_DIR}", os.path.join(local, DEFAULT_REPORT_DIR)
    names = [name.removeprefix(f"{path}/") for name in files.find(path, maxdepth=2)]
    names = list(filter(_is_report, names))
    newest = sorted({os.path.dirname(name) for name in names} - {os.pardir})[-_MOST_RUNS:]
    wanted = [f"{path}/{name}" for name in names if os.path.dirname(name) in newest]
    for name, data in (files.cat(wanted, on_error="omit") if wanted else {}).items():  # a node may just have ended
        target = os.path.join(local, name.removeprefix(f"{path}/"))
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as file:
            file.write(data)


def _is_report(path: str) -> bool:
    name = os.path.basename(path)
    return name in (INCIDENT_FILE, EVENTS_FILE, END_FILE) or fnmatch.fnmatch(name, STATUS_FILE.format(node="*"))
