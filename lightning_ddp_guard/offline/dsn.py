"""A Sentry DSN: ``scheme://key[:secret]@host[:port][/path]/project``."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from lightning_ddp_guard.offline.hosts import origin

_PATH = re.compile(r"(?P<prefix>(/[\w.~%-]+)*)/(?P<project>\d+)/?", re.ASCII)
_KEY = re.compile(r"[\w.~%-]+", re.ASCII)


@dataclass(frozen=True)
class Dsn:
    server: str
    project: str
    key: str
    secret: str = field(default="", repr=False)

    @classmethod
    def parse(cls, text: object) -> "Dsn":
        """Raises ValueError. Its message leaves the text out, which may hold a secret."""
        server = origin(text) if isinstance(text, str) else ""
        if server:
            parts = urlsplit(str(text).strip())
            key, secret, path = parts.username or "", parts.password or "", _PATH.fullmatch(parts.path)
            if path and key and _KEY.fullmatch(key + secret):
                return cls(server + path["prefix"], path["project"], key, secret)
        raise ValueError("it is not of the form https://KEY@HOST/PROJECT_NUMBER")

    @property
    def url(self) -> str:
        return f"{self.server}/api/{self.project}/envelope/"

    @property
    def authorization(self) -> str:
        secret = f", sentry_secret={self.secret}" if self.secret else ""
        return f"Sentry sentry_key={self.key}, sentry_version=7, sentry_client=lightning-ddp-guard{secret}"

    def __str__(self) -> str:
        return f"{self.server}, project {self.project}"
