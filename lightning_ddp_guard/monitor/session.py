"""The guard of one rank for one Trainer call or ``guard()`` block: it puts the parts together, and takes them away."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from lightning_ddp_guard._deadlines import within
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.answers import Answer, publish
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.ending import Outlets
from lightning_ddp_guard.monitor.limits import Limits
from lightning_ddp_guard.monitor.observer import Observer, is_gone
from lightning_ddp_guard.monitor.position import Position
from lightning_ddp_guard.monitor.recorder import Recorder
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.monitor.watchdog import Watchdog
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.wording import printable

# How long a rank that raised stays, so that the others can tell whether they wait for it.
_LINGER_S = 2.0
_LINGER_ON_LINK_ERROR_S = 8.0
_PROPOSAL_S = 20.0
_COUNTERS = (j.BATCHES, j.TRAIN_PASSES, j.TRAIN_BATCHES, j.EVAL_PASSES, j.EVAL_BATCHES, j.CAN_RESCUE, j.BLOCKED)


class Session:
    """``counter`` is the backend's count of operations. Build it, ``open`` it and ``close`` it on the same thread."""

    def __init__(
        self,
        team: Team,
        counter: Callable[[], int],
        settings: Settings,
        default_limit: float,
        outlets: Outlets,
        callsites: Callsites,
    ) -> None:
        team.sessions += 1
        self.team, self.words = team, team.me.journal.words
        self.patches = Patches()
        self.cleanup = contextlib.ExitStack()
        self.thread = threading.get_ident()
        self.position = Position(team.me.journal, Limits(settings, default_limit))
        self.recorder = Recorder(team, self.position, callsites, counter, self.hold)
        self._observer = Observer(team, callsites, default_limit)
        self.watchdog = Watchdog(team, self._observer, self.recorder, settings, outlets)

    def open(self, stage: str) -> None:
        words, start = self.words, self.team.sessions << j.SESSION_SHIFT
        for word in _COUNTERS:
            words[word] = 0
        words[j.EPOCH] = words[j.BATCH] = j.NONE
        words[j.THREAD] = self.thread
        self.position.move(stage)
        words[j.STATE] = j.OPEN
        words[j.SESSION] = self.team.sessions
        words[j.CLAIMED] = words[j.ENQUEUED] = start
        self.watchdog.start()

    def hold(self) -> None:
        """The job is being stopped: stay until the report and the rescue are done, then raise."""
        if threading.current_thread().name == "ddp-guard-task":
            raise RuntimeError("saving it needs the other ranks, as a sharded optimizer does")
        self.watchdog.is_holding = True
        self.watchdog.wake()
        self.watchdog.done.wait()
        if self.watchdog.incident is not None:
            raise GuardError(self.watchdog.incident) from None

    def halt(self, incident: Incident) -> NoReturn:
        """Stop the job on an incident that every rank has arrived at by itself."""
        self.watchdog.is_holding = True
        if self.team.node == 0:
            self.watchdog.proposal = incident
        if not self.watchdog.done.wait(_PROPOSAL_S) and self.words[j.HALT]:
            self.watchdog.done.wait()
        raise GuardError(self.watchdog.incident or incident) from None

    def interrupt(self) -> None:
        """A signal asks the job to end. From here on the guard stands aside, unless a fault came first."""
        if self.words[j.STATE] == j.OPEN and self._a_peer_is_lost():
            self._linger(_LINGER_S)  # a launcher sends SIGTERM to the survivors
        if self.words[j.HALT]:
            self.hold()
        self.recorder.gating = False
        self.words[j.STATE] = j.INTERRUPTED
        self.team.ring_gates()
        self.watchdog.announce()

    def close(self, error: BaseException | None = None, interrupted: bool = False) -> None:
        """Raises GuardError in place of ``error`` where that is only the echo of another rank's fault."""
        words = self.words
        try:
            words[j.LEFT_AT] = words[j.CLAIMED] = max(
                self.recorder.next_position(), self.team.sessions << j.SESSION_SHIFT
            )
            if interrupted or isinstance(error, KeyboardInterrupt):
                words[j.STATE] = j.INTERRUPTED
            elif words[j.STATE] == j.OPEN and error is not None and not words[j.HALT]:
                self._fail(error)
            elif words[j.STATE] == j.OPEN:
                words[j.STATE] = j.CLOSED if error is None else j.FAILED
        finally:
            self.patches.undo()
            self.watchdog.stop()
            self.recorder.retire()
            self.cleanup.close()
            self._say_goodbye()
        incident = self.watchdog.incident
        if incident is not None and (error is None or c10d.is_link_error(error)):
            raise GuardError(incident) from None

    def _fail(self, error: BaseException) -> None:
        link = c10d.is_link_error(error)
        # The traceback starts at the guard's own frame; the stack above that is still the user's.
        places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]
        text = traceback.format_exception_only(type(error), error)[-1 if isinstance(error, SyntaxError) else 0]
        note = {
            "session": self.team.sessions,
            "error": printable(text.strip().splitlines()[0][:300]),
            "link": link,
            "stack": self._observer.callsites.frames(places),
        }
        self.team.me.journal.write_note("error", encode(note))
        self.words[j.STATE] = j.FAILED
        if self.team.world_size > 1:
            self._linger(_LINGER_ON_LINK_ERROR_S if link else _LINGER_S + (self.team.nodes > 1))

    def _linger(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.words[j.HALT] and not self._all_have_ended():
            time.sleep(0.01)

    def _all_have_ended(self) -> bool:
        if self.team.nodes > 1:
            return self.watchdog.judge.all_ended
        journals = [member.journal.words for member in self.team.members]
        session = self.team.sessions
        ended = all(w[j.SESSION] > session or (w[j.SESSION] == session and w[j.STATE] != j.OPEN) for w in journals)
        # After a backend error there is still a verdict to come, on whoever went first.
        return ended and not (self.team.me.journal.note("error") or {}).get("link")

    def _a_peer_is_lost(self) -> bool:
        return any(
            words[j.STATE] in (j.OPEN, j.FAILED) and words[j.SESSION] == self.team.sessions and is_gone(peer.pid)
            for peer in self.team.peers
            for words in (peer.journal.words,)
        )

    def _say_goodbye(self) -> None:
        """The last rank of a node to leave tells the others how its ranks ended: nobody will answer for them now."""
        team, wire = self.team, self.team.wire
        if wire is None or any(member.journal.words[j.WATCHED] for member in team.members):
            return

        def tell() -> None:
            if not wire.server_is_gone():
                self._observer.look()
                publish(wire.shared, team.node, Answer(wire.line, self._observer.sightings()))

        with contextlib.suppress(Exception):
            within(2.0, tell)
