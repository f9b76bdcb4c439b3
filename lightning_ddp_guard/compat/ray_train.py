"""How Ray Train makes its process group: ``_TorchBackend.on_start`` asks worker 0 for an address and a random port,
then has every worker call ``_setup_torch_process_group``. Both are looked up in their module at that moment."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ray.train.torch import config

from lightning_ddp_guard._patching import Patches

TorchBackend: Any = config._TorchBackend


def make_process_group(**arguments: Any) -> None:
    config._setup_torch_process_group(**arguments)


@contextlib.contextmanager
def starting_with(master: tuple[str, int], make_group: Callable[..., None]) -> Iterator[None]:
    """In the block, Ray meets at ``master``, and its workers call ``make_group`` in place of its own function."""
    patches = Patches()
    patches.set(config, "get_address_and_port", lambda: master)
    patches.set(config, "_setup_torch_process_group", make_group)
    try:
        yield
    finally:
        patches.undo()
