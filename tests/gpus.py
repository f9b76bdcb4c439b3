"""NCCL ranks for the harness, also on a machine with fewer GPUs than ranks.

NCCL refuses two ranks of one host on one GPU. So each rank then claims to be a host of its own, and NCCL joins them by
sockets on loopback. The guard still sees one node. The ranks take turns on the GPU, so this is no way to time them.
"""

import os

import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins.environments import MPIEnvironment

_SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


class SharedGPUs(CUDAAccelerator):
    """Deals the GPUs out to the ranks in turn."""

    @staticmethod
    def parse_devices(devices):
        return [rank % torch.cuda.device_count() for rank in range(devices)]


def are_shared():
    return torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]) * int(os.environ["GROUP_WORLD_SIZE"])


def prepare_rank(device):
    """Call it in the rank, before its first use of CUDA."""
    if are_shared():
        os.environ.update(_SOCKETS_ONLY, NCCL_HOSTID=f"rank-{os.getpid()}")
    MPIEnvironment.detect = staticmethod(lambda: False)  # it would start MPI, which opens a port of its own
    torch.cuda.set_device(device)
