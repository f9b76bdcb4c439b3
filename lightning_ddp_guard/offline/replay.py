"""Send spooled envelopes to one destination. A file is removed only after the server has accepted it."""

import gzip
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Literal

import urllib3

from lightning_ddp_guard.compat.sentry import Connection
from lightning_ddp_guard.offline import envelopes, spool
from lightning_ddp_guard.offline.dsn import Dsn
from lightning_ddp_guard.offline.hosts import origin
from lightning_ddp_guard.offline.inventory import Entry
from lightning_ddp_guard.offline.rate_limits import RateLimits
from lightning_ddp_guard.offline.web import open_pool

_TIMEOUT_S = 30.0
_PAUSES_S = (0.5, 2.0)  # before the second and the third try
_MOST_FAILURES = 3  # envelopes in a row: one that trips the server must not hold back the others
_LARGE = 1 << 20  # a server may hang up on a body that is over its limit, and not answer 413
_NEVER_AGAIN = (400, 413, 422)

Fate = Literal["sent", "rejected", "kept"]


@dataclass(frozen=True)
class Result:
    entry: Entry
    fate: Fate
    reason: str = ""


@dataclass(frozen=True)
class _Answer:
    status: int  # 0 if none came
    text: str


class Replay:
    """``max_wait`` is the longest to wait on rate limits with nothing accepted. ``on_wait`` is told of each wait."""

    def __init__(self, dsn: Dsn, max_wait: float, on_wait: Callable[[float], None]) -> None:
        self._dsn, self._max_wait, self._on_wait = dsn, max_wait, on_wait
        self._limits = RateLimits()
        self._failures = 0
        self._waited = 0.0
        self._given_up = ""

    def run(self, entries: Sequence[Entry]) -> Iterator[Result]:
        """Yield one result for each entry. Raises OSError if a file cannot be removed or moved."""
        with open_pool(origin(self._dsn.server), Connection(sentry=True), _TIMEOUT_S) as pool:
            while entries:
                limited = []
                for entry in entries:
                    if self._given_up:
                        yield Result(entry, "kept", self._given_up)
                    elif self._wait_for(entry) or (result := self._deliver(pool, entry)) is None:
                        limited.append(entry)
                    else:
                        yield result
                if limited and not self._given_up:
                    self._sit_out(min(map(self._wait_for, limited)))
                entries = limited

    def _wait_for(self, entry: Entry) -> float:
        return self._limits.wait(entry.types, time.monotonic())

    def _sit_out(self, seconds: float) -> None:
        self._waited += seconds
        if self._waited > self._max_wait:
            self._given_up = f"the server is rate limiting (429), and asks for {seconds:.0f} s more; see --max-wait"
        elif seconds:
            self._on_wait(seconds)
            time.sleep(seconds)

    def _deliver(self, pool: urllib3.PoolManager, entry: Entry) -> Result | None:
        """None stands for a rate limit."""
        try:
            envelope = envelopes.parse(entry.path.read_bytes())
        except (OSError, ValueError) as error:
            return Result(entry, "kept", f"{entry.path} changed while the spool was being sent: {error}")
        answer = self._post(pool, envelope, entry)
        for pause in _PAUSES_S:
            if 0 < answer.status < 500 or self._wait_for(entry):
                break
            time.sleep(pause)
            answer = self._post(pool, envelope, entry)
        return None if answer.status == 429 else self._settle(entry, answer)

    def _settle(self, entry: Entry, answer: _Answer) -> Result:
        if 200 <= answer.status < 300:
            entry.path.unlink(missing_ok=True)
            self._failures, self._waited = 0, 0.0
            return Result(entry, "sent")
        if answer.status in _NEVER_AGAIN:
            return Result(entry, "rejected", f"{answer.text}; moved to {spool.set_aside(entry.path, spool.REJECTED)}")
        self._failures += 1
        may_be_this_envelope = answer.status >= 500 or (answer.status == 0 and entry.size > _LARGE)
        if not may_be_this_envelope or self._failures >= _MOST_FAILURES:
            self._given_up = answer.text
        return Result(entry, "kept", answer.text)

    def _post(self, pool: urllib3.PoolManager, envelope: envelopes.Envelope, entry: Entry) -> _Answer:
        body = gzip.compress(envelopes.serialize(_outgoing(envelope, self._dsn)), compresslevel=6)
        headers = {
            "Content-Type": "application/x-sentry-envelope",
            "Content-Encoding": "gzip",
            "X-Sentry-Auth": self._dsn.authorization,
        }
        try:
            response = pool.request("POST", self._dsn.url, body=body, headers=headers, redirect=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return _Answer(0, f"no answer from the server: {error.__cause__ or error}")
        self._limits.update(response.status, response.headers, entry.types, time.monotonic())
        detail = " ".join(response.data[:200].decode(errors="replace").split())
        if response.status < 300 and "html" in response.headers.get("Content-Type", "") and detail.startswith("<"):
            return _Answer(0, "a web page answered in place of Sentry, perhaps a network's login page")
        return _Answer(response.status, f"the server answered {response.status} {detail or response.reason}")


def _outgoing(envelope: envelopes.Envelope, dsn: Dsn) -> envelopes.Envelope:
    """Stamp the time, and leave no trace of another DSN: Sentry refuses headers that disagree on the project."""
    headers = {name: value for name, value in envelope.headers.items() if name != "dsn"}
    headers["sent_at"] = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    if isinstance(trace := headers.get("trace"), dict) and trace.get("public_key") != dsn.key:
        del headers["trace"]
    return envelopes.Envelope(headers, envelope.items)
