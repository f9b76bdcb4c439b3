"""What outlives a guarded call in this process: its node, which is found once for each process group.

The node is also what the process consults as it exits, and what a forked child must let go of.
"""

import atexit
import os
import weakref
from collections.abc import Callable

import torch.distributed as dist

from lightning_ddp_guard._errors import GuardError, warn_user
from lightning_ddp_guard.compat.processes import before_joining_threads, last_uncaught
from lightning_ddp_guard.compat.torch import c10d, gloo, groups
from lightning_ddp_guard.diagnosis.rules.departure import never_met
from lightning_ddp_guard.monitor.common_error import report_common_error
from lightning_ddp_guard.monitor.node import CallState, Node, Topic, joining
from lightning_ddp_guard.monitor.node.failures import failure_of, require_descriptors
from lightning_ddp_guard.monitor.shutdown.leaving import leave
from lightning_ddp_guard.monitor.shutdown.notices import Stop
from lightning_ddp_guard.monitor.shutdown.timer import limit_exit
from lightning_ddp_guard.records.wording import printable
from lightning_ddp_guard.reporting.publishing import publish

_world: Callable[[], object] | None = None  # a weak reference to the process group that has been joined
_node: Node | None = None  # its node, unless the group's ranks have agreed to go unguarded
_earlier_failure = _report_dir = ""
_is_leaving = False


def note_failure(failure: str) -> None:
    """This rank has failed before there was a process group. The next group's ranks all go unguarded."""
    global _earlier_failure
    _earlier_failure = failure


def find_node(patience: float, report_dir: str, device: str | None) -> tuple[Node, groups.MainBackend] | None:
    """The node of the default process group and its main backend; or None if no guard can run, which is said once.

    Raises GuardError if some ranks never come, or if the job has been stopped already.
    """
    global _report_dir
    world, _report_dir = dist.group.WORLD, report_dir
    if world is not None and not c10d.MONITORING.is_available():
        return None
    try:
        backend = groups.MainBackend(int) if world is None else groups.main_backend(world, device)
        node = _lone_node() if world is None or world.size() == 1 else _node_of(world, patience)
    except joining.Absent as absent:
        is_rank_zero = bool(absent.ranks)  # no other rank can tell who is missing
        incident = publish(never_met(absent.ranks), report_dir, show=True, write=is_rank_zero, announce=is_rank_zero)
        raise GuardError(incident) from None
    except joining.Unguarded as unguarded:
        go_unguarded(str(unguarded))
        return None
    except Exception as error:  # a backend that counts nothing, or a lost store: either strikes every rank
        go_unguarded(failure_of(0 if world is None else world.rank(), error))
        return None
    if node is None:
        return None
    if stop := node.notice(Topic.STOP, Stop):
        raise GuardError(stop.incident)
    return node, backend


def confirm(node: Node, failure: str, patience: float) -> str:
    """After a node's first guard has started or failed to: the first failure of any rank."""
    return failure if node.world_size == 1 else joining.confirm(c10d.default_store(), node, failure, patience)


def go_unguarded(failure: str) -> None:
    """On every rank: start no more guards for this process group, and let go of its node."""
    global _world, _node
    world = dist.group.WORLD
    if _node is not None:
        _node.disconnect()
    _world, _node = None if world is None else weakref.ref(world), None
    if world is None or world.rank() == 0:
        warn_user(f"ddp-guard: {printable(failure)}, and the job goes on unguarded.")


def has_joined() -> bool:
    """Whether ``find_node`` can answer without the other ranks."""
    return _world is not None and _world() is dist.group.WORLD


def _lone_node() -> Node | None:
    if dist.is_initialized() and has_joined():  # which a lone rank's group has only by going unguarded
        return None
    require_descriptors()
    return Node.alone()


def _node_of(world: dist.ProcessGroup, patience: float) -> Node | None:
    global _world, _node, _earlier_failure
    if not has_joined():
        failure, _earlier_failure = _earlier_failure, ""
        _node = joining.join(c10d.default_store(), world.rank(), world.size(), patience, failure)
        # The guard's connections must not keep the store, and with it the port, once the user destroys the group.
        _world = weakref.ref(world, _node.disconnect)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    return _node


def watch_exit() -> None:
    """Have the first word when the process exits, before Python waits for the user's threads and executors."""
    before_joining_threads(_before_exit)


def _before_exit() -> None:
    """Those threads may never end. In a job that has gone well they are none of the guard's business."""
    global _is_leaving
    uncaught, node = last_uncaught(), _node
    if _is_leaving or (node and node.me.memory.main.watched):  # the guarded call may be on one of them
        return
    if node and (node.is_halted() or (uncaught and node.me.memory.main.state == CallState.FAILED)):
        _at_exit()
        _is_leaving = True
    elif isinstance(uncaught, GuardError):
        limit_exit()
        _is_leaving = True


def _at_exit() -> None:
    if _node is not None and not _is_leaving:
        leave_node(_node, uncaught_error=last_uncaught() is not None)


def leave_node(node: Node, *, uncaught_error: bool) -> None:
    """Return once this rank may exit, or end it."""
    if uncaught_error and node.world_size > 1 and not node.is_halted() and not node.me.memory.main.exiting:
        report_common_error(node, _report_dir)
    leave(node, uncaught_error)


def _forget_in_child() -> None:
    """A DataLoader worker is no rank. Nor may it hold open the keepalive that tells others of this rank's death."""
    global _world, _node
    if _node is not None and (store := _node.store) is not None:
        store.keepalive.close()
    _world = _node = None


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(gloo.wait_for_workers)  # early, so that it runs after the hooks that may still make a collective
watch_exit()
