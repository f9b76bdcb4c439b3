"""The guard's clock, the table of its own deadlines, and the means of keeping one. Limits on user code are settings.

A disk, a pipe or the store can block for ever, and Python cannot interrupt such a call. So the call runs on a daemon
thread, which its caller may walk away from. ``ThreadPoolExecutor`` cannot serve: it joins its threads at exit.
"""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import log

T = TypeVar("T")


@dataclass(frozen=True)
class Timing:
    """Every deadline and interval, in seconds. Those marked "grows" are the least, and grow with the nodes."""

    # Start-up
    dial: float = 3.0  # for a connection to the master's port
    startup_grace: float = 5.0  # for the others to learn of a fault and print it: launchers kill all once one exits
    lone_grace: float = 1.0  # the same, where the Trainer expects no other node
    evident: float = 8.0  # before speaking, where the cause of a wait is all but certain
    startup_answer: float = 2.0  # for an answer that the start-up can do without, from the store or the other ranks
    probe_silence: float = 3.5  # for a probe to connect: long enough for two lost SYN packets to be sent again
    probe_refusal: float = 1.0  # that a refusal must last, since the rules for a new container can lag behind it
    init_poll: float = 0.5  # between looks at the store during init_process_group
    init_echo: float = 1.5  # for the ranks in init_process_group to read a verdict, and again to come out of it
    hang_up: float = 1.0  # for the others to stop using the store, before its host leaves
    driver: float = 30.0  # for the CUDA driver to answer
    doctor_warning: float = 10.0  # the warn_after of ddp-guard doctor

    # Heartbeats
    tick: float = 0.1  # of a node leader's watchdog, and of every watchdog during a stop
    follower_tick: float = 0.25  # of the other watchdogs
    idle_tick: float = 0.7  # of every watchdog under idle()
    longest_tick: float = 0.75  # between two readings of the clock. What exceeds it is not counted
    missed_heartbeat: float = 0.35  # after this, ask the kernel whether the rank still exists
    silence: float = 2.0  # without a heartbeat, after which a rank is silent and no longer leads its node

    # Looking at the ranks
    first_look: float = 0.4  # of stall before the first diagnosis; grows
    idle_look: float = 5.0  # between diagnoses, and between snapshots, under idle()
    alert: float = 6.0  # of diagnosing on every tick, after a rank has raised, died or made a call that did not pair
    snapshot: float = 1.0  # between status snapshots; grows
    gate_first_look: float = 0.01  # a rank at a gate looks for itself after this long, and then ever less often
    gate_last_look: float = 1.0

    # Diagnosis
    gate_passed: float = 0.3  # for a peer that has the same sequence number to arrive at the gate too
    gate_deadlock: float = 2.0  # for a peer that is blocked elsewhere to move on, before a gate opens
    cycle: float = 4.0  # that ranks must have waited for each other in different groups, before it is a deadlock
    latecomer: float = 2.0  # that a verdict waits for ranks that could tell who is the odd one
    after_return: float = 5.0  # that a rank in teardown may wait for ranks that have returned
    on_device: float = 1.0  # of stall with a collective in flight, after which a rank is taken to wait for it
    link_grace: float = 2.0  # for the death behind a backend error to come to light

    # The store
    store_connect: float = 10.0
    store_poll: float = 0.2  # between a node's reads of the mailbox; grows
    store_idle_poll: float = 1.0  # under idle(), and after an error
    store_lost: float = 4.0  # without an answer
    node_summary: float = 2.0  # between the states that a node publishes unasked; grows
    state_poll: float = 1.5  # for the nodes to answer a poll
    state_poll_abandoned: float = 6.0  # after this, another node may start a poll of its own

    # Stopping a job, in the order of the phases that they end
    doubt: float = 10.0  # for a verdict, when a signal follows the death of a peer
    linger: float = 3.0  # for a verdict, after this rank has raised or Lightning's launcher has seen one fail
    linger_on_backend_error: float = 8.0  # the fault is then somebody else's, and takes longer to find
    linger_to_rescue: float = 30.0  # once it has raised, its device may be the only one that stays free
    stacks: float = 2.0  # for halted ranks to publish their stacks, and silent ones to dump theirs
    write: float = 5.0  # for the disk to take a report, or the outlets an event
    task: float = 12.0  # for one step of the report, whatever it is made of
    optimizer_step: float = 5.0  # for a step that is under way to end, before a rescue
    device: float = 4.0  # for a device to complete one more collective, before it counts as blocked
    busy_device: float = 60.0  # for a device that is not blocked to finish its work
    rescue: float = 600.0  # to write the checkpoint, unless the user has set a limit for the checkpoint stage
    report: float = 20.0  # for another rank to do its part of a stop, beside the rescue
    echo: float = 2.0  # for a notice to reach the other nodes, or the store to say whose verdict came first
    stuck_exit: float = 1.0  # a stuck rank goes first: that frees the ranks that are blocked in the backend
    exit: float = 6.0  # for any other rank to raise GuardError
    stay: float = 3600.0  # that an exiting rank stays for a stop: its peers' watchdogs keep the real deadlines
    frozen: float = 20.0  # without the watchdog getting the GIL, at any point of a stop
    exception_hooks: float = 60.0  # for Lightning's on_exception hooks, on a rank whose device is blocked
    threads_exit: float = 8.0  # of a stopped job, for the user's threads that are no daemons
    interpreter_exit: float = 60.0  # of a stopped job: destroying a group with a call in flight can block for good

    # A report_dir that is a URL
    remote_snapshot: float = 15.0  # between status snapshots, since every request costs money
    remote: float = 10.0  # for a listing or a small file
    remote_gigabyte: float = 100.0  # more, for each gigabyte of a checkpoint

    # Telemetry
    telemetry_probe: float = 1.8  # for a tracker's or Sentry's server to answer, before it counts as out of reach
    sentry_flush: float = 3.0  # for the user's Sentry to take an incident
    notification: float = 3.0  # after its event, for which a process that would end still waits for it to be sent
    upload: float = 30.0  # for one spooled envelope

    # Resuming
    checkpoint_look: float = 60.0  # to see whether one checkpoint is whole
    read_again: float = 1.0  # before the second try of a read, and twice that before the third
    lease: float = 10.0  # between a living run's renewals
    old_lease: float = 120.0  # after which a lease is not watched for a renewal. It allows for clocks that differ
    meeting: float = 2.0  # that a pre-empted rank waits between two batches for the others, at the least

    # Anywhere
    output: float = 1.0  # for a pipe that nobody may be reading, or a source file on a network disk
    tidy: float = 2.0  # for a thread to end, or a file to go


