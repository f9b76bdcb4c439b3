"""What follows a verdict: print, write, rescue, and only then let any rank go, since launchers kill the rest at once.

Every rank's watchdog runs the same steps, each under a deadline. They pass four notes: ``stop`` (the verdict),
``rescued``, ``end`` (the report is final) and, within a node, ``over`` (the speaker has printed and tidied up).
"""

import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import convert

from lightning_ddp_guard._deadlines import within
from lightning_ddp_guard.diagnosis.rules.evidence import locate, rows_of
from lightning_ddp_guard.diagnosis.rules.rescuer import choose_rescuer
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.crash import STACK_SIGNAL, parse_dump
from lightning_ddp_guard.monitor.link import Link
from lightning_ddp_guard.monitor.observer import Observer, stack_of
from lightning_ddp_guard.monitor.processes import kill_rank
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import Frame
from lightning_ddp_guard.reporting import publishing as report
from lightning_ddp_guard.reporting.folder import RESCUE_FILE, replacing
from lightning_ddp_guard.reporting.message import render, render_ending
from lightning_ddp_guard.reporting.terminal import say

_STEPS_S = 20.0  # for the judge to print, write and notify
_ECHO_S = 2.0
_MOST_ROWS = 32


class Rescue(Protocol):
    def is_wanted(self) -> bool:
        """Whether there is training to lose."""

    def save(self, path: str) -> None:
        """Write a checkpoint, or raise an error that says why not."""


@dataclass(frozen=True)
class Outlets:
    """Where an incident goes."""

    report_dir: str
    listener: report.Listener | None = None
    rescue: Rescue | None = None
    rescue_limit: float = 600.0


@dataclass(frozen=True)
class Stop:
    incident: Incident  # with the state of one culprit only
    judge: int
    rescuer: int | None


