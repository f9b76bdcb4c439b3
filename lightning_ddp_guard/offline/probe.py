"""Find out which servers answer, in bounded time.

Only an HTTP answer counts. A socket's timeout does not cover the name look-up, a middlebox may accept connections and
then say nothing, and behind a proxy names need not resolve at all. Each request is a ``Task``, so that a look-up that
hangs holds up neither the verdict nor the exit.
"""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from lightning_ddp_guard._deadlines import TIMING, Task, now


def probe(targets: Mapping[str, Mapping[str, Any]]) -> dict[str, bool]:
    """Send one HEAD request to each origin, all at once, and return for each whether it answered.

    ``targets`` maps each origin to the options of the Sentry client that talks to it, or to ``{}`` for a tracker's.
    """
    if not targets:
        return {}
    deadline = now() + TIMING.telemetry_probe
    # urllib3 is slow to import: only a process that probes pays for it, and within the deadline.
    from lightning_ddp_guard.offline.web import answers

    def ask(url: str) -> bool:
        """A socket's timeout runs on through a suspension, so a request that one has cut short is made again."""
        while True:
            sent = time.monotonic()
            if answers(url, targets[url], TIMING.telemetry_probe):
                return True
            if time.monotonic() - sent < TIMING.telemetry_probe or now() > deadline:
                return False

    tasks = {url: Task(partial(ask, url), "probe", or_inline=True) for url in targets}
    return {url: task.finished(wait=deadline - now()) and task.result() for url, task in tasks.items()}
