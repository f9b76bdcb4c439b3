"""A test that leaves a thread, a process or a changed variable behind fails."""

import os
import threading

import psutil
import pytest

# Lightning, torch and Ray set these for themselves and never take them back, so they are restored without blame.
_SET_BY_LIBRARIES = (
    "PYTEST_",
    "PL_",
    "TORCHINDUCTOR_",
    "KMP_",
    "PYTORCH_NVML_",
    "CUBLAS_WORKSPACE_CONFIG",
    "_STDBUF_",
    "RAY_CLIENT_MODE",
)
# The harness forks every rank from one warm server, which multiprocessing keeps until the end.
_KEPT_BY_THE_HARNESS = ("multiprocessing.forkserver", "multiprocessing.resource_tracker")
_SETTLING_S = 3  # for something that has been told to end


def _variables():
    return {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_LIBRARIES)}


def _children():
    children = set()
    for child in psutil.Process().children():
        try:
            if not any(name in " ".join(child.cmdline()) for name in _KEPT_BY_THE_HARNESS):
                children.add(child)
        except psutil.NoSuchProcess:
            continue
    return children


@pytest.fixture(autouse=True)
def _nothing_leaks():
    environment, variables = dict(os.environ), _variables()
    threads, children = set(threading.enumerate()), _children()
    yield
    changed = {name for name, _ in _variables().items() ^ variables.items()}
    os.environ.clear()
    os.environ.update(environment)

    new_threads = [thread for thread in set(threading.enumerate()) - threads if not _belongs_to_a_library(thread)]
    for thread in new_threads:
        thread.join(_SETTLING_S)
    _, processes = psutil.wait_procs(list(_children() - children), _SETTLING_S)
    for process in processes:
        process.kill()

    leaks = {
        "variables": sorted(changed),
        "threads": [thread.name for thread in new_threads if thread.is_alive()],
        "processes": [process.pid for process in processes],
    }
    assert not any(leaks.values()), f"the test left behind {leaks}"


def _belongs_to_a_library(thread):
    """tqdm starts one monitor for the life of the process, and pytest-timeout a timer for each test."""
    return type(thread).__name__ == "TMonitor" or thread.name.startswith("pytest_timeout")
