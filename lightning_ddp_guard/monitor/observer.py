"""Turns the journals of a node into rank states."""

import contextlib
import dataclasses
import math
import time

import psutil
from msgspec import convert

from lightning_ddp_guard.diagnosis.rules.evidence import IDLE
from lightning_ddp_guard.monitor import entries
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.answers import Sighting
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.crash import parse_dump
from lightning_ddp_guard.monitor.team import Member, Team
from lightning_ddp_guard.records.names import Status
from lightning_ddp_guard.records.state import Call, Frame, RankState

SILENT_S = 2.0
_MISSED_BEAT_S = 0.35
_LONGEST_TICK_S = 0.75
_MOST_CALLS = 32


class Clock:
    """Seconds for which this process has been running. A suspended or starved job grows no older."""

    def __init__(self) -> None:
        self.now = 0.0
        self._last = time.monotonic()

    def advance(self) -> None:
        time_ = time.monotonic()
        self.now += min(time_ - self._last, _LONGEST_TICK_S)
        self._last = time_


class _Track:
    def __init__(self, member: Member) -> None:
        self.member = member
        self.progress: tuple[int, ...] = ()
        self.reached = self.heartbeat = j.NONE
        self.progressed_at = self.arrived_at = self.beat_at = 0.0
        self._gone, self._probed_at = False, 0.0

    def update(self, now: float) -> None:
        words = self.member.journal.words
        reached = max(words[j.CLAIMED], words[j.ENQUEUED])
        progress = (words[j.PROGRESS], reached, words[j.ASIDES], words[j.BLOCKED], words[j.STATE])
        if progress != self.progress:
            self.progress, self.progressed_at = progress, now
        if reached != self.reached:
            self.reached, self.arrived_at = reached, now
        if words[j.HEARTBEAT] != self.heartbeat:
            self.heartbeat, self.beat_at = words[j.HEARTBEAT], now

    def gone(self, now: float) -> bool:
        if not self._gone and now - max(self.beat_at, self._probed_at - _MISSED_BEAT_S / 2) > _MISSED_BEAT_S:
            self._gone, self._probed_at = is_gone(self.member.pid), now
        return self._gone


def is_gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True
    except (psutil.Error, OSError):
        return False


