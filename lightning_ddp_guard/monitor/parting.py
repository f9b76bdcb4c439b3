"""A rank's last moments, after its guarded call has returned. Its exit can decide the fate of the job.

A launcher kills every rank as soon as one fails, and takes the job's status from the first rank. So a rank that is
about to exit says so and gives the ranks of its node the time to report, and it does not exit 0 from a stopped job.
"""

import faulthandler
import os
import sys
import time

from lightning_ddp_guard.monitor import journal as j
from lightning_ddp_guard.monitor.observer import is_gone
from lightning_ddp_guard.monitor.processes import exit_now
from lightning_ddp_guard.monitor.team import Team

_PEERS_S = 20.0
_RESCUE_S = 3600.0  # the peers' watchdogs keep the real deadline
_SHUTDOWN_S = 60.0


def wait_for_peers(team: Team, uncaught: bool) -> None:
    words = team.me.journal.words
    if words[j.STATE] == j.INTERRUPTED:
        return
    words[j.EXITING] = uncaught and words[j.STATE] == j.FAILED
    started = time.monotonic()
    while time.monotonic() - started < (_RESCUE_S if words[j.HALT] else _PEERS_S) and not team.note("over"):
        if not any(peer.journal.words[j.WATCHED] and not is_gone(peer.pid) for peer in team.peers):
            return
        time.sleep(0.02)


def at_exit(team: Team) -> None:
    words = team.me.journal.words
    wait_for_peers(team, uncaught=hasattr(sys, "last_value") or words[j.EXITING] == 1)
    if words[j.HALT] and words[j.STATE] == j.CLOSED:
        exit_now([member.pid for member in team.members])
    if words[j.HALT]:
        # Destroying a group with a call in flight can block for good. This timer is C: it needs no interpreter.
        faulthandler.dump_traceback_later(_SHUTDOWN_S, exit=True, file=os.open(os.devnull, os.O_WRONLY))
