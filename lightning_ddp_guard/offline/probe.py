"""Find out which servers answer, in bounded time.

Only an HTTP answer counts. A socket's timeout does not cover the name look-up, a middlebox may accept connections and
then say nothing, and behind a proxy names need not resolve at all. The threads are daemons, so that a look-up that
hangs holds up neither the verdict nor the exit.
"""

import contextlib
import threading
import time
from collections.abc import Mapping

from lightning_ddp_guard.compat.sentry import Connection

_PATIENCE_S = 1.8
_GATEWAY_FAILED = (407, 502, 503, 504, 511)


def probe(targets: Mapping[str, Connection]) -> frozenset[str]:
    """Send one HEAD request to each origin, all at once, and return those that answered."""
    deadline = time.monotonic() + _PATIENCE_S
    # urllib3 is slow to import: only a process that probes pays for it, and within the deadline.
    from lightning_ddp_guard.offline.web import open_pool, proxy_for

    answered: list[str] = []

    def ask(url: str, way: Connection) -> None:
        with contextlib.suppress(Exception), open_pool(url, way, _PATIENCE_S) as pool:
            status = pool.request("HEAD", f"{url}/", redirect=False).status
            # Over plain HTTP a proxy's refusal looks like the server's own.
            refused = status == 403 and url.startswith("http://") and proxy_for(url, way)
            if status not in _GATEWAY_FAILED and not refused:
                answered.append(url)

    threads = [threading.Thread(target=ask, args=pair, name="ddp-guard-probe", daemon=True) for pair in targets.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return frozenset(answered)