class Observer:
    def __init__(self, team: Team, callsites: Callsites, default_limit: float) -> None:
        self.clock = Clock()
        self._team, self.callsites, self._default_limit = team, callsites, default_limit
        self._tracks = {member.rank: _Track(member) for member in team.members}

    def look(self) -> None:
        """Cheap: a few words of each journal."""
        self.clock.advance()
        for track in self._tracks.values():
            track.update(self.clock.now)

    def stalled_for(self, member: Member) -> float:
        return self.clock.now - self._tracks[member.rank].progressed_at

    def is_gone(self, member: Member) -> bool:
        return self._tracks[member.rank].gone(self.clock.now)

    def is_silent(self, member: Member) -> bool:
        return self.clock.now - self._tracks[member.rank].beat_at > SILENT_S

    def is_idle(self) -> bool:
        """Whether this rank is under ``idle()``, where the guard does everything less often."""
        return self._team.me.journal.place()[3] == IDLE

    def is_watching(self, member: Member) -> bool:
        """Whether that rank's watchdog is at work."""
        return member is self._team.me or not (
            member.journal.words[j.WATCHED] == 0 or self.is_gone(member) or self.is_silent(member)
        )

    def speaker(self) -> Member:
        """The rank that judges, prints and uses the store for this node."""
        return next(member for member in self._team.members if self.is_watching(member))

    def sightings(self, calls: int = _MOST_CALLS) -> list[Sighting]:
        return [self._sight(track, calls, True) for track in self._tracks.values()]

    def glances(self, calls: int = _MOST_CALLS) -> list[Sighting]:
        """Enough to suspect a fault: no stacks, and one rank's calls, since those of a node are compared on it."""
        me = self._team.me
        return [self._sight(track, calls if track.member is me else 1, False) for track in self._tracks.values()]

    def _sight(self, track: _Track, calls: int, with_stack: bool) -> Sighting:
        member, now = track.member, self.clock.now
        journal, words = member.journal, member.journal.words
        session, state = words[j.SESSION], words[j.STATE]
        reached = journal.reached(session)
        moved_on = words[j.PROGRESS] != track.progress[0] or reached != track.reached if track.progress else True
        limit, limit_set, own, stage, hook = journal.place()
        status = self._status(track, state)
        failure = journal.note("error") or {}
        error, stack = failure.get("error", ""), stack_of(journal) if with_stack else ()
        if status == "failed":
            stack = tuple(convert(frame, Frame) for frame in failure.get("stack", ()))
        elif status in ("dead", "silent") and (dump := journal.dump()):
            error, places = parse_dump(dump, words[j.THREAD])
            stack = self.callsites.frames(places) or stack
        elif status in ("dead", "silent"):
            error = ""
        # A dead rank could not publish that it had entered backward's all_reduce; its entry there is the best guess.
        last = reached + (status == "dead")
        return Sighting(
            session=session,
            is_open=state == j.OPEN,
            left_at=entries.index_of(words[j.LEFT_AT]),
            failed_in=failure.get("session", j.NONE),
            state=RankState(
                rank=member.rank,
                host=self._team.host,
                pid=member.pid,
                status=status,
                stage=stage or "startup",
                section=stage if own else "",
                hook=hook,
                epoch=entries.optional(words[j.EPOCH]),
                batch=entries.optional(words[j.BATCH]),
                batches=words[j.BATCHES],
                train_passes=words[j.TRAIN_PASSES],
                train_batches=words[j.TRAIN_BATCHES],
                eval_passes=words[j.EVAL_PASSES],
                eval_batches=words[j.EVAL_BATCHES],
                reached=entries.index_of(reached),
                at_gate=bool(words[j.AT_GATE]) and status == "waiting",
                stalled_for=0.0 if moved_on else round(now - track.progressed_at, 2),
                arrived_ago=0.0 if reached != track.reached else round(now - track.arrived_at, 2),
                limit=None if math.isinf(limit) else limit or self._default_limit,
                limit_set=limit_set,
                exited=bool(words[j.EXITING]) or (track.gone(now) and status != "failed"),
                can_rescue=bool(words[j.CAN_RESCUE]) and self.is_watching(member),
                error=error,
                link_error=status == "failed" and failure.get("link", False),
                stack=stack,
                collectives=_calls(journal, session, last, calls),
            ),
        )

    def _status(self, track: _Track, state: int) -> Status:
        words = track.member.journal.words
        if state != j.OPEN:
            ended: dict[int, Status] = {j.CLOSED: "left", j.FAILED: "failed", j.INTERRUPTED: "interrupted"}
            return ended[state]
        if self.is_gone(track.member):
            return "dead"
        if self.is_silent(track.member):
            return "silent"
        return "waiting" if words[j.AT_GATE] or words[j.BLOCKED] else "running"

    def align(self, sightings: list[Sighting]) -> tuple[int, list[RankState]]:
        """See every rank from the earliest session that is still open, and return that session too."""
        focus = min((each.session for each in sightings if each.is_open), default=self._team.sessions)
        states = [_seen_from(focus, each, self._default_limit) for each in sightings]
        return focus, sorted(states, key=lambda state: state.rank)


def stack_of(journal: j.Journal) -> tuple[Frame, ...]:
    note = journal.note("stack")
    if note and note["progress"] == journal.words[j.PROGRESS]:
        with contextlib.suppress(ValueError):
            return tuple(convert(frame, Frame) for frame in note["stack"])
    return ()


def _seen_from(focus: int, sighting: Sighting, default_limit: float) -> RankState:
    state = sighting.state
    error = state.error if sighting.failed_in == focus or state.status == "dead" else ""
    if sighting.session == focus:
        return state if error == state.error else dataclasses.replace(state, error=error)
    bare = RankState(state.rank, state.host, state.pid, stalled_for=state.stalled_for, arrived_ago=state.arrived_ago)
    if sighting.session > focus:
        return dataclasses.replace(bare, status="failed" if error else "left", error=error, reached=sighting.left_at)
    if state.exited:
        return dataclasses.replace(bare, status="left", exited=True)
    return dataclasses.replace(bare, hook="between guarded calls", limit=default_limit)


def _calls(journal: j.Journal, session: int, reached: int, most: int) -> tuple[Call, ...]:
    """The latest calls in the order in which they were made."""
    start = session << j.SESSION_SHIFT
    made: list[tuple[float, Call | None]] = []
    for position in range(reached - 1, max(start, reached - j.RING) - 1, -1):
        if len(made) >= most:
            break
        if entry := journal.entry(position):
            made.append((position, entries.read(entry, position)))
    made += [(after - 0.5, entries.read(entry, None)) for after, entry in journal.asides() if after >= start]
    return tuple(call for _, call in sorted(made, key=lambda pair: pair[0]) if call)[-most:]
