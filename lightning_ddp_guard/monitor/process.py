"""What outlives a guarded call in this process: its node, which is found once for each process group.

The node is also what the process consults as it exits, and what a forked child must let go of.
"""

import atexit
import os
import sys
import weakref
from collections.abc import Callable

import torch.distributed as dist

from lightning_ddp_guard._errors import GuardError, log, warn_user
from lightning_ddp_guard.compat.processes import before_joining_threads
from lightning_ddp_guard.compat.torch import c10d, groups
from lightning_ddp_guard.diagnosis.rules.absence import never_met
from lightning_ddp_guard.monitor.node import CallState, Node, Topic, joining
from lightning_ddp_guard.monitor.shutdown.leaving import leave
from lightning_ddp_guard.monitor.shutdown.notices import Stop
from lightning_ddp_guard.monitor.shutdown.timer import limit_exit
from lightning_ddp_guard.reporting.publishing import publish

_joined: tuple[Callable[[], object], Node] | None = None  # a weak reference to the process group, and its node
_is_leaving = False


def find_node(patience: float, report_dir: str, device: str | None) -> tuple[Node, groups.MainBackend] | None:
    """The node of the default process group and its main backend; or None, with a warning, if no guard can run.

    Raises GuardError if some ranks never come, or if the job has been stopped already.
    """
    world = dist.group.WORLD
    if world is None:
        return Node.alone(), groups.MainBackend(int)
    if not c10d.MONITORING.is_available():
        return None
    try:
        backend = groups.main_backend(world, device)
        node = Node.alone() if world.size() == 1 else _node_of(world, patience)
    except joining.Absent as absent:
        raise GuardError(publish(never_met(absent.ranks), report_dir, write=bool(absent.ranks))) from None
    except (OSError, RuntimeError, AttributeError) as error:
        log.debug("The guard could not start", exc_info=True)
        warn_user(f"ddp-guard cannot run here, and the job goes on unguarded: {error}")
        return None
    if stop := node.notice(Topic.STOP, Stop):
        raise GuardError(stop.incident)
    return node, backend


def has_joined() -> bool:
    """Whether ``find_node`` can answer without the other ranks."""
    return _joined is not None and _joined[0]() is dist.group.WORLD


def _node_of(world: dist.ProcessGroup, patience: float) -> Node:
    global _joined
    if _joined is None or not has_joined():
        node = joining.join(c10d.default_store(), world.rank(), world.size(), patience)
        # The guard's connections must not keep the store, and with it the port, once the user destroys the group.
        _joined = weakref.ref(world, node.disconnect), node
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    return _joined[1]


def watch_exit() -> None:
    """Have the first word when the process exits, before Python waits for the user's threads and executors."""
    before_joining_threads(_before_exit)


def _before_exit() -> None:
    """Those threads may never end. In a job that has gone well they are none of the guard's business."""
    global _is_leaving
    uncaught, node = getattr(sys, "last_value", None), _joined[1] if _joined else None
    if _is_leaving or (node and node.me.memory.main.watched):  # the guarded call may be on one of them
        return
    if node and (node.is_halted() or (uncaught and node.me.memory.main.state == CallState.FAILED)):
        _at_exit()
        _is_leaving = True
    elif isinstance(uncaught, GuardError):
        limit_exit()
        _is_leaving = True


def _at_exit() -> None:
    if _joined is not None and not _is_leaving:
        leave(_joined[1], uncaught_error=hasattr(sys, "last_value"))


def _forget_in_child() -> None:
    """A DataLoader worker is no rank. Nor may it hold open the keepalive that tells others of this rank's death."""
    global _joined
    if _joined is not None and (store := _joined[1].store) is not None:
        store.keepalive.close()
    _joined = None


os.register_at_fork(after_in_child=_forget_in_child)
watch_exit()
