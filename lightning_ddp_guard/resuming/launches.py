"""How a restart finds its index when its folders are new, as they are at each start under Hydra.

Each start leaves a note in the user's state folder, under its launcher's name for the launch. A start follows that note
only if the launcher vouches that it is a restart. It then keeps to the index of the first attempt.
"""

import functools
import os
from pathlib import Path

from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import decode
from lightning_ddp_guard.reporting.folder import write_record
from lightning_ddp_guard.resuming.job import digest

# The variable that names a launch, and the one that counts its restarts. `ddp-guard run` names each command anew.
_LAUNCHERS = {
    "SLURM_JOB_ID": "SLURM_RESTART_COUNT",
    "TORCHELASTIC_RUN_ID": "TORCHELASTIC_RESTART_COUNT",
    "DDP_GUARD_LAUNCH": None,
}


class IndexLocation(Struct, frozen=True):
    report_dir: str
    job: str


def locate_index(job_anywhere: str, own: IndexLocation) -> IndexLocation:
    """``job_anywhere`` is a digest of the job that does not change with its folder."""
    notes = _notes(job_anywhere)
    location = own
    for note in (note for note, is_restart in notes.items() if is_restart):
        with tolerating(OSError, ValueError, when="reading where an earlier start kept its index"):
            location = decode(IndexLocation, within(TIMING.remote, note.read_bytes))
            break
    for note in notes:
        with tolerating(OSError, when="noting where the index is"):
            within(TIMING.write, functools.partial(write_record, str(note), location))
    return location


def forget(job_anywhere: str) -> None:
    for note in _notes(job_anywhere):
        with tolerating(OSError, when="removing the note of a finished job"):
            note.unlink()


def _notes(job_anywhere: str) -> dict[Path, bool]:
    """One for each launcher that is at work, with whether it calls this start a restart."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "ddp-guard")
    return {
        folder / digest((name, os.environ[name], job_anywhere)): count is None or os.environ.get(count, "0") != "0"
        for name, count in _LAUNCHERS.items()
        if os.environ.get(name)
    }
