"""Links from a spool to what else waits for an upload, so that the one command which the job printed finds it all.

A Trainer moves the spool after the summary may have named it, and wandb keeps its runs wherever the script says. A link
is a text file with a relative path, so it survives a copy of the whole tree, and no tool follows it by mistake.
"""

import functools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.reporting.folder import replacing


def lead_to(target: str, mode: Mode) -> None:
    """``target`` is the spool or a wandb run, and has something in it now."""
    for spool, onward in ((mode.announced, mode.folder), (mode.folder, target)):
        if spool and spool != onward:
            _write(spool, onward)


@functools.cache
def _write(spool: str, target: str) -> None:
    text = os.fsencode(os.path.relpath(os.path.realpath(target), os.path.realpath(spool)))
    with tolerating(OSError, when="linking a spool"), replacing(f"{spool}/{zlib.crc32(text):08x}.link") as scratch:
        Path(scratch).write_bytes(text)


def targets(spool: Path) -> Iterator[Path]:
    """They need not exist. Raises OSError."""
    for link in sorted(spool.glob("*.link")):
        if (text := os.fsdecode(link.read_bytes()).strip("\r\n")) and "\0" not in text:
            yield Path(os.path.realpath(spool / text))
