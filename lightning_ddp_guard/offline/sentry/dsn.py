"""Where envelopes go: the project that a DSN, ``scheme://key[:secret]@host[:port][/path]/project``, names."""

import re

import msgspec
from sentry_sdk.utils import Dsn

from lightning_ddp_guard.offline.hosts import origin

# Dsn lets anything through as a key or a path. Ours may come from a damaged file, and go into a header and a URL.
_PLAIN = re.compile(r"[\w.~%-]+(/[\w.~%-]+)*/\d+", re.ASCII)


class Destination(msgspec.Struct, frozen=True):
    """A DSN that can be compared and printed. sentry-sdk's has no equality, and its text includes the secret."""

    server: str  # with the path, if the server has one
    project: str
    key: str
    authorization: str

    def __str__(self) -> str:
        return f"{self.server}, project {self.project}"


def parse_dsn(text: object) -> Destination | None:
    """None unless ``text`` is a valid DSN. sentry-sdk's reason is left out, since it may repeat a secret."""
    try:
        dsn = Dsn(str(text).strip().removesuffix("/"))
    except ValueError:
        return None
    server = origin(str(text))  # Dsn.netloc loses the brackets of an IPv6 address
    if not (server and _PLAIN.fullmatch(f"{dsn.public_key}{dsn.secret_key or ''}{dsn.path}{dsn.project_id}")):
        return None
    authorization = dsn.to_auth("lightning-ddp-guard").to_header()
    return Destination(server + dsn.path.rstrip("/"), dsn.project_id, dsn.public_key, authorization)
