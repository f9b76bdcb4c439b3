"""A healthy job exits with status 0, however late gloo's workers let go of its last collective."""

import sys

from tests.harness import free_port, run_command

LATE_WORKER = """
import threading, time

import torch
import torch.distributed as dist
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_ddp_guard import ValSyncCheck
from tests.harness import trainer

is_letting_go = threading.Event()


class Late:
    def __del__(self):
        is_letting_go.set()
        threading.main_thread().join()  # which returns just before the exit hooks run
        end = time.monotonic() + 0.2
        while time.monotonic() < end:
            pass
        print("let go on", type(threading.current_thread()).__name__, flush=True)


trainer(callbacks=[ValSyncCheck()], limit_val_batches=2).validate(BoringModel(), verbose=False)
store = dist.FileStore("store", 2)
if dist.get_rank() == 0:
    tensor = torch.zeros(1)
    tensor.late = Late()
    dist.all_reduce(tensor, async_op=True)
    del tensor
    store.set("only the worker has the tensor", "")
    is_letting_go.wait()
else:
    store.wait(["only the worker has the tensor"])
    dist.all_reduce(torch.zeros(1))
"""


def test_python_does_not_shut_down_under_a_worker_that_still_frees_a_tensor(tmp_path):
    (tmp_path / "job.py").write_text(LATE_WORKER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    outcome = run_command([*torchrun, "job.py"], tmp_path)
    assert outcome.codes == [0], outcome.output
    assert "let go on _DummyThread" in outcome.output
