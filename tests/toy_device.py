"""A stand-in for a GPU's placement rules: a PrivateUse1 device called ``toy``, whose tensors are CPU tensors inside.

As with CUDA, an operation refuses tensors of two devices, but for scalars and copies, and numpy cannot read one. As
with NCCL, the backend refuses tensors that are not on the device. `install()` changes the process for good.
"""

import weakref

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend


class Memory:
    """The bytes that live tensors hold on the device."""

    __module__ = "torch.toy"  # it stands for torch's allocator, whose counts are no trace of a script's step
    used = peak = 0

    @classmethod
    def take(cls, size):
        cls.used += size
        cls.peak = max(cls.peak, cls.used)


class OnToy(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        outer = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device="toy:0")
        outer.inner = inner
        return outer

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise RuntimeError("a toy tensor was used outside its thread")


def _is_toy(device):
    return device is not None and not isinstance(device, int) and torch.device(device).type == "toy"


class _Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        placed = {id(each.inner): each for each in tensors if isinstance(each, OnToy)}
        on_host = [each for each in tensors if not isinstance(each, OnToy) and each.ndim]
        if op.namespace == "c10d" and on_host and "barrier" not in op.name():
            raise RuntimeError(f"{op} has no backend for a tensor on the CPU")
        # CUDA takes the indices of an index from the CPU too.
        if placed and on_host and op not in (torch.ops.aten.copy_.default, torch.ops.aten.index.Tensor):
            raise RuntimeError(f"{op} was given tensors on two devices")

        to_toy = _is_toy(kwargs["device"]) if kwargs.get("device") else bool(placed)
        if kwargs.get("device"):
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(OnToy, lambda each: each.inner, (args, kwargs))
        result = op(*args, **kwargs)
        if op is torch.ops.aten.copy_.default:
            return placed.get(id(result), result)

        def place(inner):
            if id(inner) in placed:
                return placed[id(inner)]
            if not op.is_view:
                Memory.take(inner.nbytes)
                weakref.finalize(inner.untyped_storage(), Memory.take, -inner.nbytes)
            with torch.inference_mode(inner.is_inference()):
                return OnToy(inner)

        return tree_map_only(torch.Tensor, place, result) if to_toy else result


class _Constructors(TorchFunctionMode):
    """These do not go through the dispatcher's modes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and _is_toy(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to("toy:0")
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnToy):
            return function(args[0].inner, *args[1:], **kwargs).to("toy:0")
        if function is torch.Tensor.tolist and isinstance(args[0], OnToy):
            return args[0].inner.tolist()
        return function(*args, **kwargs)


def install():
    _setup_privateuseone_for_python_backend("toy")
    dist.get_backend_config = lambda group=None: "toy:toy"
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "toy:0"
    _Kernels().__enter__()
    _Constructors().__enter__()
    return torch.device("toy:0")
