"""A stand-in for NCCL's timing, on the CPU. `install()` changes the process for good, so call it in a rank.

A thread plays the device. It runs the world group's collectives in order, over gloo, and stops without a word at one
that some rank does not join or joins with other arguments. The operators are replaced in torch's dispatcher, so DDP's
reducer goes the same way.

- A collective returns once it is enqueued. A barrier waits, and so does a collective of int64 or int32: torch
  sends its metadata that way, and reads it back at once from C++.
- Reading a tensor waits for the device and lets go of the GIL. `torch.save` waits with the GIL held.
- Flight Recorder gives the enqueued and completed numbers.

Arithmetic does not wait for the device, so gradients and reduced values may be wrong. There is no device placement, no
timeout, and no subgroup, send or recv.
"""

import ctypes
import functools
import json
import queue
import threading
import time
import warnings
import zlib

import torch
import torch.distributed as dist

_bindings = torch._C._distributed_c10d


class Device:
    def __init__(self):
        self.enqueued = self.completed = 0
        self.work = queue.SimpleQueue()

    def enqueue(self, group, name, tensors, start, result):
        backend = dist.ProcessGroup.unbox(group)._get_backend(torch.device("cpu"))
        if not self.enqueued:
            threading.Thread(target=self.run, name="device", daemon=True).start()
        self.enqueued += 1
        self.work.put((backend, repr([name, [(each.dtype, each.numel()) for each in tensors]]), start))
        future = torch.futures.Future()
        future.set_result(result)
        return _bindings._create_work_from_future(future).boxed()

    def run(self):
        while (work := self.work.get()) is not None:
            backend, call, start = work
            mine = torch.full((1,), zlib.crc32(call.encode()))
            everyone = [torch.empty_like(mine) for _ in range(backend.size())]
            try:
                backend.allgather([everyone], [mine]).wait()
                if not all(torch.equal(mine, theirs) for theirs in everyone):
                    return
                start(backend).wait()
            except RuntimeError:  # gloo has noticed a dead peer, which NCCL would not
                return
            self.completed += 1

    def hang(self):
        """As a kernel that never ends."""
        self.work.put(None)

    def synchronize(self, patience=float("inf")):
        target, deadline = self.enqueued, time.monotonic() + patience
        while self.completed < target and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.completed >= target


device = Device()


def _read_back_if_metadata(tensors):
    if tensors[0].dtype in (torch.int32, torch.int64):
        device.synchronize()


def _all_reduce(tensors, group, op, *_):
    data, options = [each.detach() for each in tensors], dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(op.op()))
    work = device.enqueue(group, "all_reduce", data, lambda gloo: gloo.allreduce(data, options), tensors)
    _read_back_if_metadata(data)
    return tensors, work


def _broadcast(tensors, group, root, *_):
    data, options = [each.detach() for each in tensors], dist.BroadcastOptions()
    options.rootRank = root
    work = device.enqueue(group, f"broadcast {root}", data, lambda gloo: gloo.broadcast(data, options), tensors)
    _read_back_if_metadata(data)
    return tensors, work


def _all_gather(outputs, tensors, group, *_):
    data, results = [each.detach() for each in tensors], [[each.detach() for each in outputs[0]]]
    work = device.enqueue(group, "all_gather", data, lambda gloo: gloo.allgather(results, data), outputs[0])
    _read_back_if_metadata(data)
    return outputs, work


def _all_to_all(output, tensor, group, *_):
    data, result = tensor.detach(), output.detach()
    return device.enqueue(group, "all_to_all", [data], lambda gloo: gloo.alltoall_base(result, data, [], []), [output])


def _barrier(tensor, group, *_):
    work = device.enqueue(group, "barrier", [], lambda gloo: gloo.barrier(dist.BarrierOptions()), [tensor])
    device.synchronize()
    return work


def _after_the_device(read):
    def call(*args, **kwargs):
        device.synchronize()
        return read(*args, **kwargs)

    return call


def _save(save, *args, **kwargs):
    if not device.synchronize(patience=3):  # the device's thread needs the GIL, so it is given time first
        ctypes.PyDLL(None).pause()
    return save(*args, **kwargs)


def _flight_recorder(**options):
    assert options == {"includeCollectives": False}  # with them it would query CUDA events
    numbers = {"last_enqueued_collective": str(device.enqueued), "last_completed_collective": str(device.completed)}
    return json.dumps({"pg_status": {"0": numbers}}).encode()


@functools.cache
def install():
    library = torch.library.Library("c10d", "IMPL")
    operators = {"allreduce_": _all_reduce, "broadcast_": _broadcast, "allgather_": _all_gather, "barrier": _barrier}
    operators["alltoall_base_"] = _all_to_all
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of overriding a kernel
        for name, operator in operators.items():
            library.impl(name, operator, "CPU")
    for name in ("cpu", "item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"):
        setattr(torch.Tensor, name, _after_the_device(getattr(torch.Tensor, name)))
    torch.save = functools.partial(_save, torch.save)
    dist.ProcessGroup._get_sequence_number_for_group = lambda _: device.enqueued
    _bindings._dump_nccl_trace_json = _flight_recorder
    return library  # the cache keeps it, and with it the operators
