import time
from email.utils import formatdate

import pytest

from lightning_ddp_guard.offline.sentry.rate_limits import RateLimits

LIMITS = "X-Sentry-Rate-Limits"


@pytest.mark.parametrize(
    ("status", "headers", "event_waits", "session_waits"),
    [
        (200, {}, 0, 0),
        (429, {}, 60, 60),
        (429, {"Retry-After": "7"}, 7, 7),
        (429, {"Retry-After": "0"}, 1, 1),
        (429, {"Retry-After": "soon", LIMITS: "nan::key"}, 60, 60),
        (429, {"Retry-After": "7", LIMITS: "30:error;transaction:key"}, 30, 0),
        (429, {LIMITS: "2.5:error:key, 20::organization"}, 20, 20),
        (429, {LIMITS: "30:a_new_category:key"}, 30, 0),
        (200, {LIMITS: "30:session:project:reason"}, 0, 30),
        (200, {LIMITS: "30:a_new_category:key"}, 0, 0),
    ],
)
def test_the_answer_to_an_event(status, headers, event_waits, session_waits):
    limits = RateLimits()
    limits.update(status, headers, {"event"}, now=100)
    assert (limits.wait({"event"}, 100), limits.wait({"sessions"}, 100)) == (event_waits, session_waits)
    assert limits.wait({"event", "sessions"}, 160) == 0


def test_retry_after_may_be_a_date():
    limits = RateLimits()
    limits.update(429, {"Retry-After": formatdate(time.time() + 1000, usegmt=True)}, {"event"}, now=0)
    assert 900 < limits.wait({"event"}, 0) <= 1000
