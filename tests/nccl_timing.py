"""A stand-in for NCCL's timing, on the CPU. `install()` changes the process for good, so call it in a rank.

A thread plays the device. It runs collectives in order, over gloo, and stops without a word at one that some rank does
not join or joins with other arguments. The operators are replaced in torch's dispatcher, so DDP's reducer goes the same
way.

- A collective returns once it is enqueued. A barrier waits, and so do a subgroup's first collective and a collective of
  int64 or int32: torch sends its metadata that way, and reads it back at once from C++.
- A collective in a backward holds up nothing until that has ended, as if it ran on a stream of NCCL's own.
- Reading a tensor waits for the device and lets go of the GIL, but on a side stream it does not wait. `torch.save` of
  floats that have not been copied to the host waits with the GIL held.
- An optimizer's step is counted at once, but its tensors, and later clones of them, change only when the device gets
  to it.
- An event completes when the device gets to it. Flight Recorder gives the enqueued and completed numbers.

Other arithmetic does not wait for the device, so gradients and reduced values may be wrong unless
`device.host_runs_ahead` is turned off. There is no device placement, no timeout, and no send or recv.
"""

import collections
import contextlib
import ctypes
import functools
import json
import queue
import sys
import threading
import time
import warnings
import zlib

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.execution import in_backward

_bindings = torch._C._distributed_c10d


class Event:
    def __init__(self):
        self.passed = threading.Event()

    def query(self):
        return self.synchronize(0)

    def synchronize(self, patience=None):
        if device.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self.passed.wait(patience)


class Device:
    def __init__(self):
        self.enqueued = self.completed = 0
        self.enqueued_in = collections.Counter()  # by the group's name
        self.host_runs_ahead, self.has_failed = True, False
        self.on_nccls_stream = collections.deque()
        self.work, self.thread = queue.SimpleQueue(), None

    def submit(self, work):
        """The device stops for good at work that returns False."""
        if self.thread is None:
            self.thread = threading.Thread(target=self.run, name="device", daemon=True)
            self.thread.start()
        self.work.put(work)

    def run(self):
        while self.work.get()() is not False:
            pass

    def enqueue(self, group, name, tensors, start, result):
        group = dist.ProcessGroup.unbox(group)
        is_connected = group is dist.group.WORLD or self.enqueued_in[group.group_name]
        backend = group._get_backend(torch.device("cpu"))
        if not is_connected:
            backend.barrier().wait()
        self.enqueued += 1
        self.enqueued_in[group.group_name] += 1
        call = repr([name, [(each.dtype, each.numel()) for each in tensors]])
        self.on_nccls_stream.append(functools.partial(self.communicate, backend, call, start))
        if in_backward():
            torch.autograd.Variable._execution_engine.queue_callback(self.join_streams)
        else:
            self.join_streams()
        if not self.host_runs_ahead:
            self.synchronize()
        future = torch.futures.Future()
        future.set_result(result)
        return _bindings._create_work_from_future(future).boxed()

    def join_streams(self):
        while self.on_nccls_stream:
            self.submit(self.on_nccls_stream.popleft())

    def communicate(self, backend, call, start):
        mine = torch.full((1,), zlib.crc32(call.encode()))
        everyone = [torch.empty_like(mine) for _ in range(backend.size())]
        try:
            backend.allgather([everyone], [mine]).wait()
            if not all(torch.equal(mine, theirs) for theirs in everyone):
                return False
            start(backend).wait()
        except RuntimeError:  # gloo has noticed a dead peer, which NCCL would not
            return False
        self.completed += 1
        return True

    def hang(self):
        """As a kernel that never ends."""
        self.submit(lambda: False)

    def fail(self):
        """As a kernel that asserts: nothing behind it runs, and every read of the device raises."""
        self.synchronize()
        self.hang()
        self.has_failed = True

    def keep_busy(self, seconds):
        self.submit(lambda: time.sleep(seconds))

    def record_event(self, _=None):
        event = Event()
        self.submit(event.passed.set)
        return event

    def synchronize(self, patience=None):
        self.join_streams()
        return self.record_event().synchronize(patience)


device = Device()
_this_thread = threading.local()
_on_host = {}  # the storages of copies, by address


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
        is_step_count = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.optim.")
        if not is_step_count and not getattr(_this_thread, "on_side_stream", False):
            device.synchronize()
        return read(*args, **kwargs)

    return call


@contextlib.contextmanager
def _side_stream(_):
    _this_thread.on_side_stream = True
    try:
        yield
    finally:
        _this_thread.on_side_stream = False


def _to_host(tensor, cpu):
    """It is the same memory, as it is for a tensor on the CPU. One from a side stream is noted, for `_save`."""
    if getattr(_this_thread, "on_side_stream", False):
        _on_host[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
    return cpu(tensor)


def _save(save, state, *args, **kwargs):
    floats = [each for each in tree_leaves(state) if torch.is_tensor(each) and each.is_floating_point()]
    reads_device = any(each.untyped_storage().data_ptr() not in _on_host for each in floats)
    if reads_device and not device.synchronize(patience=3):  # the device's thread needs the GIL, so it is given time
        ctypes.PyDLL(None).pause()
    return save(state, *args, **kwargs)


_clone_now = torch.Tensor.clone
_held_steps = collections.deque()  # for each, the addresses of the storages that it will change


def _on_device(optimizer):
    """Its parameters and moments. Adam's count of steps lives on the host."""
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    moments = [value for state in optimizer.state.values() for name, value in state.items() if name != "step"]
    return [each.data for each in (*parameters, *moments) if type(each) in (torch.Tensor, torch.nn.Parameter)]


def _before_step(optimizer, *_):
    _this_thread.before_step = [(each, _clone_now(each)) for each in _on_device(optimizer)]


def _hold_step(*_):
    before, _this_thread.before_step = _this_thread.before_step, []
    if device.completed < device.enqueued:
        after = [(each, _clone_now(each)) for each, _ in before]
        _copy_all(before)
        _held_steps.append({each.untyped_storage().data_ptr() for each, _ in before})
        device.submit(functools.partial(_take_step, after))


def _take_step(after):
    _copy_all(after)
    _held_steps.popleft()


def _clone_in_turn(tensor, **options):
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    is_behind = is_plain and not getattr(_this_thread, "on_side_stream", False)
    is_behind = is_behind and any(tensor.untyped_storage().data_ptr() in step for step in list(_held_steps))
    clone = _clone_now(tensor, **options)
    if is_behind:
        device.submit(functools.partial(_copy_all, [(clone.data, tensor.data)]))
    return clone


def _copy_all(pairs):
    for tensor, values in pairs:
        tensor.copy_(values)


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
    torch.Tensor.cpu = functools.partialmethod(_to_host, torch.Tensor.cpu)
    for name in ("cpu", "item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__"):
        setattr(torch.Tensor, name, _after_the_device(getattr(torch.Tensor, name)))
    torch.save = functools.partial(_save, torch.save)
    torch.Tensor.clone = _clone_in_turn
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_hold_step)
    dist.ProcessGroup._get_sequence_number_for_group = lambda group: device.enqueued_in[group.group_name]
    streams.record_event, streams.side_stream = device.record_event, _side_stream
    _bindings._dump_nccl_trace_json = _flight_recorder
    return library  # the cache keeps it, and with it the operators
