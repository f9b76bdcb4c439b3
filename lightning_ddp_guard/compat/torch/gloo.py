"""gloo's worker threads, which abort the process if they are still at work when Python shuts down.

A worker lets go of a collective's tensors after its caller has been woken, and needs the GIL for that. Python ends a
thread that asks for the GIL too late, which C++ answers with "terminate called without an active exception". On a busy
host that can follow any job's last collective, and the last is often the guard's.

Destroying the groups would join the workers, but can block for good with a call in flight.
"""

import threading
from pathlib import Path

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating


def wait_for_workers() -> None:
    """Until every other thread is asleep: older releases of torch give the workers no name to tell them by.

    One that sleeps for want of the GIL is woken by the look, which gives the GIL up.
    """
    me = str(threading.get_native_id())
    for _ in polling(TIMING.tidy):
        if all(_is_asleep(thread) for thread in Path("/proc/self/task").glob("*") if thread.name != me):
            return


def _is_asleep(thread: Path) -> bool:
    with tolerating(OSError, when="looking at a thread, which may have ended"):
        return (thread / "stat").read_bytes().rpartition(b")")[2].startswith(b" S")
    return True
