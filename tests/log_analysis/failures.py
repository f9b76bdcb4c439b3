"""For each kind of failure, what some release of some program prints. The values in the messages are made up."""

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. GPU 1 has a total capacity of 79.15 GiB"
EXABYTE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."
NCCL = (
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3"
)
LISTEN = "The server socket has failed to listen on any local network address."
COMPLETION = "NET/IB: Got completion from peer 192.0.2.9<50211> with status=12 opcode=0 len=0 vendor err 129 (Recv)"


def last_error(text):
    return f"{NCCL}\nncclSystemError: System call or external library call failed.\nLast error:\n{text}"


# What a rank raises.
RAISED = {
    "debugger": ["bdb.BdbQuit"],
    "mispaired-collectives": [EXABYTE],
    "collectives-differ": ["RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running ..."],
    "skipped-module": [
        "RuntimeError: Forward order differs across ranks: rank 0 is all-gathering 1 parameters while rank 1 is ...",
        "RuntimeError: Detected a disagreement on list length between rank0 and rank3: \n rank0: 12 \n rank3: 9",
    ],
    "step-returned-none": [
        "RuntimeError: Skipping the `training_step` by returning None in distributed training is not supported."
    ],
    "unused-parameters": [
        "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.",
        "RuntimeError: It looks like your LightningModule has parameters that were not used in producing the loss",
    ],
    "gradient-ready-twice": ["RuntimeError: Expected to mark a variable ready only once. This error is caused by"],
    "flat-weights": [
        "RuntimeError: 'weight' must be 2-D",
        "RuntimeError: mat2 must be a matrix, got 1-D tensor",
        "RuntimeError: size mismatch, got input (4), mat (4x8), vec (0)",
    ],
    "models-differ": [
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 8 params, while rank 0 has "
        "inconsistent 10 params.",
        "RuntimeError: params[2] in this process with sizes [9] appears not to match sizes of the same param in "
        "process 0.",
    ],
    "not-in-cache": [
        "OSError: We couldn't connect to 'https://hub.example' to load the files, and couldn't find them in the "
        "cached files.",
        "OSError: We couldn't connect to 'https://hub.example' to load this file, couldn't find it in the cached files",
        "huggingface_hub.errors.LocalEntryNotFoundError: An error happened while trying to locate the file on the Hub "
        "and we cannot find the requested files in the local cache.",
        "ConnectionError: Couldn't reach 'some/data' on the Hub (OfflineModeIsEnabled)",
    ],
    "tracker-unreachable": [
        "wandb.errors.CommError: Run initialization has timed out after 90.0 sec.",
        'wandb.errors.errors.CommError: Timed out while retrying: Post "https://wandb.example/graphql": dial tcp',
        "mlflow.exceptions.MlflowException: API request to http://mlflow.example/api/2.0/mlflow/runs/create failed "
        "with exception HTTPConnectionPool(host='mlflow.example', port=80): Max retries exceeded with url: /api",
    ],
    "gpu-hardware": [
        "RuntimeError: CUDA error: uncorrectable ECC error encountered",
        "torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution",
    ],
    "device-assert": ["torch.AcceleratorError: CUDA error: device-side assert triggered"],
    "cuda-out-of-memory": [
        OOM,
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 10.76 GiB total capacity)",
        "RuntimeError: CUDA error: out of memory",
        "RuntimeError: CUDA driver error: out of memory",
        last_error("Cuda failure 2 'out of memory'"),
    ],
    "cuda-kernel-fault": ["RuntimeError: CUDA error: an illegal memory access was encountered"],
    "duplicate-gpu": [
        last_error("Duplicate GPU detected : rank 3 and rank 1 both on CUDA device 1a000"),
        last_error("Multiple Ranks are using the same GPU/Partition. Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable"),
    ],
    "gpu-index": [
        "RuntimeError: CUDA error: invalid device ordinal",
        "MisconfigurationException: You requested gpu: [0, 1]\n But your machine only has: [0]",
    ],
    "peer-access": [last_error("Cuda failure 217 'peer access is not supported between these two devices'")],
    "open-files": ["OSError: [Errno 24] Too many open files", "RuntimeError: received 0 items of ancdata"],
    "no-interface": [
        last_error("Bootstrap : no socket interface found"),
        "RuntimeError: [enforce fail at gloo/device.cc:83] ifa != nullptr. Unable to find address for: ib0",
    ],
    "shared-memory": [
        last_error("Error while creating shared memory segment /dev/shm/a (size 64), error: No space left on device"),
        "RuntimeError: unable to write to file </torch_411_77_0>: No space left on device (28)",
        "RuntimeError: DataLoader worker (pid 411) is killed by signal: Bus error. It is possible that dataloader's "
        "workers are out of shared memory.",
    ],
    "disk-full": [
        "OSError: [Errno 28] No space left on device",
        "RuntimeError: basic_ios::clear: iostream error",
        "OSError: [Errno 122] Disk quota exceeded: 'last.ckpt'",
        "RuntimeError: [enforce fail at inline_container.cc:626] . unexpected pos 1024 vs 960",
    ],
    "host-out-of-memory": [
        "RuntimeError: [enforce fail at alloc_cpu.cpp:117] err == 0. DefaultCPUAllocator: can't allocate memory: you",
        "OSError: [Errno 12] Cannot allocate memory",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    ],
    "killed": ["RuntimeError: DataLoader worker (pid 411) is killed by signal: Killed. "],
    "bus-error": ["RuntimeError: DataLoader worker (pid 411) is killed by signal: Bus error. "],
    "native-crash": ["RuntimeError: DataLoader worker (pid 411) is killed by signal: Segmentation fault. "],
    "worker-died": [
        "RuntimeError: DataLoader worker (pid(s) 411, 412) exited unexpectedly",
        "concurrent.futures.process.BrokenProcessPool: A process in the process pool was terminated abruptly while",
        "RuntimeError: One of the subprocesses has abruptly died during map operation.",
    ],
    "address-in-use": [
        "RuntimeError: Address already in use",
        f"RuntimeError: {LISTEN} The server socket has failed to bind to ? (errno: 98 - Address already in use).",
        f"torch.distributed.DistNetworkError: {LISTEN} port: 29500, name: EADDRINUSE, message: address already in use",
    ],
    "locked-memory": [last_error("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory")],
    "infiniband": [last_error(COMPLETION), last_error("Call to ibv_modify_qp failed with 110 Connection timed out")],
}

