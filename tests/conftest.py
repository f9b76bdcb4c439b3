"""A test that leaves a thread, a process or a changed variable behind fails. `--sample` thins out repeated cases."""

import gc
import math
import os
import random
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


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="SEED", help="of each test's cases that are marked `sampled`, run a third")


def pytest_report_header(config):
    seed = config.getoption("sample")
    return [f"sample: {seed} (without --sample, every case runs)"] if seed else []


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    if not (seed := config.getoption("sample")):
        return
    cases, left_out = {}, []
    for item in items:
        if item.get_closest_marker("sampled"):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for test, alike in cases.items():
        random.Random(f"{seed} {test}").shuffle(alike)
        left_out += alike[math.ceil(len(alike) / 3) :]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make many objects that stay, and the collector would go through them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def _variables():
    return {name: value for name, value in os.environ.items() if not name.startswith(_SET_BY_LIBRARIES)}


def _children_among(pids):
    children = []
    for pid in pids:
        try:
            child = psutil.Process(pid)
            if child.ppid() == os.getpid() and not any(
                name in " ".join(child.cmdline()) for name in _KEPT_BY_THE_HARNESS
            ):
                children.append(child)
        except psutil.NoSuchProcess:
            continue
    return children


@pytest.fixture(autouse=True)
def _nothing_leaks():
    environment, variables = dict(os.environ), _variables()
    threads, pids = set(threading.enumerate()), set(psutil.pids())
    yield
    changed = {name for name, _ in _variables().items() ^ variables.items()}
    os.environ.clear()
    os.environ.update(environment)

    new_threads = [thread for thread in set(threading.enumerate()) - threads if not _belongs_to_a_library(thread)]
    for thread in new_threads:
        thread.join(_SETTLING_S)
    _, processes = psutil.wait_procs(_children_among(set(psutil.pids()) - pids), _SETTLING_S)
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
