"""The shutdown machine's last phases, after the guarded call has returned. The main thread runs them as it exits.

A launcher kills every rank as soon as one fails, and takes the job's status from the first rank. So a rank that is
about to exit says so and gives the ranks of its node the time to report, and it does not exit 0 from a stopped job.
"""

import math

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard.monitor.node import CallState, Node, Topic, processes
from lightning_ddp_guard.monitor.shutdown.executor import Executor
from lightning_ddp_guard.monitor.shutdown.timer import limit_exit
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, StopEvent, StopPhase


def leave(node: Node, uncaught_error: bool) -> None:
    """Return once this rank may exit, or end it."""
    main = node.me.memory.main
    if uncaught_error and main.state == CallState.FAILED:
        main.exiting = True

    def events() -> dict[StopEvent, object]:
        return {
            StopEvent.EXITING: True,
            StopEvent.SIGNAL: main.state == CallState.INTERRUPTED,
            StopEvent.ENDED_WELL: main.state == CallState.CLOSED,
            StopEvent.STOP: node.is_halted(),
            StopEvent.OVER: node.notice(Topic.OVER, bool),
            StopEvent.ALONE: all(not peer.has_watchdog or processes.is_gone(peer.pid) for peer in node.peers),
        }

    line = f"ddp-guard: rank {node.me.rank} had finished, but exits with status 1: the job has been stopped."
    actions = {Action.ARM_TIMER: limit_exit, Action.EXIT: lambda: processes.exit_now(node.pids, line)}
    executor = Executor(events, actions, TIMING, StopPhase.CLOSED)
    for waited in polling(math.inf):
        executor.advance(waited)
        if executor.phase is StopPhase.GONE:
            return
