"""The gate: a blocking collective starts only when every rank has announced a call that it can pair with.

Ranks of one node compare their journals in shared memory, and the last to arrive wakes the others. Between nodes the
relay speaks for them. The gate itself never touches the store, so nothing can block it beyond recall.
"""

from collections.abc import Callable

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.monitor.collectives.journal import Journal
from lightning_ddp_guard.monitor.node import CallState, Node, fence


class Gate:
    """Holds a collective back until every rank has announced the same one. Used on the main thread only.

    ``hold`` is called, and should raise, when the job is being stopped.
    """

    def __init__(self, node: Node, hold: Callable[[], None]) -> None:
        self._node, self._generation, self._hold = node, node.generation, hold
        self._memory = node.me.memory
        self._journal = Journal(self._memory)
        self._peers = [Journal(peer.memory) for peer in node.peers]

    def check(self, seq: int, signature: int) -> None:
        """For a call that is not gated: hold it only if a peer has already made one that it cannot pair with."""
        for peer in self._peers:
            if peer.memory.reached(self._generation) <= seq or peer.has_entered(seq, signature):
                continue
            if self._journal.conflicts(peer, seq):
                self.wait(seq)
                return

    def wait(self, seq: int) -> bool:
        """Wait for the other ranks. Returns False if some pass this call unseen, or the guard has stood down."""
        main = self._memory.main
        main.at_gate = True
        try:
            fence()  # of two ranks that arrive together, at least one must see the other
            return self._wait(seq)
        finally:
            main.at_gate = False
            main.progress += 1

    def wake_peers(self, seq: int) -> None:
        """Wake the peers that wait for this rank at ``seq``."""
        for peer in self._node.peers:
            if peer.memory.main.at_gate and peer.memory.calls.claimed == seq + 1:
                peer.gate_wakeup.wake()

    def _wait(self, seq: int) -> bool:
        node, first = self._node, self._node.ranks[0]
        missing, relay_told, has_slept = self._peers, False, False
        # A rank in a training step wakes nobody, so a waiter looks for itself too, ever less often.
        pause = TIMING.gate_first_look if node.count == 1 else TIMING.gate_last_look / 8
        while True:
            if node.is_halted():
                self._hold()
            if node.has_stood_down():
                return False
            missing = [peer for peer in missing if not self._agrees(peer, seq)]
            if not missing:
                if node.count == 1 or any(watchdog.no_store for watchdog in node.watchdogs):
                    self.wake_peers(seq)
                    return True
                if first.memory.relay.opened > seq:
                    return True
                if not relay_told:
                    relay_told = True
                    first.relay_wakeup.wake()
            if has_slept and any(watchdog.passed_unseen > seq for watchdog in node.watchdogs):
                return False
            if has_slept and self._is_released(seq):
                return True
            node.me.gate_wakeup.wait(pause)
            has_slept, pause = True, min(4 * pause, TIMING.gate_last_look)

    def _agrees(self, peer: Journal, seq: int) -> bool:
        if peer.memory.reached(self._generation) <= seq:
            return False
        if self._journal.conflicts(peer, seq):
            self._memory.main.suspect = seq + 1
            return False
        return True

    def _is_released(self, seq: int) -> bool:
        if self._memory.calls.claimed != seq + 1:  # a signal handler has made collectives of its own
            return True
        if any(watchdog.released > seq for watchdog in self._node.watchdogs):
            return True
        mains = (rank.memory.main for rank in self._node.ranks)
        return any(main.state == CallState.INTERRUPTED and main.generation == self._generation for main in mains)


class BlockOrder:
    """Chooses which gathers of a sharded model's blocks pass the gate. Used on the main thread only.

    A gate before each would cost a meeting of all ranks for every block, and keep an early rank from sending its shard
    while the others still compute. So only the first forward of a stage is gated throughout, and after it the first
    block of each. The choice follows from the order of the calls alone, so ranks with the same calls choose alike.
    """

    def __init__(self) -> None:
        self._stage = ""
        self._places: dict[str, int] = {}  # in the order in which the stage first gathered them
        self._previous = 0

    def continues_forward(self, stage: str, block: str) -> bool:
        """Note a gather. Says whether the stage has met this block before, and later than the previous one."""
        if stage != self._stage:
            self._stage, self._places = stage, {}
        is_known = block in self._places
        previous, self._previous = self._previous, self._places.setdefault(block, len(self._places))
        return is_known and self._previous > previous
