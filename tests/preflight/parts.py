"""What the start-up tests share."""

import random
from importlib.util import find_spec

import pytest

from lightning_ddp_guard.preflight.network.ports import free_ports

needs_helper = pytest.mark.skipif(
    not find_spec("lightning_ddp_guard.preflight.network._bind"), reason="the C helper is not built"
)


def unused_range(size):
    """Free ports below the kernel's own range, so that none is ever picked by luck."""
    while True:
        low = random.SystemRandom().randrange(21000, 30000)
        if len(free_ports((low, low + size - 1))) == size:
            return low, low + size - 1
