"""The states of the random generators, as data that ``weights_only=True`` accepts."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection

from lightning_ddp_guard.compat.torch.data import wrapped_sampler

States = dict[str, Any]


class Generators:
    """Python's, NumPy's, torch's on the CPU and on the rank's GPU, and those of the training loaders.

    Reading a GPU's state does not wait for the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._loaders: Sequence[Any] = ()
        self._owners: list[Any] = []  # those loaders and their samplers

    def take(self, loaders: Sequence[Any]) -> States:
        numpy: Any = np.random.get_state(legacy=False)
        states: States = {"python": random.getstate(), "torch": torch.get_rng_state()}
        if numpy["bit_generator"] == "MT19937":
            numpy["state"]["key"] = torch.from_numpy(numpy["state"]["key"].view(np.int32))
            states["numpy"] = numpy
        if self._gpu is not None:
            states["gpu"] = torch.cuda.get_rng_state(self._gpu)
        states["loaders"] = list(map(torch.Generator.get_state, self._of_loaders(loaders)))
        return states

    def put(self, states: States | None, loaders: Sequence[Any]) -> None:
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
        for generator, state in zip(self._of_loaders(loaders), states["loaders"], strict=False):
            generator.set_state(state.cpu())

    def _of_loaders(self, loaders: Sequence[Any]) -> list[torch.Generator]:
        if list(map(id, loaders)) != list(map(id, self._loaders)):
            self._loaders, self._owners = loaders, []
            for loader in loaders:
                sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
                self._owners += [loader, sampler, wrapped_sampler(sampler)]
        return [
            each.generator for each in self._owners if isinstance(getattr(each, "generator", None), torch.Generator)
        ]


def torch_seed(states: States) -> bytes:
    """Equal on ranks that were seeded alike."""
    return b"".join(states[name].numpy().tobytes() for name in ("torch", "gpu") if name in states)


def are_equal(one: States, other: States) -> bool:
    first, second = (apply_to_collection(states, torch.Tensor, torch.Tensor.tolist) for states in (one, other))
    return bool(first == second)
