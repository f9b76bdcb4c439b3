"""The backends' own timeouts, which the guard puts behind its limits for as long as it runs.

NCCL aborts a rank that *waits*, and says nothing of the one that is late. So every group must outlast the guard's
limits, whoever made it. The timeouts stay finite all the same: they end a job in which no watchdog can run.
"""

import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch import groups
from lightning_ddp_guard.monitor.limits import FOREVER_S


class Backstop:
    """Keeps the timeouts of the process groups behind the guard's limits.

    The main thread uses it. Any thread may make a group.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_lifted = False
        self.own_timeouts: weakref.WeakKeyDictionary[Any, timedelta] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches) -> None:
        if groups.TIMEOUTS.is_available(warn=dist.get_rank() == 0):
            groups.on_new_group(patches, self._take_over)
            for group in groups.all_groups():
                self._take_over(group)

    def lift(self, lifted: bool) -> None:
        """A rank that has been through a stage with no limit may have to wait for one that is still in it."""
        if lifted != self.is_lifted:
            self.is_lifted = lifted
            for group in list(self.own_timeouts):
                self._apply(group)

    def restore(self) -> None:
        while self.own_timeouts:
            groups.set_timeout(*self.own_timeouts.popitem())

    def _take_over(self, group: dist.ProcessGroup) -> None:
        if own := groups.timeout_of(group):
            self.own_timeouts.setdefault(group, own)
            self._apply(group)

    def _apply(self, group: dist.ProcessGroup) -> None:
        timeout = timedelta(seconds=FOREVER_S if self.is_lifted else self.seconds)
        own = self.own_timeouts[group]
        # A backend counts suspended time, so its timeout is never cut: unless a start-up with no limit left it endless.
        if group is not dist.group.WORLD or own.total_seconds() < FOREVER_S:
            timeout = max(timeout, own)
        groups.set_timeout(group, timeout)
