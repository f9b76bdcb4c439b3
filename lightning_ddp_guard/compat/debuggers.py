"""Recognises a thread that a debugger has stopped, by the function in which each debugger waits for its user."""

from collections.abc import Iterable

_WAITS = (
    ("/pdb.py", "interaction"),  # and what derives from it: ipdb, pdb++, torch.distributed.breakpoint
    ("/bdb.py", "dispatch_"),  # any debugger that is built on bdb
    ("/pudb/debugger.py", "interaction"),
    ("/pydevd.py", "do_wait_suspend"),  # PyCharm, and debugpy in VS Code
)


def is_stopped(stack: Iterable[tuple[str, int, str]]) -> bool:
    """``stack`` has the file, line and function of each frame."""
    return any(file.endswith(end) and name.startswith(start) for file, _, name in stack for end, start in _WAITS)
