"""Find the server that a library is set up to use, without importing the library."""

import base64
import json
import os
import re
from collections.abc import Iterator

from lightning_ddp_guard.offline.hosts import origin
from lightning_ddp_guard.offline.services import Server


def locate(server: Server) -> str:
    """The origin of the server, or an empty string if the library has none."""
    return next(filter(None, map(origin, _addresses(server))), "")


def _addresses(server: Server) -> Iterator[str]:
    yield os.environ.get(server.variable, "")
    if server.token:
        yield _from_token(os.environ.get(server.token[0], ""), server.token[1])
    for path in server.files:
        yield _from_file(os.path.expanduser(os.path.expandvars(path)), server.key)
    yield server.default


def _from_token(token: str, field: str) -> str:
    try:
        return str(json.loads(base64.urlsafe_b64decode(token.rpartition("*")[2] + "=="))[field])
    except (ValueError, LookupError, TypeError):
        return ""


def _from_file(path: str, key: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            found = re.search(rf"""^[^#;\n]*\b{key}["']?\s*[=:]\s*["']?([^\s"',}}]+)""", file.read(), re.MULTILINE)
    except OSError:
        return ""
    return found[1] if found else ""
