"""The gate: a blocking collective starts only when every rank has announced the same call.

Ranks of one node compare their journals in shared memory, and the last to arrive rings the others awake. Between
nodes the relay speaks for them. The gate itself never touches the store, so nothing can block it beyond recall.
"""

from collections.abc import Callable

from lightning_ddp_guard.diagnosis.pairing import difference
from lightning_ddp_guard.monitor import entries
from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.team import Member, Team

# Ranks that pass in a training step ring no bell, so waiters look for themselves too, ever less often.
_FIRST_LOOK_S = 0.01
_LAST_LOOK_S = 1.0


def conflicts(mine: j.Journal, theirs: j.Journal, position: int) -> bool:
    """Whether two ranks that have both entered this position made calls that cannot pair."""
    signature = theirs.signature(position)
    if signature is None or signature == mine.signature(position):
        return False
    a, b = entries.read(mine.entry(position), position), entries.read(theirs.entry(position), position)
    return a is not None and b is not None and difference(a, b) is not None


class Gate:
    """``stopped`` is called, and should raise, when the job is being stopped."""

    def __init__(self, team: Team, stopped: Callable[[], None]) -> None:
        self._me, self._peers, self._members = team.me, team.peers, team.members
        self._session = team.sessions
        self._between_nodes = team.nodes > 1
        self._stopped = stopped

    def check(self, position: int) -> None:
        """For a call that is not gated: hold it only if a peer has already made one that it cannot pair with."""
        mine = self._me.journal
        for peer in self._peers:
            theirs = peer.journal
            if theirs.reached(self._session) > position and conflicts(mine, theirs, position):
                self.wait(position)
                return

    def wait(self, position: int) -> bool:
        """Wait for the other ranks. Returns False if some pass this call unseen, so that waiting again is a waste."""
        me = self._me
        words = me.journal.words
        missing, announced, first = self._peers, False, True
        pause = _LAST_LOOK_S / 8 if self._between_nodes else _FIRST_LOOK_S
        words[j.AT_GATE] = 1
        try:
            while True:
                if words[j.HALT]:
                    self._stopped()
                missing = missing and [peer for peer in missing if not self._agrees(peer, position)]
                if not missing:
                    if not self._between_nodes or self._highest(j.NO_STORE):
                        self.ring(position)
                        return True
                    if self._highest(j.OPENED) > position:
                        return True
                    if not announced:
                        announced = True
                        self._members[0].relay_bell.ring()
                if not first:
                    if self._highest(j.RELEASED_FOR_GOOD) > position:
                        return False
                    if self._highest(j.RELEASED) > position or self._someone_is_interrupted():
                        return True
                    if words[j.CLAIMED] != position + 1:  # a signal handler has made collectives of its own
                        return True
                me.gate_bell.wait(pause)
                first, pause = False, min(4 * pause, _LAST_LOOK_S)
        finally:
            words[j.AT_GATE] = 0
            words[j.PROGRESS] += 1

    def _agrees(self, peer: Member, position: int) -> bool:
        if peer.journal.reached(self._session) <= position:
            return False
        if conflicts(self._me.journal, peer.journal, position):
            self._me.journal.words[j.SUSPECT] = position + 1
            return False
        return True

    def ring(self, position: int) -> None:
        """Wake the peers that wait for this rank at ``position``."""
        for peer in self._peers:
            words = peer.journal.words
            if words[j.AT_GATE] and words[j.CLAIMED] == position + 1:
                peer.gate_bell.ring()

    def _highest(self, word: int) -> int:
        return max(member.journal.words[word] for member in self._members)

    def _someone_is_interrupted(self) -> bool:
        return any(
            member.journal.words[j.STATE] == j.INTERRUPTED and member.journal.words[j.SESSION] == self._session
            for member in self._members
        )