_CANCELLED = "*** STEP 88.0 ON gpu07 CANCELLED AT 2026-03-11T04:10:52"
# What the runtime, the kernel or the scheduler prints, with no traceback.
PRINTED = {
    "gpu-hardware": ["[812.1] NVRM: Xid (PCI:0000:3b:00): 48, pid=411, An uncorrectable double bit error (DBE)"],
    "device-assert": ["Loss.cu:250: nll_loss_forward: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0` failed."],
    "host-out-of-memory": [
        "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=88.batch cgroup. Some of your processes may have",
        "[2026-03-11T04:10:52.118] error: Detected 2 oom_kill events in StepId=88.0. Some of the step tasks have been",
        "Memory cgroup out of memory: Killed process 411 (python) total-vm:9000kB",
    ],
    "infiniband": [
        f"gpu07:411:502 [1] transport/net_ib.cc:1698 NCCL WARN {COMPLETION}",
        "net_ib.cc:839 NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129",
    ],
    "bus-error": ["[gpu07:411  :0:502] Caught signal 7 (Bus error: nonexistent physical address)"],
    "watchdog-stuck": [
        "[rank1]:[E ProcessGroupNCCL.cpp:1316] [PG 0 Rank 1] Heartbeat monitor timed out! Process will be terminated",
        "[F ProcessGroupNCCL.cpp:1169] [PG 0 Rank 1] ProcessGroupNCCL's watchdog got stuck for 600 seconds without",
    ],
    "time-limit": [f"slurmstepd: error: {_CANCELLED} DUE TO TIME LIMIT ***"],
    "preempted": [f"slurmstepd-gpu07: error: {_CANCELLED} DUE TO PREEMPTION ***"],
    "node-failure": [
        f"slurmstepd: error: {_CANCELLED} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***",
        "srun: error: Node failure on gpu08",
    ],
    "hang-up": [
        "W0311 04:10:52.118000 400 api.py:719] Received 1 death signal, shutting down workers",
        "RuntimeError: DataLoader worker (pid 411) is killed by signal: Hangup. ",
    ],
    "interrupted": [
        "WARNING:torch.distributed.elastic.agent.server.api:Received 2 death signal, shutting down workers",
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 400 got signal: 2",
        "Detected KeyboardInterrupt, attempting graceful shutdown ...",
    ],
    "mpi-abort": [
        "[gpu07:411] *** An error occurred in MPI_Allreduce",
        "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD",
    ],
}


def rows(table):
    return [(name, text) for name, texts in table.items() for text in texts]
