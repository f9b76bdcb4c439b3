"""Find the server that a library is set up to use, without importing the library."""

import base64
import json
import os
import re
from typing import NamedTuple

from lightning_ddp_guard.offline.hosts import origin


class Server(NamedTuple):
    """Where a library finds the address of its server, in the order in which it looks."""

    variable: str = ""
    token: tuple[str, str] = ("", "")  # a variable that ends in base64 JSON, and the field with the address
    files: tuple[str, ...] = ()
    key: str = ""  # of the address in those files
    default: str = ""

    def locate(self) -> str:
        """The origin of the server, or an empty string if the library has none."""
        in_files = [_from_file(os.path.expanduser(os.path.expandvars(path)), self.key) for path in self.files]
        addresses = [os.environ.get(self.variable, ""), _from_token(*self.token), *in_files, self.default]
        return next(filter(None, map(origin, addresses)), "")


def _from_token(variable: str, field: str) -> str:
    """Neptune's token is base64 JSON. Comet's key may end in the same, after a star."""
    try:
        return str(json.loads(base64.urlsafe_b64decode(os.environ[variable].rpartition("*")[2] + "=="))[field])
    except (ValueError, LookupError, TypeError):
        return ""


def _from_file(path: str, key: str) -> str:
    """The value of ``key`` on a line that is no comment. One pattern serves INI, JSON and ClearML's HOCON."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            found = re.search(rf"""^[^#;\n]*\b{key}["']?\s*[=:]\s*["']?([^\s"',}}]+)""", file.read(), re.MULTILINE)
    except OSError:
        return ""
    return found[1] if found else ""
