"""Ranks that all raise are left alone, since they may catch the error. If it ends them, it may still be explained."""

import dataclasses
import math

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.processes import last_uncaught
from lightning_ddp_guard.diagnosis.failures import NAMED, recognise
from lightning_ddp_guard.diagnosis.rules.departure import all_raised
from lightning_ddp_guard.monitor.config import Config
from lightning_ddp_guard.monitor.node import Liveness, Node, processes
from lightning_ddp_guard.monitor.watchdog.states import States
from lightning_ddp_guard.reporting.publishing import publish, with_source


def report_common_error(node: Node, report_dir: str) -> None:
    """As a rank exits. The node's first speaks, and the rest wait, since a launcher ends all once one is gone."""
    uncaught = last_uncaught()
    with tolerating(Exception, when="explaining the error that ends the job"):
        reader = States(node, Liveness(node), Config(Settings(), math.inf, report_dir))
        incident = all_raised(reader.align(reader.in_full())[1])
        # The script may have caught that error, and be ending with another.
        if incident is None or (uncaught and recognise(uncaught) is not NAMED.get(incident.ranks[0].failure)):
            return
        first = node.ranks[0]
        if first is node.me:
            is_rank_zero, incident = first.rank == 0, dataclasses.replace(with_source(incident), run=node.run)
            publish(incident, report_dir, show=True, write=is_rank_zero, announce=is_rank_zero)
        else:
            any(first.memory.main.exiting or processes.is_gone(first.pid) for _ in polling(TIMING.write))
