"""The gate between nodes. One thread on each node speaks for its ranks, so the store's work grows with nodes alone.

Each node adds ``1 + (its digest of the call << 20)`` to one counter. The node that brings the count to the number of
nodes sees from the sum whether all digests were its own, and opens the gate or leaves the matter to the watchdog.
"""

import threading
from collections.abc import Callable

from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.gate import conflicts
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.monitor.wire import Wire

_COUNT_BITS = 20
_LOOK_S = 1.0  # it is rung when there is work
_OPEN, _DISPUTED = "open", "disputed"


class Relay:
    """``names`` digests the names in ungated calls since the last gate, which no other node has seen."""

    def __init__(self, team: Team, wire: Wire, names: Callable[[int], int]) -> None:
        self._team, self._wire, self._names = team, wire, names
        self._session = team.sessions
        self._handled = self._waiting_at = j.NONE
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="ddp-guard-relay", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._team.me.relay_bell.ring()

    def join(self, seconds: float) -> None:
        self._thread.join(seconds)

    def abandoned_key(self) -> str | None:
        """The key that the thread is blocked on, if the node's ranks no longer wait for it. Setting it frees it."""
        position = self._waiting_at
        if position != j.NONE and (self._stopping or position not in self._gates()):
            return f"open/{position}"
        return None

    def _gates(self) -> list[int]:
        journals = (member.journal.words for member in self._team.members)
        return [words[j.CLAIMED] - 1 for words in journals if words[j.AT_GATE] and words[j.SESSION] == self._session]

    def _run(self) -> None:
        while not self._stopping:
            position = min((gate for gate in self._gates() if gate > self._handled), default=j.NONE)
            signature = self._agreed(position) if position != j.NONE else None
            if signature is None:
                self._team.me.relay_bell.wait(_LOOK_S)
                continue
            self._handled = position
            try:
                word = j.OPENED if self._meet(position, signature) else j.DISPUTED
            except (RuntimeError, OSError):
                self._wire.reconnect("relay")  # the link thread tells whether the store is lost
                word = j.DISPUTED
            finally:
                self._waiting_at = j.NONE
            self._team.me.journal.words[word] = position + 1
            self._team.ring_gates()

    def _agreed(self, position: int) -> int | None:
        journals = [member.journal for member in self._team.members]
        if any(journal.words[j.NO_STORE] or journal.reached(self._session) <= position for journal in journals):
            return None
        known = [journal for journal in journals if journal.signature(position) is not None]
        if not known or any(conflicts(known[0], journal, position) for journal in known[1:]):
            return None
        return known[0].signature(position)

    def _meet(self, position: int, signature: int) -> bool:
        team, store = self._team, self._wire.client("relay")
        share = 1 + (((signature ^ self._names(position)) & 0xFFFFFFF) << _COUNT_BITS)
        total = store.add(f"gate/{position}", share)
        previous, team.last_gate = team.last_gate, position
        if total % (1 << _COUNT_BITS) < team.nodes:
            self._waiting_at = position
            return store.get(f"open/{position}") == _OPEN.encode()
        agreed = total == share * team.nodes
        store.set(f"open/{position}", _OPEN if agreed else _DISPUTED)
        team.spent_keys += [f"gate/{position}", f"open/{previous}"]  # every node is here, so it has read that one
        return agreed
