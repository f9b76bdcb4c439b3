"""Switches a library that has read its variable already, by setting the copies that it has made.

That is the usual case: where transformers is installed, ``import lightning`` imports huggingface_hub.
"""

import functools
import sys
from typing import Any

from lightning_ddp_guard.offline.switches.services import Switch


def turn(switch: Switch, *, on: bool) -> str:
    """Bring the libraries that are loaded in line, and import none. Returns why it is too late, if it is."""
    sign, meaning = switch.too_late_once
    if sign and getattr(*_find(sign), None):
        return meaning
    values = dict.fromkeys(switch.copies, on) | dict.fromkeys(switch.opposites, not on)
    for name, value in values.items():
        owner, attribute = _find(name)
        if hasattr(owner, attribute) and bool(getattr(owner, attribute)) != value:
            setattr(owner, attribute, value)
            if name.startswith("huggingface_hub"):  # before release 1, a session keeps the mode in which it was made
                getattr(*_find("huggingface_hub.utils._http:reset_sessions"), bool)()
    first = next(iter(values), ":")
    module = first.partition(":")[0]
    return f"this release of {module} is not known" if module in sys.modules and not hasattr(*_find(first)) else ""


def _find(name: str) -> tuple[Any, str]:
    """The object that would have the name's last part, or None; and that part."""
    module, _, path = name.partition(":")
    *parents, last = path.split(".")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), parents, sys.modules.get(module)), last
