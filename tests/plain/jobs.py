"""What the tests of jobs with no Trainer share."""

import contextlib
import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard import guard
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.injection.groups import make_guarded

# A group must outlive its models. DDP's reducer would free it with the GIL held, and wait for a thread of gloo's that
# may need the GIL to free the last tensor.
_latest_group = []


def init_under_run(backend="gloo", **arguments):
    """`init_process_group` as `ddp-guard run` wraps it."""
    make_guarded(functools.partial(dist.init_process_group, backend, **arguments), Settings.read())


@contextlib.contextmanager
def process_group(how, **arguments):
    """`how` is "stock", "guard" or "run". It yields a model that DDP has wrapped before any `guard()`."""
    (init_under_run if how == "run" else dist.init_process_group)("gloo", **arguments)
    _latest_group[:] = [dist.group.WORLD]
    try:
        model = wrapped()
        with guard() if how == "guard" else contextlib.nullcontext():
            yield model
    finally:
        dist.destroy_process_group()


def wrapped(*layers, **options):
    torch.manual_seed(0)
    return DistributedDataParallel(
        torch.nn.Sequential(torch.nn.Linear(4, 4), *layers, torch.nn.Linear(4, 1)), **options
    )


def batches(count):
    return torch.randn(count, 8, 4, generator=torch.Generator().manual_seed(dist.get_rank()))


def step(model, batch):
    loss = model(batch).square().mean()
    loss.backward()  # here
    return loss.item()
