"""A rank that gave no loss in a step takes what the step changed on a rank that did, such as a teacher's weights.

An update through ``.data`` leaves no mark on a tensor, so the ranks compare checksums. Only what differs is sent.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.syncing.exchange import exchange

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by size; anything wider is read as int64


def catch_up(model: DistributedDataParallel, optimizer: torch.optim.Optimizer, trained: Sequence[bool]) -> None:
    """A collective. ``trained`` says for each rank whether it gave a loss, as at least one did."""
    source, behind = trained.index(True), [rank for rank, did in enumerate(trained) if not did]
    tensors = ddp.replicated_tensors(model)
    tensors += [value for group in optimizer.param_groups for value in group.values() if isinstance(value, Tensor)]
    settings = [{name: value for name, value in group.items() if _is_plain(value)} for group in optimizer.param_groups]
    everyones = _take_tensors(model, tensors, source, behind, settings)
    if all(everyones[rank] == everyones[source] for rank in behind):
        return
    if dist.get_rank() in behind:
        for group, theirs in zip(optimizer.param_groups, everyones[source], strict=True):
            group.update(theirs)
    # The optimizer has just stepped with other settings here, which may have gone into its moments.
    states = [optimizer.state.get(parameter, {}) for group in optimizer.param_groups for parameter in group["params"]]
    moments = [value for state in states for value in state.values() if isinstance(value, Tensor)]
    _take_tensors(model, moments, source, behind)


def _take_tensors(
    model: DistributedDataParallel, tensors: list[Tensor], source: int, behind: list[int], payload: Any = None
) -> Sequence[Any]:
    """Broadcast those that differ on a rank that is ``behind``. Returns each rank's ``payload``."""
    tensors = [tensor.detach() for tensor in tensors if tensor.device.type == model.device_type]
    tensors = [tensor for tensor in tensors if type(tensor) is Tensor and tensor.layout == torch.strided]
    mine = torch.stack(list(map(_checksum, tensors))).tolist() if tensors else []
    checksums, payloads = zip(*exchange("what the step changed", (mine, payload)), strict=True)
    if len(set(map(len, checksums))) == 1:  # else the optimizer's state is sharded, and each rank's is its own
        differ = [n for n in range(len(mine)) if any(checksums[rank][n] != checksums[source][n] for rank in behind)]
        if differ:
            ddp.broadcast(model, [tensors[n] for n in differ], source)
    return list(payloads)


def _checksum(tensor: Tensor) -> Tensor:
    """The sum of its bit patterns, which no rounding can make equal, and no NaN unequal."""
    integers = _INTEGERS.get(tensor.element_size(), torch.int64)
    return tensor.contiguous().view(-1).view(integers).sum()


def _is_plain(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_plain, setting))
    return isinstance(setting, int | float)
