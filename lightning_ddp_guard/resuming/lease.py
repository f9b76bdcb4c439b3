"""The lease by which a living run keeps another start of the same job from taking its checkpoints.

On the holder's own machine the kernel says whether it lives. Elsewhere a reader watches whether the lease is renewed.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Collection, Iterator

import psutil
from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING, Task, polling
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.resuming.index import CheckpointIndex


class Lease(Struct, frozen=True):
    machine: str  # the same for processes that can see each other
    pid: int
    created: float  # the process, since its number will be used again
    renewed: float


def renew(index: CheckpointIndex, attempt: str) -> None:
    lease = Lease(_this_machine(), os.getpid(), psutil.Process().create_time(), time.time())
    with tolerating(OSError, when="renewing the lease"):
        index.write(_name(attempt), encode(lease).encode())


def release(index: CheckpointIndex, attempt: str) -> None:
    """A stop waits for this, so it is brief. A lease that stays only makes a restart elsewhere watch it."""
    with tolerating(OSError, when="giving up the lease"):
        index.remove([_name(attempt)], TIMING.tidy)


def is_on_this_disk(index: CheckpointIndex, attempt: str) -> bool:
    return os.path.exists(index.local_path(_name(attempt)))


@contextlib.contextmanager
def held(index: CheckpointIndex, attempt: str) -> Iterator[None]:
    """Keep the lease through the block, however long a step or a validation takes."""
    ended, holder = threading.Event(), os.getpid()

    def keep_renewing() -> None:
        while not ended.wait(TIMING.lease):
            renew(index, attempt)

    renew(index, attempt)
    renewing = None
    with tolerating(OSError, when="starting to renew the lease"):
        renewing = Task(keep_renewing, "lease")
    try:
        yield
    finally:
        if os.getpid() == holder:  # and not a forked child that lets go of the guard
            ended.set()
            if renewing is not None:
                renewing.finished(wait=TIMING.write)
            release(index, attempt)


def living_among(index: CheckpointIndex, attempts: Collection[str]) -> set[str]:
    """Those that another process still works on. Raises OSError."""
    leases = {attempt: lease for attempt in attempts if (lease := _read(index, attempt))}
    here = {attempt for attempt, lease in leases.items() if lease.machine == _this_machine()}
    living = {attempt for attempt in here if _is_running(leases[attempt])}
    unsure = {attempt for attempt in leases.keys() - here if time.time() - leases[attempt].renewed < TIMING.old_lease}
    for _ in polling(2.5 * TIMING.lease, longest_pause=TIMING.lease / 5):
        changed = {attempt: now for attempt in unsure if (now := _read(index, attempt)) != leases[attempt]}
        living |= {attempt for attempt, lease in changed.items() if lease}
        if not (unsure := unsure - changed.keys()):
            break
    return living


def _name(attempt: str) -> str:
    return f"{attempt}.lease"


def _read(index: CheckpointIndex, attempt: str) -> Lease | None:
    with tolerating(ValueError, when="reading a lease, which is absent or was cut short by a crash"):
        return decode(Lease, index.read(_name(attempt)))
    return None


def _this_machine() -> str:
    with tolerating(OSError, when="identifying the container"):
        return f"{socket.gethostname()} {os.stat('/proc/self/ns/pid').st_ino}"
    return socket.gethostname()


def _is_running(lease: Lease) -> bool:
    """This process and those that started it are no rivals: a script may try its ``fit`` again."""
    me = psutil.Process()
    with tolerating(psutil.Error, when="looking for the lease's holder"):
        holder = psutil.Process(lease.pid)
        is_same = abs(holder.create_time() - lease.created) < 2  # it is reckoned from a clock that may be set
        return is_same and holder.status() != psutil.STATUS_ZOMBIE and holder not in (me, me.parent())
    return False
