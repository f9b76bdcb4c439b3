"""Durations as people write and read them."""

import math
import re
from datetime import timedelta

Duration = float | timedelta | str

_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"


def parse_duration(value: object, what: str) -> float:
    """Return seconds. ``what`` names the setting in the error."""
    seconds = _seconds(value)
    if seconds is None or not seconds > 0:
        raise ValueError(
            f"{what} is {value!r}, which is not a positive duration. "
            "Valid: seconds, a timedelta, or text such as '90', '90s', '2 min', '1.5h' or '0:01:30'."
        )
    return seconds


def _seconds(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, str):
        return None
    text = "".join(value.lower().split())
    if re.fullmatch(rf"{_NUMBER}(e\d+)?", text):
        return float(text)
    # Two fields are refused: "1:30" is 90 seconds to SLURM and 90 minutes to most people.
    if clock := re.fullmatch(r"(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    parts = re.findall(rf"({_NUMBER})([a-z]+)", text)
    if parts and "".join(map("".join, parts)) == text and all(unit in _UNITS for _, unit in parts):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return None


def format_duration(seconds: float) -> str:
    """Return ``2.5 s``, ``45 s``, ``30 min`` or ``3.5 h``."""
    if math.isinf(seconds):
        return "no limit"
    value, unit = seconds, "s"
    if seconds >= 7200:
        value, unit = seconds / 3600, "h"
    elif seconds >= 120:
        value, unit = seconds / 60, "min"
    return f"{round(value, 1 if value < 10 else 0):g} {unit}"
