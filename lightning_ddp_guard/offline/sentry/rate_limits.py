"""How long a Sentry server has asked to be left alone, for each category of data. The caller supplies the clock.

sentry-sdk keeps its own account of this inside its transport, where it discards what is limited. We must hold it back.
"""

import math
import time
from collections.abc import Collection, Mapping
from email.utils import parsedate_to_datetime

_DEFAULT_S = 60.0
_LEAST_S = 1.0  # so that a server that keeps answering 429 with no delay is not hammered
_EVERYTHING = ""
# Item types whose category has another name. Item.data_category knows only the types of its own release.
_CATEGORIES = {
    "event": "error",
    "sessions": "session",
    "check_in": "monitor",
    "log": "log_item",
    "client_report": "internal",
    "statsd": "metric_bucket",
}


class RateLimits:
    """The limits of one destination."""

    def __init__(self) -> None:
        self._until: dict[str, float] = {}

    def wait(self, types: Collection[str], now: float) -> float:
        """Seconds until an envelope with items of these types may go."""
        return max(0.0, *(self._until.get(name, now) - now for name in (_EVERYTHING, *_categories(types))))

    def update(self, status: int, headers: Mapping[str, str], types: Collection[str], now: float) -> None:
        """Take in the answer to an envelope of these types. Limits count on any answer, also on a 200."""
        limits = _parse_limits(headers.get("X-Sentry-Rate-Limits", ""))
        if status == 429:
            if not limits:
                limits = [(_EVERYTHING, _parse_retry_after(headers.get("Retry-After", "")))]
            if not {_EVERYTHING, *_categories(types)} & {name for name, _ in limits}:
                # The server files this envelope under a category that is unknown here.
                limits += [(name, max(seconds for _, seconds in limits)) for name in _categories(types)]
            limits = [(name, max(seconds, _LEAST_S)) for name, seconds in limits]
        for name, seconds in limits:
            self._until[name] = max(self._until.get(name, now), now + seconds)


def _categories(types: Collection[str]) -> list[str]:
    return [_CATEGORIES.get(name, name) for name in types]


def _parse_limits(header: str) -> list[tuple[str, float]]:
    """``60:error;transaction:key, 2700::organization``, where no category means all."""
    limits = []
    for limit in header.split(","):
        delay, _, rest = limit.partition(":")
        if (seconds := _seconds(delay)) is not None:
            limits += [(name.strip(), seconds) for name in rest.partition(":")[0].split(";")]
    return limits


def _parse_retry_after(header: str) -> float:
    """Seconds or a date. urllib3's parser refuses the fractions of a second that Sentry may send."""
    if (seconds := _seconds(header)) is not None:
        return seconds
    try:
        return parsedate_to_datetime(header).timestamp() - time.time()
    except (ValueError, OverflowError):
        return _DEFAULT_S


def _seconds(text: str) -> float | None:
    try:
        return float(text) if math.isfinite(float(text)) else None
    except ValueError:
        return None
