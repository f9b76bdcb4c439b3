"""The thread that keeps watch on each rank. It reads counters and stacks, and makes no call to a device."""

import sys
import threading
import traceback

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.torch.c10d import C10D_FILE
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.ending import Ending, Outlets
from lightning_ddp_guard.monitor.judge import Judge
from lightning_ddp_guard.monitor.link import Link
from lightning_ddp_guard.monitor.observer import Observer
from lightning_ddp_guard.monitor.processes import exit_now
from lightning_ddp_guard.monitor.recorder import Recorder
from lightning_ddp_guard.monitor.relay import Relay
from lightning_ddp_guard.monitor.snapshots import Snapshots
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.reporting.terminal import say

_TICK_S = 0.1
_QUIET_TICK_S = 0.25  # on the ranks that do not speak for their node
_IDLE_TICK_S = 0.7
# A stuck rank goes first: that frees the ranks blocked in the backend, which can then raise GuardError themselves.
_STUCK_GRACE_S = 1.0
_GRACE_S = 6.0
_NEVER_GATE = 1 << 62


class Watchdog:
    def __init__(
        self, team: Team, observer: Observer, recorder: Recorder, settings: Settings, outlets: Outlets
    ) -> None:
        self.incident: Incident | None = None
        self.done = threading.Event()  # an incident has been dealt with, or the thread has ended
        self.is_holding = False  # the main thread waits for `done`, so it is not stuck
        self.judge = Judge(team, observer, settings)
        self.proposal: Incident | None = None  # an incident that the main thread wants declared
        self._team, self._observer, self._recorder = team, observer, recorder
        self._words = team.me.journal.words
        self._main = threading.get_ident()
        self._ending = Ending(team, observer, outlets, self._beat, self._speakers_link)
        self._snapshots = Snapshots(team, observer, outlets.report_dir)
        self._stopping, self._speaking = False, team.me is team.members[0]
        self._alarm = threading.Event()
        self._stack_at: object = None
        self._link: Link | None = None
        self._relay: Relay | None = None
        self._thread = threading.Thread(target=self._run, name="ddp-guard-watchdog", daemon=True)

    def start(self) -> None:
        team = self._team
        self._words[j.WATCHED] = 1
        self._words[j.NO_STORE] = 0
        if team.wire is not None and team.me is team.members[0]:
            self._relay = Relay(team, team.wire, self._recorder.names)
            self._link = Link(team, team.wire, self._observer, self._relay)
        self._thread.start()

    def stop(self) -> None:
        """Returns once an incident that is under way has been dealt with."""
        self._stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join()
        helpers = [helper for helper in (self._relay, self._link) if helper is not None]
        for helper in helpers:
            helper.stop()
        for helper in helpers:
            helper.join(2.0)
        self._words[j.WATCHED] = 0
        if self.incident is None and self._words[j.STATE] == j.CLOSED:
            self.judge.notice.check_cleared(finished=True)
        self._snapshots.close(keep=self._words[j.STATE] == j.INTERRUPTED)

    def wake(self) -> None:
        self._alarm.set()

    def _sleep(self) -> bool:
        """Until the next tick. Returns whether the session is closing."""
        self._alarm.wait(_IDLE_TICK_S if self._observer.is_idle() else _TICK_S if self._speaking else _QUIET_TICK_S)
        self._alarm.clear()
        return self._stopping

    def announce(self) -> None:
        """The stage has changed: let the other nodes know soon."""
        if self._link is not None:
            self._link.refresh()

    def _run(self) -> None:
        try:
            while self.incident is None:
                if self._sleep() and not self._words[j.HALT]:
                    return
                self.incident = self._tick()
        except Exception:
            self._words[j.RELEASED_FOR_GOOD] = _NEVER_GATE
            self._words[j.WATCHED] = 0
            say(f"ddp-guard: warning: the watchdog failed, and the job goes on unguarded.\n{traceback.format_exc()}")
            return
        finally:
            self.done.set()
        stuck = self._team.me.rank in self.incident.culprits and not (self._words[j.BLOCKED] or self.is_holding)
        deadline = self._observer.clock.now + (_STUCK_GRACE_S if stuck else _GRACE_S)
        while not (self._stopping or self._sleep()):
            self._beat()
            if self._observer.clock.now > deadline:
                exit_now([member.pid for member in self._team.members])

    def _tick(self) -> Incident | None:
        self._beat()
        self._speaking = self._observer.speaker() is self._team.me
        if (self._speaking or self._words[j.HALT]) and (stop := self._ending.note("stop")) is not None:
            return self._ending.follow(stop)
        self.judge.notice.check_cleared()
        if not self._speaking or self._words[j.STATE] == j.INTERRUPTED:
            return None
        incident = self.proposal or self.judge.consider(self._speakers_link())
        if incident is not None and self._ending.note("stop") is None:
            return self._ending.declare(incident)
        self._snapshots.refresh()
        return None

    def _speakers_link(self) -> Link | None:
        team = self._team
        if team.wire is None or self._observer.speaker() is not team.me:
            return None
        self._link = self._link or Link(team, team.wire, self._observer, None)
        return self._link

    def _beat(self) -> None:
        """Publish what the main thread cannot: that it lives, how far the backend is, and where it is stuck."""
        words, me = self._words, self._team.me
        words[j.HEARTBEAT] += 1
        if (enqueued := self._recorder.enqueued()) is not None:
            words[j.ENQUEUED] = enqueued
        progress = words[j.PROGRESS]
        frame = sys._current_frames().get(self._main)
        words[j.BLOCKED] = frame is not None and frame.f_code.co_filename == C10D_FILE
        self._observer.look()
        stalled = self._observer.stalled_for(me)
        place = frame and (progress, words[j.CLAIMED], words[j.AT_GATE] or (id(frame), frame.f_lineno, stalled // 10))
        if (stalled > 0.05 or words[j.AT_GATE] or words[j.HALT]) and place != self._stack_at:
            self._stack_at = place
            me.journal.write_note(
                "stack", encode({"progress": progress, "stack": self._observer.callsites.stack(frame)})
            )
