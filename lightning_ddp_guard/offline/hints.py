"""Names the cause when a process dies for want of the internet. The libraries' own errors never mention offline mode.

An incident does the same, but there is none where every rank fails alike, or before the ranks have met.
"""

import atexit

from lightning_ddp_guard.compat.processes import last_uncaught
from lightning_ddp_guard.offline.summary import notify

_KINDS = ("not-in-cache", "tracker-unreachable")


def explain_at_exit() -> None:
    atexit.unregister(_explain)
    atexit.register(_explain)


def _explain() -> None:
    if (error := last_uncaught()) is None:
        return
    from lightning_ddp_guard.diagnosis.failures import recognise  # a process that ends well need not load the table

    kind = recognise(error)
    if kind and kind.name in _KINDS:
        notify(f"{kind.headline}.\n  {kind.meaning}\n  {kind.fix}")