class Ending:
    """``beat`` keeps this rank's heartbeat and clock going, and ``link`` gives the link if this rank is the speaker."""

    def __init__(
        self,
        team: Team,
        observer: Observer,
        outlets: Outlets,
        beat: Callable[[], None],
        link: Callable[[], Link | None],
    ) -> None:
        self._team, self._observer, self._outlets, self._beat, self._link = team, observer, outlets, beat, link
        self._members = {member.rank: member for member in team.members}

    def note(self, topic: str) -> Any:
        """A note from this node or, if this rank is the speaker, from another. It then passes it on to its own."""
        note = self._team.note(topic)
        if note is None and (link := self._link()) and (note := link.notes.get(topic)) is not None:
            self._team.me.journal.write_note(topic, encode(note))
        return note

    def declare(self, incident: Incident) -> Incident:
        """The judge's part. Returns the incident as it was written."""
        incident = report.stamp(incident, self._team.run)
        rescue = self._outlets.rescue
        rescuer, refusal = choose_rescuer(incident) if rescue and rescue.is_wanted() else (None, "")
        incident = report.with_source(dataclasses.replace(incident, rescue=refusal))
        stop = Stop(_abridged(incident), self._team.me.rank, rescuer)
        self._post("stop", stop)
        self._halt_node()

        incident = self._with_silent_stacks(incident)
        say("\n" + render(incident))
        incident = self._with_late_stacks(incident)
        folder = report.save(incident, self._outlets.report_dir)
        if rescuer is not None:
            self._rescue_if_chosen(stop)
            outcome = self._await("rescued", self._outlets.rescue_limit + _ECHO_S, rescuer)
            incident = dataclasses.replace(incident, rescue=outcome or _no_rescue(f"rank {rescuer} did not answer"))
            folder = folder and report.save(incident, self._outlets.report_dir)
        report.notify(incident, self._outlets.listener)
        self._post("end", [incident.rescue, folder])
        self._finish(incident, folder)
        return incident

    def follow(self, note: Any) -> Incident:
        """Every other rank's part."""
        stop = convert(note, Stop)
        self._halt_node()
        speaks = self._team.me.journal.note("stop") is not None  # it was this rank that brought the news
        if speaks:
            say("\n" + render(stop.incident))
        self._rescue_if_chosen(stop)
        patience = _STEPS_S + (self._outlets.rescue_limit if stop.rescuer is not None else 0.0)
        rescue, folder = self._await("end", patience, stop.judge) or ("", None)
        incident = dataclasses.replace(stop.incident, rescue=rescue)
        if speaks:
            self._finish(incident, folder)
        else:
            self._await("over", _STEPS_S, stop.judge if stop.judge in self._members else self._observer.speaker().rank)
        return incident

    def _halt_node(self) -> None:
        for member in self._team.members:
            member.journal.words[j.HALT] = 1
        self._team.ring_gates()

    def _post(self, topic: str, note: object) -> None:
        self._team.me.journal.write_note(topic, encode(note))
        if link := self._link():
            link.post(topic, note)

    def _await(self, topic: str, seconds: float, sender: int) -> Any:
        deadline, forwarded = self._observer.clock.now + seconds, False
        while (note := self.note(topic)) is None and self._observer.clock.now < deadline:
            link = self._link()
            if link and not forwarded and (rescued := self._team.note("rescued")):
                link.post("rescued", rescued)
                forwarded = True
            if self._observer.is_gone(self._members[sender]) if sender in self._members else link and link.lost:
                return self.note(topic)
            self._pause()
        return note

    def _pause(self) -> None:
        time.sleep(0.05 if self._observer.speaker() is self._team.me else 0.15)
        self._beat()

    def _rescue_if_chosen(self, stop: Stop) -> None:
        rescue = self._outlets.rescue
        if rescue is None or stop.rescuer != self._team.me.rank:
            return
        path = os.path.join(self._outlets.report_dir, self._team.run, RESCUE_FILE)

        def save() -> None:
            with replacing(path) as scratch:
                rescue.save(scratch)

        failure = ""
        try:
            within(self._outlets.rescue_limit, save, meanwhile=self._beat)
        except Exception as error:
            failure = str(error) or type(error).__name__
        self._post("rescued", _no_rescue(failure[:300]) if failure else f"Training state saved: {report.shown(path)}")

    def _with_late_stacks(self, incident: Incident) -> Incident:
        """A verdict can come before the ranks of this node have published their stacks. Halted, they do so at once."""
        wanted = {s.rank for s in incident.ranks if s.status == "waiting" and not s.stack and s.rank in self._members}
        stacks: dict[int, tuple[Frame, ...]] = {}
        deadline = time.monotonic() + _ECHO_S
        while len(stacks) < len(wanted) and time.monotonic() < deadline:
            time.sleep(0.01)
            self._beat()
            stacks = {rank: stack for rank in wanted if (stack := stack_of(self._members[rank].journal))}
        return report.with_source(_with_stacks(incident, stacks)) if stacks else incident

    def _with_silent_stacks(self, incident: Incident) -> Incident:
        """A rank that cannot run Python still answers a signal. It is halted, so waking it can do no harm."""
        silent = [
            self._members[state.rank]
            for state in incident.ranks
            if state.status == "silent" and state.rank in incident.culprits and state.rank in self._members
        ]
        for member in silent:
            with contextlib.suppress(OSError):
                os.kill(member.pid, STACK_SIGNAL)
                os.kill(member.pid, signal.SIGCONT)
        deadline = time.monotonic() + 0.5
        while silent and time.monotonic() < deadline:
            done = all(member.journal.dump() for member in silent)
            self._pause()
            if done:
                break
        stacks = {
            member.rank: self._observer.callsites.frames(places)
            for member in silent
            if (places := parse_dump(member.journal.dump(), member.journal.words[j.THREAD])[1])
        }
        if not stacks:
            return incident
        ranks = _with_stacks(incident, stacks).ranks
        culprits = [state for state in ranks if state.rank in incident.culprits]
        rows = rows_of(culprits) + tuple(row for row in incident.rows if row.ranks[0] not in incident.culprits)
        location = locate(*(state.site for state in culprits))
        return report.with_source(dataclasses.replace(incident, ranks=ranks, rows=rows, location=location))

    def _finish(self, incident: Incident, folder: str | None) -> None:
        say(render_ending(incident, folder))
        link, deadline = self._link(), time.monotonic() + _ECHO_S
        # The store may live in a rank of this node: let the other nodes read the end before it goes.
        while link and not link.lost and link.seen_end < link.answered and time.monotonic() < deadline:
            self._pause()
        pids = [member.pid for member in self._team.members]
        for member in self._team.peers:
            watched = member.journal.words[j.WATCHED]
            if watched and self._observer.is_silent(member) and not self._observer.is_gone(member):
                kill_rank(member.pid, pids)
        self._team.me.journal.write_note("over", "true")


def _with_stacks(incident: Incident, stacks: dict[int, tuple[Frame, ...]]) -> Incident:
    ranks = tuple(dataclasses.replace(s, stack=stacks[s.rank]) if s.rank in stacks else s for s in incident.ranks)
    return dataclasses.replace(incident, ranks=ranks)


def _no_rescue(reason: str) -> str:
    return f"No rescue checkpoint: {reason}."


def _abridged(incident: Incident) -> Incident:
    """Small enough for a note, and still enough for the message."""
    culprit = next((state for state in incident.ranks if state.rank in incident.culprits and state.stack), None)
    ranks = (dataclasses.replace(culprit, collectives=()),) if culprit else ()
    return dataclasses.replace(incident, ranks=ranks, rows=incident.rows[:_MOST_ROWS])
