"""The private side of FSDP, FSDP2 and ZeRO-3: how a forward gathers a block's weights, and how another rank joins in.

A rank that runs a forward turns each gather into an *event*, a small tuple. A rank that has no batch replays the event,
and so gives its shard without running anything of the user's.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import Feature, names_in

Event = tuple[Any, ...]
Announce = Callable[[Event], None]

_AUDITS = "ValSyncCheck audits without repairing"


class Blocks:
    """The sharded blocks of one model. Every rank lists them in the same order."""

    needs: Feature  # on the object itself, as `Blocks.attribute`

    def watch(self, patches: Patches, announce: Announce) -> None:
        """Call ``announce`` before each gather."""

    def end_batch(self, announce: Announce) -> None:
        """Announce whatever the other ranks have yet to replay. Only ZeRO-3 holds anything back."""

    def replay(self, event: Event) -> None:
        """Give this rank's shard to the gather that another has announced."""

    def reset(self) -> None:
        """Shard every block, and forget the forwards so far: the next backward would prefetch by their order."""


def blocks_of(model: Any) -> Blocks | None:
    """None where no forward gathers weights. It imports nothing."""
    modules: list[Any] = list(model.modules())
    if states := [module._get_fsdp_state() for module in modules if hasattr(type(module), "_get_fsdp_state")]:
        return _Fsdp2(states)
    if wrappers := [module for module in modules if hasattr(type(module), "fsdp_modules")]:
        return _Fsdp1(wrappers)
    if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
        return _Zero3(model)
    return None


def swapped_attributes(model: Any) -> set[str]:
    """The names under which a sharded model's modules hold weights and counters, which each forward changes."""
    if blocks_of(model) is None:
        return set()
    flat = (getattr(getattr(module, "_handle", None), "flat_param", None) for module in model.modules())
    views = (info.param_name for each in flat for info in getattr(each, "_param_infos", ()))
    return {"_parameters", "applied_pre_backward_ref_cnt", "ds_grads_remaining", *views}


class _Fsdp2(Blocks):
    """How to gather and release the weights of one block under ``fully_shard``."""

    needs = Feature(
        _AUDITS,
        names_in("Blocks.sample", "lazy_init", "unshard", "wait_for_unshard", "_to_sharded", "is_unsharded")
        + names_in("Blocks.sample", "_all_gather_result", "_post_forward_indices", "comm_ctx", "_training_state"),
    )

    def __init__(self, states: list[Any]) -> None:
        per_state = (getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group] for state in states)
        self._groups = list(dict.fromkeys(group for groups in per_state for group in groups if group is not None))
        self.sample = next(iter(self._groups), None)

    def watch(self, patches: Patches, announce: Announce) -> None:
        numbers = {group: number for number, group in enumerate(self._groups)}

        def unshard(wrapped: Proceed, group: Any, args: Any, kwargs: Any) -> Any:
            if group in numbers and group._all_gather_result is None and not group.is_unsharded:
                announce((numbers[group],))
            return wrapped(*args, **kwargs)

        patches.wrap(type(self.sample), "unshard", unshard)

    def replay(self, event: Event) -> None:
        group = self._groups[event[0]]
        group.lazy_init()
        group.unshard()
        group.wait_for_unshard()
        group._to_sharded()

    def reset(self) -> None:
        for group in self._groups:
            group._training_state = type(group._training_state).IDLE
            group.wait_for_unshard()
            group._to_sharded()
            group._post_forward_indices.clear()
            getattr(group.comm_ctx, "post_forward_order", []).clear()


class _Fsdp1(Blocks):
    """How to gather and release the weights of one block under ``FullyShardedDataParallel``."""

    needs = Feature(
        _AUDITS,
        names_in("Blocks.sample", "pre_unshard", "unshard", "post_unshard", "reshard", "post_reshard", "needs_unshard")
        + names_in("Blocks.sample", "_all_gather_flat_param", "_post_forward_index", "_training_state")
        + ("Blocks.root._exec_order_data.handles_post_forward_order",),
    )

    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers, self.root = wrappers, wrappers[0]
        self._handles = [wrapper._handle for wrapper in wrappers if getattr(wrapper, "_handle", None)]
        self.sample = next(iter(self._handles), None)

    def watch(self, patches: Patches, announce: Announce) -> None:
        numbers = {handle: number for number, handle in enumerate(self._handles)}

        def gather(wrapped: Proceed, handle: Any, args: Any, kwargs: Any) -> Any:
            if handle in numbers:
                announce((numbers[handle],))
            return wrapped(*args, **kwargs)

        patches.wrap(type(self.sample), "_all_gather_flat_param", gather)

    def replay(self, event: Event) -> None:
        handle = self._handles[event[0]]
        handle.pre_unshard()
        handle.unshard()
        handle.post_unshard()
        self._reshard(handle)

    def reset(self) -> None:
        self.root.check_is_root()  # the first forward does this, and this rank may have had none
        for wrapper in self._wrappers:
            wrapper.training_state = type(wrapper.training_state).IDLE
        for handle in self._handles:
            handle._training_state, handle._post_forward_index = type(handle._training_state).IDLE, None
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                self._reshard(handle)
        self.root._exec_order_data.handles_post_forward_order.clear()

    @staticmethod
    def _reshard(handle: Any) -> None:
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


class _Zero3(Blocks):
    """ZeRO-3 prefetches by a trace of the modules, which the ranks compare. So idle ranks replay its upkeep too."""

    _COLLECTIVE = ("reset_step", "fetch_sub_module")
    _LOCAL = ("trace_prologue", "record_module", "release_sub_module")
    needs = Feature(_AUDITS, names_in("Blocks.coordinator", *_COLLECTIVE, *_LOCAL))

    def __init__(self, engine: Any) -> None:
        offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
        self.coordinator: Any = getattr(offload, "param_coordinator", None)
        self._modules: list[nn.Module] = list(engine.modules())
        self._held: list[Event] = []  # local calls, which travel with the next collective one

    def watch(self, patches: Patches, announce: Announce) -> None:
        numbers = {module: number for number, module in enumerate(self._modules)}

        def note(name: str, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
            self._held.append((name, [numbers[module] for module in args[:1]], args[1:], kwargs))
            if name in self._COLLECTIVE:
                self.end_batch(announce)
            return proceed(*args, **kwargs)

        for name in (*self._COLLECTIVE, *self._LOCAL):
            patches.intercept(self.coordinator, name, functools.partial(note, name))

    def end_batch(self, announce: Announce) -> None:
        held, self._held = tuple(self._held), []
        if held:
            announce(held)

    def replay(self, event: Event) -> None:
        for name, numbers, args, kwargs in event:
            getattr(self.coordinator, name)(*(self._modules[number] for number in numbers), *args, **kwargs)
        self._held.clear()

    def reset(self) -> None:
        """Replaying has kept every rank's coordinator in the same state."""
