"""The states of a rank's random generators, as data that ``torch.load(weights_only=True)`` accepts."""

import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from lightning_ddp_guard.compat.torch.data import wrapped_sampler

States = dict[str, Any]


class Generators:
    """Python's, NumPy's, torch's on the CPU and on the rank's GPU, and those of the training loaders.

    Reading a GPU's state does not wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None

    def take(self, loaders: Iterable[Any]) -> States:
        numpy: Any = np.random.get_state(legacy=False)
        states: States = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = torch.from_numpy(numpy["state"]["key"].view(np.int32))
            states["numpy"] = numpy
        if self._gpu is not None:
            states["gpu"] = torch.cuda.get_rng_state(self._gpu)
        states["loaders"] = [generator.get_state() for generator in _of_loaders(loaders)]
        return states

    def put(self, states: States | None, loaders: Iterable[Any]) -> None:
        if states is None:
            return
        version, words, gauss = states["python"]
        random.setstate((version, tuple(words), gauss))
        torch.set_rng_state(states["torch"].cpu())
        if numpy := states.get("numpy"):
            key = numpy["state"]["key"].cpu().numpy().view(np.uint32)
            np.random.set_state({**numpy, "state": {**numpy["state"], "key": key}})
        if self._gpu is not None and "gpu" in states:
            torch.cuda.set_rng_state(states["gpu"].cpu(), self._gpu)
        for generator, state in zip(_of_loaders(loaders), states["loaders"], strict=False):
            generator.set_state(state.cpu())


def of_torch(states: States) -> bytes:
    """Equal on ranks that were seeded alike."""
    return b"".join(states[name].numpy().tobytes() for name in ("torch", "gpu") if name in states)


def _of_loaders(loaders: Iterable[Any]) -> Iterator[torch.Generator]:
    for loader in loaders:
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        for owner in (loader, sampler, wrapped_sampler(sampler)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                yield generator
