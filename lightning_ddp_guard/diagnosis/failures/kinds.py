"""The table of failure kinds. To add a kind, add a row.

A row's messages are templates, one for each way in which some release of some program words the failure. Where a text
matches several rows, the first wins. A row with no message is inferred from a whole log, by ``log_analysis``.
"""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto


class Strength(IntEnum):
    """How far a failure explains itself. Where a job shows several, the weaker follow from the stronger."""

    CAUSE = auto()  # no other rank's failure brings it about
    DEATH = auto()  # a process died, and a cause may say why
    SIGN = auto()  # a fault of its own, unless a peer had failed or hung before
    VAGUE = auto()  # worth telling only if nothing else is known


class Blame(Enum):
    """Whom a failure points to."""

    RANK = auto()  # the rank that reports it
    AWAITED = auto()  # that rank, but only if others waited for it
    JOB = auto()  # all ranks together: the one that reports it may be a victim
    OUTSIDE = auto()  # whoever stopped the job


@dataclass(frozen=True)
class FailureKind:
    """One thing that jobs die of."""

    name: str
    headline: str  # a clause that can start a verdict
    meaning: str
    fix: str
    messages: tuple[str, ...] = ()
    signals: tuple[int, ...] = ()  # by Linux's numbers, wherever the log is read
    strength: Strength = Strength.CAUSE
    blame: Blame = Blame.RANK
    survivable: bool = False  # healthy jobs print the message too, when they catch the error and go on
    gives_way_to: tuple[str, ...] = ()  # kinds of the same strength that explain it


