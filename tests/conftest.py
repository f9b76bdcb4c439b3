import os
import threading

import pytest


@pytest.fixture(autouse=True)
def _nothing_leaks():
    """Give each test the environment back, and fail one that leaves a thread of the guard running."""
    environment = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(environment)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("ddp-guard")]
