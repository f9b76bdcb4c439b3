"""Which ranks of the node are alive and moving, and which of them leads it.

The *node leader* is the lowest rank whose watchdog is at work. It diagnoses, prints and uses the store for its node.
No election is needed: every rank sees the same heartbeats, and the next takes over from a dead or silent leader.
"""

from lightning_ddp_guard._deadlines import TIMING, now
from lightning_ddp_guard.monitor.node.processes import exit_status, is_gone, is_traced
from lightning_ddp_guard.monitor.node.ranks import LocalRank, Node
from lightning_ddp_guard.monitor.node.status import UNSET
from lightning_ddp_guard.records import Stage


class _Track:
    """What was last seen of one rank, and when each part of it last changed."""

    def __init__(self) -> None:
        self.progress: tuple[int, ...] = ()
        self.reached = self.heartbeat = UNSET
        self.progressed_at = self.arrived_at = self.beat_at = self.probed_at = 0.0
        self.gone = False
        self.exit_status: int | None = None


class Liveness:
    """Which ranks of the node are alive, silent or stalled, and which one leads.

    Only the watchdog calls ``look``. Any thread may ask the rest, and gets the answer as of the last look.
    """

    def __init__(self, node: Node) -> None:
        self.now = 0.0  # the time of the last look, from the start of the guarded call
        self._node = node
        self._tracks = {rank.rank: _Track() for rank in node.ranks}
        self._start = now()

    def look(self) -> None:
        """Read a few words of each rank's status."""
        self.now = now() - self._start
        for rank in self._node.ranks:
            track, heartbeat = self._tracks[rank.rank], rank.memory.watchdog.heartbeat
            if (progress := _progress(rank)) != track.progress:
                track.progress, track.progressed_at = progress, self.now
            if (reached := _reached(rank)) != track.reached:
                track.reached, track.arrived_at = reached, self.now
            if heartbeat != track.heartbeat:
                track.heartbeat, track.beat_at = heartbeat, self.now
            if self._is_in_debugger(rank):  # no limit runs there, and none for the ranks that wait for it
                track.progressed_at = track.arrived_at = self.now

    def _is_in_debugger(self, rank: LocalRank) -> bool:
        has_missed_a_beat = self.now - self._tracks[rank.rank].beat_at > TIMING.missed_heartbeat
        if has_missed_a_beat and rank.has_watchdog:
            return not self.is_gone(rank) and is_traced(rank.pid)
        return rank.memory.watchdog.debugged

    def stalled_for(self, rank: LocalRank) -> float:
        """Seconds since the rank made progress. It is 0 for a rank that has moved since the last look."""
        track = self._tracks[rank.rank]
        return self.now - track.progressed_at if _progress(rank) == track.progress else 0.0

    def arrived_ago(self, rank: LocalRank) -> float:
        """Seconds since the rank entered its latest collective."""
        track = self._tracks[rank.rank]
        return self.now - track.arrived_at if _reached(rank) == track.reached else 0.0

    def is_gone(self, rank: LocalRank) -> bool:
        """Whether the process has ended. The kernel is asked only about a rank that has missed a heartbeat."""
        track, missed = self._tracks[rank.rank], TIMING.missed_heartbeat
        if not track.gone and self.now - track.beat_at > missed and self.now - track.probed_at > missed / 2:
            track.gone, track.probed_at = is_gone(rank.pid), self.now
            if track.gone:
                track.exit_status = exit_status(rank.pid)
        return track.gone

    def exit_status(self, rank: LocalRank) -> int | None:
        """Of a rank that is gone, unless its launcher was the first to ask."""
        return self._tracks[rank.rank].exit_status

    def is_silent(self, rank: LocalRank) -> bool:
        return self.now - self._tracks[rank.rank].beat_at > TIMING.silence

    def is_watching(self, rank: LocalRank) -> bool:
        """Whether that rank's watchdog is at work."""
        if rank is self._node.me:
            return True
        return rank.has_watchdog and not self.is_gone(rank) and not self.is_silent(rank)

    def leads(self) -> bool:
        """Whether this rank is the node leader."""
        return next(filter(self.is_watching, self._node.ranks)) is self._node.me

    def is_idle(self) -> bool:
        """Whether this rank is under ``idle()``, where the guard does everything less often."""
        return self._node.me.memory.place().stage == Stage.IDLE


def _reached(rank: LocalRank) -> int:
    return max(rank.memory.calls.claimed, rank.memory.watchdog.enqueued)


def _progress(rank: LocalRank) -> tuple[int, ...]:
    main, watchdog = rank.memory.main, rank.memory.watchdog
    return main.progress, main.state, _reached(rank), rank.memory.calls.asides, watchdog.blocked, watchdog.completed