KINDS = (
    # The ranks disagree.
    FailureKind(
        "mispaired-collectives",
        "a rank was given an absurd size, as when collectives are out of step",
        meaning="This is not a lack of memory. An exchange of Python objects first sends their size, and a rank that "
        "is paired with a different collective reads garbage as that size. The rank that raises may be the victim.",
        fix="Find the collective that only some ranks make, shortly before this one. The usual ones are a checkpoint "
        "saved, a metric computed or a value synced under `if rank == 0`.",
        messages=("Tried to allocate more than 1EB memory",),
        blame=Blame.JOB,
    ),
    FailureKind(
        "collectives-differ",
        "the ranks made different collective calls",
        meaning="The backend compared what the ranks passed to one collective, and found different operations, shapes "
        "or dtypes.",
        fix="Make every rank call the same collectives in the same order. Use gather_all() for tensors whose lengths "
        "differ between ranks.",
        messages=("Detected mismatch between collectives on ranks",),
        blame=Blame.JOB,
    ),
    FailureKind(
        "skipped-module",
        "the ranks ran different modules of a sharded model",
        meaning="FSDP and ZeRO-3 gather each module's parameters as it runs. A rank that skips a module, such as an "
        "image encoder on a batch of text, gathers other parameters than its peers do.",
        fix="Run the same modules in the same order on every rank. Where a batch does not need one, give it a dummy "
        "input and add its output to the loss with a weight of zero.",
        messages=("Forward order differs across ranks", "Detected a disagreement on list {what:word} between rank0"),
        blame=Blame.JOB,
    ),
    FailureKind(
        "unused-parameters",
        "some parameters got no gradient",
        meaning="DDP waits for a gradient of every trainable parameter. One that did not contribute to the last loss "
        "got no gradient, so that step's exchange never finished.",
        fix="If the parameters are never used, remove them or freeze them with requires_grad_(False). If they are used "
        "in some steps only, pass find_unused_parameters=True to the strategy or to DDP. "
        "TORCH_DISTRIBUTED_DEBUG=DETAIL prints their names.",
        messages=(
            "Expected to have finished reduction in the prior iteration",
            "has parameters that were not used in producing the loss",
        ),
    ),
    FailureKind(
        "step-returned-none",
        "training_step returned None",
        meaning="Lightning refuses that on several ranks, since the others would wait for this rank's gradients.",
        fix="To skip a batch, add TrainSyncCheck() to the Trainer's callbacks. Otherwise always return the loss.",
        messages=("by returning None in distributed training is not supported",),
    ),
    FailureKind(
        "gradient-ready-twice",
        "a parameter got its gradient twice in one step",
        meaning="DDP expects one gradient for each parameter in a step. Reentrant activation checkpointing gives a "
        "second, and so does a parameter that is used outside the model's forward.",
        fix="Checkpoint with use_reentrant=False, or pass static_graph=True to the strategy or to DDP. Use parameters "
        "only inside the forward pass.",
        messages=("Expected to mark a variable ready only once",),
    ),
    FailureKind(
        "flat-weights",
        "a layer ran on a weight that is flat or empty",
        meaning="FSDP and ZeRO-3 keep the weights as flat shards outside the model's own forward. A call from a hook, "
        "or of a part or a method such as generate(), goes past the wrapper that gathers them.",
        fix="If the model is sharded, make the call in a step, or on every rank inside FSDP.summon_full_params() or "
        "deepspeed.zero.GatheredParameters().",
        messages=(
            "RuntimeError: 'weight' must be 2-D",
            "RuntimeError: weight should have at least three dimensions",
            "RuntimeError: mat2 must be a matrix, got 1-D tensor",
            "size mismatch, got input ({rows:number}), mat (…), vec ({size:number})",
            "The tensor has a non-zero number of elements, but its data is not allocated yet",
        ),
    ),
    FailureKind(
        "models-differ",
        "the ranks built different models",
        meaning="DDP compares the ranks' trainable parameters when it starts, and their number or shapes differ.",
        fix="Build and freeze the model in the same way on every rank. Look for a size that depends on a rank's own "
        "data, such as a vocabulary or a number of classes.",
        messages=(
            # A count of 0 is what a rank reads after the comparison itself has timed out.
            "params, while rank {other:number} has inconsistent {count:positive} params",
            "appears not to match sizes of the same param in process",
            "appears not to match strides of the same param in process",
        ),
        strength=Strength.SIGN,
        blame=Blame.JOB,
    ),
    # The GPU.
    FailureKind(
        "gpu-hardware",
        "a GPU reported a hardware fault",
        meaning="The GPU's memory or one of its links failed. The job's code did not cause this.",
        fix="Resume on other nodes (sbatch --exclude), and give the cluster's administrators the output of "
        "`nvidia-smi -q` and `dmesg -T | grep Xid` from this one.",
        messages=(
            "uncorrectable ECC error encountered",
            "uncorrectable NVLink error detected",
            "CUDA_ERROR_ECC_UNCORRECTABLE",
            "Invalid access of peer GPU memory over nvlink or a hardware error",
            "has fallen off the bus",
            "GPU is lost",
            "NVRM: Xid ({device:label}): {xid:hardware_xid},",
        ),
    ),
    FailureKind(
        "device-assert",
        "an assertion failed in a CUDA kernel",
        meaning="A kernel was given a value outside its range: usually a label or a token id that is too large for its "
        "layer, or NaN where a probability is expected. Kernels run late, so the traceback may show an innocent line.",
        fix="Check that labels and indices fit the number of classes and the size of each embedding. To see the true "
        "line, run the same batch on the CPU or with CUDA_LAUNCH_BLOCKING=1.",
        messages=("device-side assert triggered", "thread: [{x:number},{y:number},{z:number}] Assertion"),
    ),
    FailureKind(
        "cuda-out-of-memory",
        "a GPU ran out of memory",
        meaning="The model, its optimizer and one batch's activations did not fit into what was free on the GPU. If "
        "it happens late or on one rank, look for an unusually long sample, tensors that are kept across steps, or "
        "another process on that GPU.",
        fix="Use a smaller batch with gradient accumulation, activation checkpointing, mixed precision or a sharded "
        "strategy. `nvidia-smi` shows whether another process holds the memory.",
        messages=(
            "CUDA out of memory",
            "HIP out of memory",
            "CUDA error: out of memory",
            "CUDA driver error: out of memory",
            "Cuda failure 'out of memory'",
            "Cuda failure 2 'out of memory'",
            "Failed to CUDA calloc",
            "CUBLAS_STATUS_ALLOC_FAILED",
        ),
        survivable=True,
    ),
    FailureKind(
        "cuda-kernel-fault",
        "a CUDA kernel crashed",
        meaning="A kernel touched memory that it does not own, or could not go on. The cause is a bug in a kernel, bad "
        "input to one, or a failing GPU. Kernels run late, so the traceback may show an innocent line.",
        fix="Run with CUDA_LAUNCH_BLOCKING=1 to find the kernel. If the fault stays with one GPU and not with one "
        "batch, look for Xid lines in that node's `dmesg -T`.",
        messages=(
            "an illegal memory access was encountered",
            "an illegal instruction was encountered",
            "CUDA error: misaligned address",
            "unspecified launch failure",
        ),
        gives_way_to=("gpu-hardware", "device-assert"),
    ),
    FailureKind(
        "duplicate-gpu",
        "two ranks use the same GPU",
        meaning="NCCL needs a GPU of its own for each rank. Either the ranks did not select theirs, or the node runs "
        "more ranks than it has visible GPUs.",
        fix="Call torch.cuda.set_device(local_rank) before the first collective and before .cuda(); a Trainer does "
        "that itself. Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists.",
        messages=("Duplicate GPU detected", "Multiple Ranks are using the same GPU"),
        blame=Blame.JOB,
    ),
    FailureKind(
        "gpu-index",
        "a rank asked for a GPU that it cannot see",
        meaning="The GPU's index is beyond those that are visible to the process.",
        fix="Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists, and select the GPU by the local rank, not "
        "the global one. Under SLURM, ask for --gpus-per-node: --gpus-per-task hides the other GPUs.",
        messages=("CUDA error: invalid device ordinal", "But your machine only has: [{first:number}"),
    ),
    FailureKind(
        "peer-access",
        "two GPUs cannot reach each other's memory",
        meaning="NCCL chose peer-to-peer transfers between GPUs for which the hardware, the driver or the virtual "
        "machine does not allow them.",
        fix="Set NCCL_P2P_DISABLE=1 in the environment of every rank. `nvidia-smi topo -p2p r` shows which pairs work.",
        messages=("peer access is not supported between these",),
        blame=Blame.JOB,
    ),
    # The host.
    FailureKind(
        "shared-memory",
        "shared memory (/dev/shm) could not be allocated",
        meaning="NCCL and DataLoader workers pass data through /dev/shm, which is full or too small. A container gets "
        "64 MB of it by default.",
        fix="Check `df -h /dev/shm`. Start the container with --shm-size=16g or --ipc=host; on Kubernetes, mount an "
        "emptyDir with `medium: Memory` at /dev/shm.",
        messages=(
            "Error while creating shared memory segment",
            "failed to extend /dev/shm/",
            "posix_fallocate failed : No space left on device",
            "insufficient shared memory (shm)",
            "workers are out of shared memory",
            "unable to write to file </torch_",
            "unable to allocate shared memory(shm) for file",
        ),
    ),
    FailureKind(
        "disk-full",
        "a file could not be written",
        meaning="Most likely the disk or the quota is full, or out of inodes. A file that was being written, such as a "
        "checkpoint, is incomplete.",
        fix="Check `df -h`, `df -i` and your quota for the output folder, the caches and TMPDIR. Free some space or "
        "keep fewer checkpoints, and resume from the last whole one.",
        messages=(
            "No space left on device",
            "Disk quota exceeded",
            "Error: Not enough disk space",
            "PytorchStreamWriter failed writing file",
            "basic_ios::clear: iostream error",
            "] . unexpected pos {at:number} vs",
        ),
        survivable=True,
    ),
    FailureKind(
        "open-files",
        "a process reached its limit of open files",
        meaning="Every open shard and socket counts, and so does each tensor that a DataLoader worker has sent and "
        "that is still in use.",
        fix="Raise `ulimit -n` inside the job. If the count grows with every step, close files and do not keep the "
        'tensors of old batches, or call torch.multiprocessing.set_sharing_strategy("file_system").',
        messages=("Too many open files", "received 0 items of ancdata"),
        survivable=True,
    ),
    FailureKind(
        "host-out-of-memory",
        "the host ran out of memory",
        meaning="The job used more host memory (RAM) than its node has or its limit allows. This is not the GPU's "
        "memory. Every rank and every DataLoader worker holds its own copy of what it loads.",
        fix="Ask for more RAM (--mem under SLURM, or the container's limit), or use less: lower num_workers and "
        "prefetch_factor, offload less to the CPU, and look for lists that grow with every step.",
        messages=(
            "Detected {events:positive} oom-kill event",
            "Detected {events:positive} oom_kill event",
            "task {tasks:ranges}: Out Of Memory",
            "tasks {tasks:ranges}: Out Of Memory",
            "Exceeded job memory limit",
            "exceeded memory limit ({used:number} > {limit:number}), being killed",
            "ut of memory: Killed process",
            "ut of memory: Kill process",
            "Reason: OOMKilled",
            "Task was killed due to the node running low on memory",
            "worker(s) were killed due to the node running low on memory",
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "Error: [Errno 12] Cannot allocate memory",
        ),
    ),
    FailureKind(
        "killed",
        "a process was killed (SIGKILL)",
        meaning="SIGKILL leaves no error message. The usual sender is the kernel's out-of-memory killer, when host "
        "memory (RAM, not the GPU's) runs out. A scheduler or a person can send it too.",
        fix="Confirm it with `dmesg -T | grep -i oom` on that node, or with `sacct -o State,MaxRSS`. If so, ask for "
        "more RAM (--mem), or use less: lower num_workers, and load or offload less on each rank.",
        messages=("is killed by signal: Killed",),
        signals=(9,),
        strength=Strength.DEATH,
    ),
    FailureKind(
        "bus-error",
        "a process died of a bus error (SIGBUS)",
        meaning="Mapped memory went away: /dev/shm is full, or a mapped file was cut short or became unreachable.",
        fix="Check `df -h /dev/shm`, and in a container raise --shm-size. Then check that nothing rewrites a "
        "memory-mapped dataset or an installed library while the job runs.",
        messages=("is killed by signal: Bus error", "Fatal Python error: Bus error", "Caught signal 7 (Bus error"),
        signals=(7,),
        strength=Strength.DEATH,
    ),
    FailureKind(
        "native-crash",
        "a process crashed in native code",
        meaning="A compiled library, such as an extension, a decoder or a driver, crashed. Python had no chance to "
        "raise an exception.",
        fix="Find the call (PYTHONFAULTHANDLER=1 prints its stack), and check that the library behind it was built "
        "for this torch, CUDA and processor.",
        messages=(
            "is killed by signal: Segmentation fault",
            "Fatal Python error: Segmentation fault",
            "Caught signal 11 (Segmentation fault",
            "*** SIGSEGV received at time=",
        ),
        signals=(11, 4, 8),
        strength=Strength.DEATH,
    ),
    FailureKind(
        "worker-died",
        "a worker process died with no message",
        meaning="A worker of a DataLoader, a process pool or Ray was killed or crashed. The usual causes are a lack of "
        "host memory (RAM), a small /dev/shm, and a crash in native code.",
        fix="Look at `dmesg -T` on that node. For a DataLoader, num_workers=0 shows the error itself.",
        messages=(
            "DataLoader worker (pid(s) {pids:ranks}) exited unexpectedly",
            "Worker PID: {pid:number} Worker exit type: SYSTEM_ERROR",
            "Worker unexpectedly exits with",
            "A worker died or was killed while executing a task",
            "One of the subprocesses has abruptly died",
            "A process in the process pool was terminated abruptly",
            "A worker process managed by the executor was unexpectedly terminated",
        ),
        strength=Strength.DEATH,
        gives_way_to=("killed", "bus-error", "native-crash"),
    ),
    FailureKind(
        "mpi-abort",
        "MPI aborted the job",
        meaning="A call to MPI failed, or a process called MPI_Abort. MPI then ends every rank itself, and the "
        "scheduler reports that as a cancellation.",
        fix="Read what MPI and its transport (UCX, libfabric) printed just above. If the call was given a GPU's "
        "tensor, check that this MPI was built for CUDA.",
        messages=(
            "An error occurred in MPI_",
            "MPI_ABORT was invoked on rank {who:number}",
            "application called MPI_Abort",
            "Fatal error in PMPI_",
            "Fatal error in MPI_",
        ),
        strength=Strength.DEATH,
        blame=Blame.JOB,
    ),
    FailureKind(
        "not-started",
        "the program did not start",
        meaning="The shell, the launcher or the program's parser refused the command, so none of its work was done.",
        fix="Correct what that line names, in the command or in the environment that the job activates.",
        blame=Blame.JOB,
    ),
    # The network.
    FailureKind(
        "address-in-use",
        "the job's port is already in use",
        meaning="Another process listens on the port at which the ranks meet: another job on this node, what is left "
        "of an earlier run, or a second launcher of this job.",
        fix="Choose a free port with MASTER_PORT, torchrun's --master-port or accelerate's --main_process_port. "
        "`ss -ltnp` names the process that holds this one. Start only one launcher on each node.",
        # torchrun's agents log the same words, with no exception, when one of them already serves the rendezvous.
        messages=(
            "Error: The server socket has failed to listen on any local network address … ddress already in use",
            "Error: The server socket has failed to bind … ddress already in use",
            "Error: Address already in use",
            "Tried to launch distributed communication on port … but another process is utilizing it",
        ),
        blame=Blame.JOB,
    ),
    FailureKind(
        "rendezvous-unserved",
        "nobody answered at the rendezvous endpoint",
        meaning="torchrun starts the rendezvous store only on the node that recognises the endpoint as its own host "
        "name or address. If the endpoint's own node timed out too, no node started it.",
        fix="On the endpoint's node, pass --rdzv-conf is_host=1, or use the name that `hostname` prints there as the "
        "endpoint. If that node did listen, check that it started in time and that the others can reach its port.",
        blame=Blame.JOB,
    ),
    FailureKind(
        "unknown-host",
        "the master's host name could not be resolved",
        meaning="The ranks look up the master by name, and this node does not know that name. torchrun uses the "
        "master's own host name even where it was given an address.",
        fix="Add the name to /etc/hosts on every node, or pass torchrun --local-addr with each node's address.",
        blame=Blame.JOB,
    ),
    FailureKind(
        "no-interface",
        "the backend found no network interface to use",
        meaning="NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names an interface that this node does not have, or that has "
        "no address. The names differ between machines and containers.",
        fix="Set the variable to a name that `ip -brief address` prints on that node, or leave it unset.",
        messages=("Bootstrap : no socket interface found", "Unable to find address for:"),
        blame=Blame.JOB,
    ),
    FailureKind(
        "locked-memory",
        "NCCL could not register memory with the network adapter",
        meaning="InfiniBand and RoCE need locked memory, and the process's limit on it is usually too low.",
        fix="Make `ulimit -l` unlimited inside the job (docker run --ulimit memlock=-1, or SLURM's "
        "PropagateResourceLimitsExcept=MEMLOCK). NCCL_IB_DISABLE=1 avoids RDMA, at the cost of speed.",
        messages=(
            "Call to ibv_reg_mr failed",
            "Call to ibv_reg_mr_iova2 failed",
            "Call to ibv_create_cq failed",
            "Call to ibv_create_qp failed",
        ),
        blame=Blame.JOB,
    ),
    FailureKind(
        "infiniband",
        "a transfer over InfiniBand or RoCE failed",
        meaning="The RDMA adapter could not reach its peer. At the start of a job that points to the wrong adapter or "
        "GID index. Later it points to a failing link, congestion, or a peer that had just died.",
        fix="Check the peer's own log, then test the path with `ibstat` and `ib_write_bw`. Choose the adapters with "
        "NCCL_IB_HCA and, on RoCE, the address with NCCL_IB_GID_INDEX. If the job runs with NCCL_IB_DISABLE=1, the "
        "fault is in the RDMA network.",
        messages=(
            "Got completion from peer",
            "Got completion with error",
            "Call to ibv_modify_qp failed",
            "async fatal event",
        ),
        strength=Strength.SIGN,
        blame=Blame.JOB,
    ),
    FailureKind(
        "first-collective",
        "the first collective never completed",
        meaning="The ranks made the same call and no data got through, so the path between the GPUs is broken. Within "
        "a node, the usual cause is peer-to-peer access that PCIe ACS or the IOMMU blocks.",
        fix="Run with NCCL_P2P_DISABLE=1. If that works, have ACS or the IOMMU turned off, or keep the variable. If it "
        "hangs only across nodes, run with NCCL_DEBUG=INFO and check which network NCCL chose (NCCL_SOCKET_IFNAME).",
        blame=Blame.JOB,
    ),
    FailureKind(
        "watchdog-stuck",
        "NCCL's watchdog thread stopped making progress",
        meaning="PyTorch ends a process whose watchdog has not run for several minutes. The watchdog was blocked in a "
        "CUDA or NCCL call, or by a thread that held the GIL. That is a sign of a hang, and does not say what hung.",
        fix="While it hangs, take each rank's stack with `py-spy dump --native`, and check the GPUs and the driver "
        "with `nvidia-smi` and `dmesg -T`. Raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC only if the stacks show real work.",
        messages=("watchdog got stuck for", "Heartbeat monitor timed out", "due to ProcessGroupNCCL watchdog hang"),
        strength=Strength.SIGN,
        blame=Blame.AWAITED,
    ),
    FailureKind(
        "nccl-error",
        "a call to NCCL failed",
        meaning="The class of NCCL's error says little. Its reason follows `Last error:`, where NCCL gives one.",
        fix="Run with NCCL_DEBUG=INFO, and read the first line of any node that says NCCL WARN.",
        messages=("Error: NCCL error in:", "Error: NCCL Error {code:number}:", "NCCL error: unhandled"),
        strength=Strength.VAGUE,
        blame=Blame.JOB,
    ),
    # No internet.
    FailureKind(
        "not-in-cache",
        "a model or a data set is not in Hugging Face's cache, and the Hub is out of reach",
        meaning="In offline mode (HF_HUB_OFFLINE=1), or with no route to the Hub, only cached files can be loaded.",
        fix="Load it once, or run `hf download NAME`, on a machine with a connection, and set HF_HOME to that cache on "
        "every node. If the Hub or a mirror can be reached, spare it with `ddp-guard offline --keep-online HOST`.",
        messages=(
            "We couldn't connect to '…in the cached files",
            "cannot find the requested files in the local cache",
            "Cannot find the requested files in the disk cache",
            "find an appropriate cached snapshot folder",
            "cannot find the appropriate snapshot folder",
            "offline mode is enabled. To disable it",
            "Couldn't reach '…' on the Hub",
            "Couldn't reach the Hugging Face Hub for dataset",
        ),
        survivable=True,
    ),
    FailureKind(
        "tracker-unreachable",
        "an experiment tracker could not connect to its server",
        meaning="The tracker waits for its server as a run starts, and then gives up. Compute nodes often have no "
        "route to the internet.",
        fix="Use offline mode, which keeps the run on disk for a later upload: `ddp-guard offline -- COMMAND`, or "
        "GuardedDDP(offline=True). MLflow has no such mode, so give it a folder as its tracking URI.",
        messages=(
            "Run initialization has timed out after",
            "Timed out while retrying…/graphql",
            "Error communicating with wandb process",
            "API request to…/mlflow/…Max retries exceeded",
        ),
        survivable=True,
    ),
    # The scheduler, and the user.
    FailureKind(
        "time-limit",
        "the job reached its time limit",
        meaning="The scheduler ended the job when its wall-clock time ran out.",
        fix="If it was still making progress, ask for more with --time, or resume from a checkpoint. With "
        "`#SBATCH --signal=SIGUSR1@90`, Lightning saves one and requeues the job before the limit.",
        messages=("DUE TO TIME LIMIT", "PBS: job killed: walltime", "TERM_RUNLIMIT"),
        blame=Blame.OUTSIDE,
    ),
    FailureKind(
        "preempted",
        "the job was pre-empted",
        meaning="The scheduler gave the nodes to a job of higher priority. Nothing in this job failed.",
        fix="Submit with --requeue and resume from the last checkpoint, or use a partition or QOS that is not "
        "pre-empted.",
        messages=("DUE TO PREEMPTION",),
        blame=Blame.OUTSIDE,
    ),
    FailureKind(
        "node-failure",
        "a node failed",
        meaning="The scheduler lost contact with one of the job's nodes, which crashed, rebooted or left the network.",
        fix="Resume from the last checkpoint without that node (--exclude), and tell the cluster's administrators. "
        "`sinfo -R` shows why a node is down.",
        messages=("Node failure on {node:host}", "DUE TO NODE FAILURE", "The actor is dead because its node has died"),
        blame=Blame.JOB,
    ),
    FailureKind(
        "hang-up",
        "the job lost its terminal (SIGHUP)",
        meaning="The terminal or SSH session closed, which ended the job's processes. torchrun handles SIGHUP itself, "
        "so nohup does not protect it.",
        fix="Start the job inside tmux or screen, with setsid, or through a scheduler.",
        messages=(
            "Received 1 death signal",
            "Received Signals.SIGHUP death signal",
            "got signal: 1{end:end}",
            "is killed by signal: Hangup",
        ),
        blame=Blame.OUTSIDE,
    ),
    FailureKind(
        "interrupted",
        "the job was interrupted (Ctrl-C or SIGINT)",
        meaning="Somebody pressed Ctrl-C, or a program sent SIGINT. A traceback shows only where a process then was.",
        fix="If it was stopped because it seemed to hang, compare where the ranks' tracebacks end.",
        messages=(
            "Received 2 death signal",
            "Received Signals.SIGINT death signal",
            "got signal: 2{end:end}",
            "Detected KeyboardInterrupt",
            "{start:start}KeyboardInterrupt",
            "Main process received SIGINT",
        ),
        blame=Blame.OUTSIDE,
    ),
    FailureKind(
        "debugger",
        "a process was ended from Python's debugger",
        meaning="It stopped at a breakpoint, and then somebody quit, or the debugger had no terminal to read from.",
        fix="Remove the breakpoint() or set_trace(). To debug one rank of a job, use torch.distributed.breakpoint().",
        messages=("bdb.BdbQuit",),
    ),
    FailureKind(
        "requeued",
        "the job was put back into the queue",
        meaning="SLURM ended this attempt in order to start the job again. Lightning asks for that before a time "
        "limit, and SLURM does it after some pre-emptions and node failures.",
        fix="`sacct --duplicates` lists the attempts and their states. Make sure that the next one resumes.",
        messages=("DUE TO JOB REQUEUE",),
        strength=Strength.VAGUE,
        blame=Blame.OUTSIDE,
    ),
    FailureKind(
        "cancelled",
        "the job was told to stop",
        meaning="A person, a scheduler or a container runtime ended the job, or the launcher did after a failure on "
        "another node.",
        fix="Read the other nodes' logs, and ask the scheduler why: `sacct -o State,Reason`, `kubectl describe pod`.",
        messages=(
            "CANCELLED AT",
            "Received 15 death signal",
            "Received Signals.SIGTERM death signal",
            "got signal: 15",
            "Main process received SIGTERM",
        ),
        strength=Strength.VAGUE,
        blame=Blame.OUTSIDE,
    ),
)
NAMED = {kind.name: kind for kind in KINDS}
