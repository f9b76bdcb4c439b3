"""Watch over ``init_process_group``, which blocks in C++ where no exception can reach it.

A second thread looks at the store while the main thread is in there. If a peer fails or the limit passes, that thread
stops the job, and ends the process unless the main thread comes out by itself. The main thread leaves the roll call
alone until that thread has ended.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator

from lightning_ddp_guard._deadlines import TIMING, NoThread, Task, wait_for
from lightning_ddp_guard._errors import GuardError, log, tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch.c10d import prefix_new_stores
from lightning_ddp_guard.preflight.network import ports
from lightning_ddp_guard.preflight.records import Member, RollCallTopic
from lightning_ddp_guard.preflight.rollcall import verdicts
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.preflight.rollcall.waits import StartFailed
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.store.client import StoreError, StoreTimeout
from lightning_ddp_guard.store.rendezvous import MEMBERS
from lightning_ddp_guard.store.server import agent_hosts_store, once_shared

_watched: list[RollCall] = []


def is_watching_init() -> bool:
    """Whether a process group that is made now has had its roll call."""
    return bool(_watched)


@contextlib.contextmanager
def watching_init(call: RollCall, explain: Callable[[Exception], Incident | None] = lambda _: None) -> Iterator[None]:
    """Make the process group in this block, after ``call.run()``. ``explain`` may know the cause of an error."""
    returned = threading.Event()
    try:
        watch = Task(lambda: _watch(call, returned), "init")
    except NoThread:
        watch = Task(lambda: None, "init", or_inline=True)
    patches = Patches()
    _watched.append(call)
    patches.callback(_watched.clear)
    if agent_hosts_store() and call.rendezvous.round:
        # torchrun's store outlives a restart. A rank that read a peer's address of the last attempt would hang.
        prefix_new_stores(patches, call.rendezvous.round)
    if call.failure:  # the backend may need the very descriptors that the guard's hold on the server takes
        once_shared(patches, call.let_go_of_server)
    try:
        try:
            yield
        finally:
            patches.undo()
            returned.set()
            watch.finished(wait=math.inf)
    except Exception as error:
        if verdict := watch.result() or _fail(call, error, ports.exhaustion(call.place) or explain(error)):
            raise GuardError(verdict) from error
        raise
    if verdict := watch.result():
        raise GuardError(verdict)
    with call.client.briefly(TIMING.startup_answer):
        call.rendezvous.post(RollCallTopic.INITIALIZED, call.place.rank)


def _fail(call: RollCall, error: Exception, cause: Incident | None) -> Incident | None:
    """Tell the ranks that wait for this one. An error that nobody can explain stays the script's to catch."""
    with call.client.briefly(TIMING.startup_answer):
        cause = call.rendezvous.get(RollCallTopic.VERDICT, Incident) or cause
        if cause is None:
            call.rendezvous.post(RollCallTopic.RAISED, verdicts.raised(call.me, error))
    if cause is None:
        return None
    return call.stop(cause, TIMING.init_echo)


def _watch(call: RollCall, returned: threading.Event) -> Incident | None:
    """Return once the main thread has ``returned``: with the verdict, if the job was stopped before that."""
    try:
        with call.waits.explaining(lambda: _census(call, returned)):
            while call.client.connected and not wait_for(returned, TIMING.init_poll):
                _look_for_fault(call, returned)
                call.client.pause(0)  # where the wait is held against warn_after and the limit
    except StartFailed as failure:
        if not returned.is_set():
            return call.stop(failure.incident, TIMING.init_echo, returned.is_set)
    except Exception:
        log.debug("The watch over init_process_group has failed", exc_info=True)
    return None


def _look_for_fault(call: RollCall, returned: threading.Event) -> None:
    faults = []
    try:
        with tolerating(StoreTimeout, when="watching init_process_group"), call.client.deadline(TIMING.startup_answer):
            if verdict := call.rendezvous.get(RollCallTopic.VERDICT, Incident):
                raise StartFailed(verdict)
            faults = call.rendezvous.read(RollCallTopic.RAISED, Incident)
    except StoreError:
        call.client.disconnect()
        faults = [verdicts.master_silent(call.place, "left before the ranks connected")]
    if faults:
        # The backend may yet raise by itself, as it does when the same error strikes every rank.
        wait_for(returned, TIMING.startup_grace)
        raise StartFailed(faults[0])


def _census(call: RollCall, returned: threading.Event) -> Incident:
    """Find out who is missing. The ranks were let go together, so all that are alive come here at about one time."""
    topic = f"alive/at limit={call.waits.waited > call.waits.limit}"  # the warning's census is a list of its own
    incident = verdicts.master_silent(call.place, "does not answer")
    with call.client.briefly(3 * TIMING.startup_answer):
        call.rendezvous.post(topic, call.place.rank)
        wait_for(returned, TIMING.startup_answer)
        alive = {*call.rendezvous.read(topic, int), *call.rendezvous.read(RollCallTopic.INITIALIZED, int)}
        members = call.rendezvous.read(MEMBERS, Member)[: call.place.world_size]
        incident = verdicts.not_connected(call.place, members, alive)
    if returned.is_set():
        raise StartFailed(incident)  # ends the watch, with no warning of a wait that is over
    return incident
