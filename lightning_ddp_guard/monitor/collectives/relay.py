"""The gate between nodes. One thread on each node speaks for its ranks, so the store's work grows with nodes alone.

Each node adds ``1 + (its digest of the call << 20)`` to one counter. The node that brings the count to the number of
nodes sees from the sum whether all digests were its own, and opens the gate or leaves the matter to the watchdog.
"""

from collections.abc import Callable

from lightning_ddp_guard._deadlines import TIMING, Task
from lightning_ddp_guard._errors import log
from lightning_ddp_guard.monitor.collectives.journal import Journal
from lightning_ddp_guard.monitor.node import UNSET, Node, fence
from lightning_ddp_guard.store.client import StoreClient, StoreError
from lightning_ddp_guard.store.connections import Connections

_COUNT_BITS = 20
_OPEN, _DISPUTED = b"open", b"disputed"


class Relay:
    """The thread that keeps the gate between nodes. It runs on each node's first rank.

    Other threads may call ``stop``, ``is_abandoned`` and ``free``.
    ``names`` digests the names in the ungated calls since the last gate, which no other node has seen.
    """

    def __init__(self, node: Node, store: Connections, names: Callable[[int], int]) -> None:
        self._node, self._store, self._names, self._generation = node, store, names, node.generation
        self._journals = [Journal(rank.memory) for rank in node.ranks]
        self._handled = self._waiting_at = UNSET
        self._stopping = False
        self.task = Task(self._run, "relay")

    def stop(self) -> None:
        self._stopping = True
        self._node.me.relay_wakeup.wake()

    def is_abandoned(self) -> bool:
        """Whether the thread is blocked in the store at a gate where this node's ranks no longer wait."""
        seq = self._waiting_at
        return seq != UNSET and (self._stopping or seq not in self._gates())

    def free(self, client: StoreClient) -> None:
        """End such a wait, through the calling thread's own client."""
        seq = self._waiting_at
        if self.is_abandoned() and seq == self._waiting_at:
            client.compare_set(f"open/{seq}", "", "abandoned")

    def _gates(self) -> list[int]:
        memories = [journal.memory for journal in self._journals if journal.memory.main.at_gate]
        return [memory.calls.claimed - 1 for memory in memories if memory.main.generation == self._generation]

    def _run(self) -> None:
        while not self._stopping:
            seq = min((gate for gate in self._gates() if gate > self._handled), default=UNSET)
            if seq == UNSET or (signature := self._agreed_on_node(seq)) is None:
                self._node.me.relay_wakeup.wait(TIMING.gate_last_look)
                continue
            self._handled = seq
            if self._agreed_between_nodes(seq, signature):
                self._node.me.memory.relay.opened = seq + 1
            else:
                self._node.me.memory.relay.disputed = seq + 1
            fence()  # a rank that arrives just now either sees the answer, or is seen at the gate
            self._node.wake_gates()

    def _agreed_on_node(self, seq: int) -> int | None:
        """The call's signature, once all ranks of this node have made calls that pair."""
        for journal in self._journals:
            if journal.memory.watchdog.no_store or journal.memory.reached(self._generation) <= seq:
                return None
        known = [journal for journal in self._journals if journal.signature(seq) is not None]
        if not known or any(known[0].conflicts(journal, seq) for journal in known[1:]):
            return None
        return known[0].signature(seq)

    def _agreed_between_nodes(self, seq: int, signature: int) -> bool:
        try:
            return self._meet(self._store.client("relay"), seq, signature)
        except StoreError:
            log.debug("The relay lost its connection; the exchange tells whether the store is lost", exc_info=True)
            self._store.forget("relay")
            return False
        finally:
            self._waiting_at = UNSET

    def _meet(self, client: StoreClient, seq: int, signature: int) -> bool:
        node = self._node
        share = 1 + (((signature ^ self._names(seq)) & 0xFFFFFFF) << _COUNT_BITS)
        total = client.add(f"gate/{seq}", share)
        previous, node.last_gate = node.last_gate, seq
        if total % (1 << _COUNT_BITS) < node.count:
            self._waiting_at = seq
            # After a store that was slow to answer, the exchange may have ended, and nobody would end this wait.
            return not self._stopping and client.wait_for(f"open/{seq}") == [_OPEN]
        agreed = total == share * node.count
        client.set({f"open/{seq}": _OPEN if agreed else _DISPUTED})
        node.spent_keys += [f"gate/{seq}", f"open/{previous}"]  # every node is here, so it has read that one
        return agreed
