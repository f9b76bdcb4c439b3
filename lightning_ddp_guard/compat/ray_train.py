"""How Ray Train makes its process group.

Its backend's ``on_start`` asks worker 0 for an address and a random port, then has every worker call
``_setup_torch_process_group``. Both functions are looked up in their module at that moment, and sent to the workers.
"""

import contextlib
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.features import Feature

_CONFIG = "ray.train.torch.config"

RAY_STARTUP = Feature(
    "GuardedTorchConfig makes no start-up checks and applies no port_range",
    (f"{_CONFIG}:get_address_and_port", f"{_CONFIG}:_setup_torch_process_group"),
)


@contextlib.contextmanager
def starting_with(
    master: tuple[str, int], around: Callable[[int, int, str, float], contextlib.AbstractContextManager[object]]
) -> Iterator[None]:
    """In the block, Ray meets at ``master``.

    Each worker makes the process group inside ``around(rank, world_size, backend, timeout)``, which must pickle.
    """

    def make_group(**arguments: Any) -> None:
        with around(arguments["world_rank"], arguments["world_size"], arguments["backend"], arguments["timeout_s"]):
            import_module(_CONFIG)._setup_torch_process_group(**arguments)  # on the worker, where it is Ray's own

    # Plain functions, since Ray pickles them and wrapt's proxies do not pickle.
    with Patches() as patches:
        patches.set(import_module(_CONFIG), "get_address_and_port", lambda: master)
        patches.set(import_module(_CONFIG), "_setup_torch_process_group", make_group)
        yield
