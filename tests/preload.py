"""What the harness's fork server imports, once, so that no rank has to."""

import gc
import importlib
import os

_LIBRARIES = (
    "torch._dynamo",
    "torch.distributed.algorithms.ddp_comm_hooks",
    "torch.distributed.checkpoint",
    "torch.distributed.optim",
    "lightning.pytorch",
    "lightning.pytorch.demos.boring_classes",
    "torchmetrics",
    "encodings.idna",
    "pytest",
)

gc.disable()
try:
    for name in (*_LIBRARIES, "tests.harness", "tests.models"):
        importlib.import_module(name)
    if os.environ.get("DS_ACCELERATOR") == "cpu":  # the task `deepspeed` sets it
        importlib.import_module("deepspeed")
    package = importlib.import_module("lightning_ddp_guard")
    for name in package.__all__:
        getattr(package, name)  # each is imported on first use
finally:  # the server goes on after an ImportError
    gc.freeze()  # a rank's collector would copy every page that it visits
    gc.enable()
