"""Send spooled envelopes to one destination. A file that the server has accepted is set aside, and not removed:
Sentry answers before it stores an event, and may still drop it.

sentry-sdk's transport cannot serve: it never tells its caller whether an envelope arrived.
"""

import gzip
import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timezone

import urllib3
from sentry_sdk.envelope import Envelope
from tqdm import tqdm

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.offline.sentry import envelopes, rate_limits
from lightning_ddp_guard.offline.sentry.dsn import Destination
from lightning_ddp_guard.offline.sentry.inventory import REJECTED, SpoolEntry, set_aside
from lightning_ddp_guard.offline.sentry.spool import SENT
from lightning_ddp_guard.offline.web import open_pool
from lightning_ddp_guard.records import Name
from lightning_ddp_guard.reporting.terminal import show

_PAUSES_S = (0.5, 2.0)  # before the second and the third try
_MOST_FAILURES = 3  # envelopes in a row: one that trips the server must not hold back the others
_LARGE = 1 << 20  # a server may hang up on a body that is over its limit, and not answer 413
_NEVER_AGAIN = (400, 413, 422)
_NO_ANSWER = 0  # in place of a status
_HEADERS = {"Content-Type": "application/x-sentry-envelope", "Content-Encoding": "gzip"}
_show_above_bar = tqdm.external_write_mode()(show)


class Fate(Name):
    """What became of a spooled file."""

    SENT = "sent"  # and set aside
    REJECTED = "rejected"  # for good, and set aside
    KEPT = "kept"  # for another run


class Replay:
    """One run against one destination, which prints what happens to it.

    ``max_wait`` is the longest to wait on rate limits with nothing accepted. Each file is counted in ``fates`` as soon
    as its fate is known, so that the count holds after an interrupt too.
    """

    def __init__(self, destination: Destination, max_wait: float, fates: Counter[Fate]) -> None:
        self._destination, self._max_wait, self._fates = destination, max_wait, fates
        self._pool = open_pool(destination.server, {"dsn": destination}, TIMING.upload)
        self._limits = rate_limits.RateLimits()
        self._kept = Counter[str]()  # by reason
        self._failures, self._waited = 0, 0.0  # since the last envelope that was accepted
        self._given_up = ""  # the reason, once the rest is to be kept without a try

    def run(self, entries: Sequence[SpoolEntry]) -> None:
        """Send the entries. Raises OSError if a file cannot be moved.

        Each round sends what no rate limit holds back, and then waits for the first of the limits to end.
        """
        total = len(entries)
        tqdm.monitor_interval = 0  # its thread would outlive the bar
        with self._pool, tqdm(total=total, unit="event", miniters=1, leave=False, disable=None) as bar:
            while entries:
                limited = []
                for entry in entries:
                    if fate := self._deliver(entry):
                        self._fates[fate] += 1
                        bar.update()
                    else:
                        limited.append(entry)
                if limited and not self._given_up:
                    self._wait_or_give_up(min(map(self._delay, limited)))
                entries = limited
        show(f"{self._destination} {total - self._kept.total()}/{total}")  # for a log, which gets no bar
        for reason, count in self._kept.items():
            show(f"Kept {count} for {self._destination}: {reason}")

    def _keep(self, reason: str) -> Fate:
        self._kept[reason] += 1
        return Fate.KEPT

    def _delay(self, entry: SpoolEntry) -> float:
        """Seconds for which a rate limit holds the entry back."""
        return self._limits.wait(entry.types, time.monotonic())

    def _wait_or_give_up(self, seconds: float) -> None:
        self._waited += seconds
        if self._waited > self._max_wait:
            self._given_up = f"the server is rate limiting (429), and asks for {seconds:.0f} s more; see --max-wait"
        elif seconds:
            _show_above_bar(f"{self._destination} is rate limiting: waiting {seconds:.0f} s")
            time.sleep(seconds)

    def _deliver(self, entry: SpoolEntry) -> Fate | None:
        """Try up to three times. None stands for a rate limit."""
        if self._given_up:
            return self._keep(self._given_up)
        if self._delay(entry):
            return None
        try:
            envelope = envelopes.parse(entry.path.read_bytes())
        except (OSError, ValueError) as error:
            return self._keep(f"{entry.path} changed while the spool was being sent: {error}")
        _readdress(envelope, self._destination)
        for pause in (*_PAUSES_S, None):
            status, answer = self._post(envelope, entry)
            if pause is None or _NO_ANSWER < status < 500 or self._delay(entry):
                break
            time.sleep(pause)
        return None if status == 429 else self._settle(entry, status, answer)

    def _settle(self, entry: SpoolEntry, status: int, answer: str) -> Fate:
        """Act on the last answer: set the file aside, or keep it and perhaps give up on the destination."""
        if 200 <= status < 300:
            set_aside(entry.path, SENT)
            self._failures, self._waited = 0, 0.0
            return Fate.SENT
        if status in _NEVER_AGAIN:
            _show_above_bar(f"{entry.path.name} was rejected: {answer}; moved to {set_aside(entry.path, REJECTED)}")
            return Fate.REJECTED
        self._failures += 1
        may_be_this_envelope = status >= 500 or (status == _NO_ANSWER and entry.size > _LARGE)
        if not may_be_this_envelope or self._failures >= _MOST_FAILURES:
            self._given_up = answer
        return self._keep(answer)

    def _post(self, envelope: Envelope, entry: SpoolEntry) -> tuple[int, str]:
        """Make one request. Return the status, and the answer in words."""
        envelope.headers["sent_at"] = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        url = f"{self._destination.server}/api/{self._destination.project}/envelope/"
        body = gzip.compress(envelope.serialize(), compresslevel=6)
        headers = {**_HEADERS, "X-Sentry-Auth": self._destination.authorization}
        try:
            response = self._pool.request("POST", url, body=body, headers=headers, redirect=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            return _NO_ANSWER, f"no answer from the server: {error.__cause__ or error}"
        self._limits.update(response.status, response.headers, entry.types, time.monotonic())
        detail = " ".join(response.data[:200].decode(errors="replace").split())
        if response.status < 300 and "html" in response.headers.get("Content-Type", "") and detail.startswith("<"):
            return _NO_ANSWER, "a web page answered in place of Sentry, perhaps a network's login page"
        return response.status, f"the server answered {response.status} {detail or response.reason}"


def _readdress(envelope: Envelope, destination: Destination) -> None:
    """Leave no trace of another DSN: Sentry refuses headers that disagree on the project."""
    envelope.headers.pop("dsn", None)
    if isinstance(trace := envelope.headers.get("trace"), dict) and trace.get("public_key") != destination.key:
        del envelope.headers["trace"]