TIMING = Timing()

_SLICE = 0.1  # of a wait, between two readings of the clock
_reading = (time.monotonic(), 0.0)  # the system's time at the last one, and how much of it has been left out


def now() -> float:
    """The clock of every deadline: seconds in which the guard's threads could run. Any thread may read it.

    No clock of the system's stops while a process is suspended, so this one advances by at most ``longest_tick`` from
    one reading to the next. A held GIL or a starved process slows it likewise, and rightly so: the thread that is
    waited for could not run either. A deadline can therefore come late, but not early.

    Somebody must keep reading it. The watchdog does while a guard runs, and so does every wait in this module. Any
    other call that blocks for long belongs in ``within``.
    """
    global _reading
    last = before, left_out = _reading
    moment = time.monotonic()
    left_out += max(0.0, moment - before - TIMING.longest_tick)
    if _reading is last:  # no lock, since signal handlers and forked children read it too
        _reading = moment, left_out
    return moment - left_out


def wait_for(event: threading.Event, seconds: float) -> bool:
    """``event.wait`` on the guard's clock."""
    deadline = now() + seconds
    while not event.is_set() and (left := deadline - now()) > 0:
        event.wait(min(left, _SLICE))
    return event.is_set()


class NoThread(OSError):
    """The process may start no more threads, as under a container's limit."""


class Task(Generic[T]):
    """A call that runs on a thread of its own, named ``ddp-guard-<name>``. Any thread may wait for it.

    Where no thread can be started it raises NoThread or, with ``or_inline``, makes the call at once.
    """

    def __init__(self, call: Callable[[], T], name: str = "task", *, or_inline: bool = False) -> None:
        self._value: T
        self._errors: list[Exception] = []  # at most one
        self._ended = threading.Event()  # Thread.join takes a thread for ended once a signal handler has raised in it
        self._thread = threading.Thread(target=self._run, args=(call,), name=f"ddp-guard-{name}", daemon=True)
        vars(self._thread)["pydev_do_not_trace"] = True  # an IDE's debugger then leaves it running at a breakpoint
        try:
            self._thread.start()
        except Exception as error:
            log.debug("%s could not be started", self._thread.name, exc_info=True)
            if not or_inline:
                raise NoThread(str(error)) from error
            self._run(call)

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except Exception as error:
            log.debug("%s ended with an error", self._thread.name, exc_info=True)
            self._errors.append(error)
        finally:
            self._ended.set()
            del self, call  # an error's traceback has this frame, and a cycle would keep the store or the model alive

    def finished(self, wait: float = 0.0) -> bool:
        """Whether the call has ended, or does within ``wait`` seconds."""
        if not wait_for(self._ended, wait):
            return False
        if self._thread.is_alive():
            self._thread.join()
        return True

    def result(self) -> T:
        """Return what the finished call returned, or raise what it raised. An error is given only once."""
        if self._errors:
            raise self._errors.pop()  # kept here, it would be in a cycle with every frame of the caller
        return self._value


def within(seconds: float, call: Callable[[], T], meanwhile: Callable[[], object] = lambda: None) -> T:
    """Return or raise as ``call`` does, or raise TimeoutError, which is an OSError, if it takes longer than that.

    ``meanwhile`` runs ten times a second on the waiting thread, and may end the wait by raising. With no thread to be
    had the call is made all the same, and has no deadline.
    """
    task, deadline = Task(call, or_inline=True), now() + seconds
    while not task.finished(wait=_SLICE):
        meanwhile()
        if now() > deadline:
            raise TimeoutError(f"it did not finish within {format_duration(seconds)}")
    return task.result()


def polling(seconds: float, longest_pause: float = 0.02) -> Iterator[float]:
    """Yield the time waited so far, at once and then after pauses that grow, until ``seconds`` have passed."""
    start, waited, pause = now(), 0.0, 0.0005
    yield waited
    while waited < seconds:
        time.sleep(pause)
        waited, pause = now() - start, min(pause * 1.3, longest_pause)
        yield waited
