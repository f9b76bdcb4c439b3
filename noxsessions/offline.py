"""Offline mode against each sentry-sdk, and against a real server. It needs no torch, so these install none."""

import nox

from noxsessions import group, install

_LIGHT = ("pytest", "pytest-timeout", "jinja2", "psutil", "click", "tqdm", "msgspec", "wrapt")
# The oldest release that the project allows sends events by a path of its own.
_SENTRY = {"oldest": "==1.16.0", "1": "==1.45.1", "2": "==2.78.0", "3": "==3.*"}


def _install(session: nox.Session, *requirements: str) -> None:
    install(session, *_LIGHT, *requirements)
    install(session, "--no-deps", "-e", ".")
    session.env["OFFLINE_TESTS_MUST_RUN"] = "1"  # with every test skipped, the session would prove nothing


@nox.session
@nox.parametrize("release", [nox.param(specifier, id=name) for name, specifier in _SENTRY.items()])
def sentry(session: nox.Session, release: str) -> None:
    """Spool real clients' events on each major release of sentry-sdk."""
    _install(session, f"sentry-sdk{release}", *group("sentry"))
    session.run("pytest", "tests/offline/test_routing.py", "tests/offline/test_sentry_outlet.py", *session.posargs)


@nox.session
def bugsink(session: nox.Session) -> None:
    """Replay a spool into Bugsink, which the test starts on loopback in a network namespace."""
    _install(session, *group("bugsink"))
    session.run("pytest", "-m", "bugsink", "tests/offline/test_bugsink.py", *session.posargs)
