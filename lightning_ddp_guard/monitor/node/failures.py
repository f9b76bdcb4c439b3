"""Why a rank cannot set up its guard. A *failure* is a clause that names the rank, or empty if there is none."""

import os

from lightning_ddp_guard._deadlines import NoThread
from lightning_ddp_guard._errors import log

# The guard takes about ten descriptors, and four more for each peer on the node. A job that is this near its limit may
# need them itself, at any later time.
_SPARE_DESCRIPTORS = 128


def failure_of(rank: int, error: Exception) -> str:
    log.debug("The guard could not set itself up", exc_info=error)
    if isinstance(error, NoThread):
        return f"rank {rank} cannot start a thread ({error})"
    cause = str(error).partition("\n")[0][:300]
    return f"rank {rank} cannot set up its guard ({type(error).__name__}: {cause})"


def require_descriptors(extra: int = 0) -> None:
    """Raise OSError unless the process could open many more files, and ``extra`` on top."""
    if os.name != "posix":
        return
    limit = os.sysconf("SC_OPEN_MAX")  # negative if there is none
    try:
        in_use = len(os.listdir("/dev/fd")) - 1  # the listing has one of its own
    except FileNotFoundError:
        in_use = 0
    if 0 <= limit < in_use + _SPARE_DESCRIPTORS + extra:
        raise OSError(f"{in_use} of its {limit} file descriptors are in use; raise the limit with `ulimit -n`")
