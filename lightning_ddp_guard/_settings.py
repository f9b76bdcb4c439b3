"""The guard's arguments and their ``DDP_GUARD_*`` variables, checked at once."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_ddp_guard._durations import parse_duration
from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard.records import STAGES

_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_NO_LIMIT = ("none", "null", "never", "off", "inf")


@dataclass(frozen=True)
class Settings:
    """What the user asked for. Times are seconds, and ``inf`` stands for no limit."""

    stage_timeouts: Mapping[str, float] | Literal["auto"] = field(default_factory=dict)
    warn_after: float = 60.0
    report_dir: str | None = None
    rescue: bool | None = None
    offline: bool | Literal["auto"] = False
    port_range: tuple[int, int] | None = None
    resume: bool = False
    notify: tuple[str, ...] = field(default=(), repr=False)  # they hold tokens

    @classmethod
    def read(cls, **arguments: Any) -> "Settings":
        """Parse each argument; one that is None or left out falls back on its variable, then on its default."""
        values = {}
        for name, parse in _PARSERS.items():
            variable = f"DDP_GUARD_{name.upper()}"
            if arguments.get(name) is not None:
                values[name] = parse(arguments[name], name)
            elif text := os.environ.get(variable, "").strip():
                values[name] = parse(text, variable)
        return cls(**values)

    def falling_back_on(self, outer: "Settings") -> "Settings":
        """These settings, with those of ``outer`` wherever they are the default."""
        unset = [name for name in _PARSERS if getattr(self, name) == getattr(Settings(), name)]
        return replace(self, **{name: getattr(outer, name) for name in unset})

    def limit(self, stage: str) -> float | None:
        """The limit that the user set for ``stage``, if any."""
        return None if self.stage_timeouts == "auto" else self.stage_timeouts.get(stage)

    def limits(self) -> list[float]:
        """All the limits that the user set."""
        return [] if self.stage_timeouts == "auto" else list(self.stage_timeouts.values())


def disabled() -> bool:
    """Whether ``DDP_GUARD_DISABLE`` asks for stock behaviour."""
    return parse_switch(os.environ.get("DDP_GUARD_DISABLE", "").strip() or False, "DDP_GUARD_DISABLE")


def parse_switch(value: object, what: str, also: tuple[str, ...] = ()) -> bool:
    text = str(value).strip().lower()
    if text not in _TRUE + _FALSE:
        raise ValueError(not_one_of(f"value for {what}:", value, (*_TRUE, *_FALSE, *also)))
    return text in _TRUE


def parse_limit(value: object, what: str) -> float:
    """A duration, or None for no limit."""
    if value is None or (isinstance(value, str) and value.strip().lower() in _NO_LIMIT):
        return math.inf
    return parse_duration(value, what)


def parse_port_range(value: object, what: str) -> tuple[int, int]:
    ends = re.split(r"\s*[-:,]\s*|\s+", value.strip("()[] ")) if isinstance(value, str) else value
    if isinstance(ends, list | tuple) and len(ends) == 2 and all(str(end).isdecimal() for end in ends):
        low, high = int(ends[0]), int(ends[1])
        if 1024 <= low <= high <= 65535:
            return low, high
    raise ValueError(
        f"{what} is {value!r}, which is not a range of ports. "
        "Valid: (20000, 20100) or '20000-20100', lowest first, both from 1024 to 65535."
    )


def parse_notify(value: object, what: str) -> tuple[str, ...]:
    """Apprise's URLs, listed or parted by spaces or commas. An error quotes none, since they hold tokens."""
    texts = value if isinstance(value, list | tuple) else [value]
    if not value or str(value).strip().lower() in _FALSE:
        return ()
    urls = [url for text in texts for url in re.split(r"[\s,]+(?=[\w+]+://)", str(text).strip(", \t\r\n"))]
    try:
        import apprise
    except ImportError:
        raise ValueError(f"{what} needs Apprise: pip install 'lightning-ddp-guard[notify]'") from None
    for place, url in enumerate(urls, 1):
        if apprise.Apprise.instantiate(url) is None:
            raise ValueError(
                f"URL {place} of {len(urls)} in {what} is not one that Apprise can use. Valid: such as "
                "'ntfy://TOPIC', 'jsons://HOST/PATH' or a Slack webhook's. `apprise --details` lists every form."
            )
    return tuple(dict.fromkeys(urls))


def _parse_stage_timeouts(value: object, what: str) -> Mapping[str, float] | Literal["auto"]:
    if isinstance(value, str):
        if value.strip().lower() == "auto":
            return "auto"
        pairs = [part.split("=") for part in re.split("[,;]", value) if part.strip()]
        if all(len(pair) == 2 for pair in pairs):
            value = {name: limit for name, limit in pairs}  # noqa: C416
    if not isinstance(value, Mapping):
        raise ValueError(
            f"{what} is {value!r}. Valid: 'auto', a mapping such as {{'validation': 120, 'data': '5m'}}, "
            f"or text such as 'validation=120,data=5m'. The stages are {', '.join(STAGES)}."
        )
    limits = {}
    for name, limit in value.items():
        stage = str(name).strip().lower()
        if stage not in STAGES:
            raise ValueError(not_one_of(f"stage in {what}:", name, STAGES))
        limits[stage] = parse_limit(limit, f"{what}[{stage!r}]")
    return limits


def _parse_path(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError(f"{what} is {value!r}. Valid: the path of a folder.")
    return os.path.expanduser(value)


def _parse_offline(value: object, what: str) -> bool | Literal["auto"]:
    return "auto" if str(value).strip().lower() == "auto" else parse_switch(value, what, also=("auto",))


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "stage_timeouts": _parse_stage_timeouts,
    "warn_after": parse_limit,
    "report_dir": _parse_path,
    "rescue": parse_switch,
    "offline": _parse_offline,
    "port_range": parse_port_range,
    "resume": parse_switch,
    "notify": parse_notify,
}
