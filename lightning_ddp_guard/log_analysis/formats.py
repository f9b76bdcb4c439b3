"""The messages of PyTorch, gloo, NCCL, Lightning and their launchers that the reader knows.

These tell who waited, who ended and how far the job got. What jobs die of is in ``diagnosis.failures``, which also has
the notation. The wordings come from the source of each program, in several releases where they changed, and from
public logs.
"""

from enum import Enum

from msgspec import Struct

from lightning_ddp_guard.diagnosis.failures import KINDS, FailureKind, Template


class Message(Enum):
    """A kind of message. Its value holds a template for each way in which some release words it."""

    # ProcessGroupNCCL. Old releases print no SeqNum or sizes, and `member` is the rank within the group.
    NCCL_TIMEOUT = (
        "Rank {member:number}] Watchdog caught collective operation timeout: WorkNCCL({work:work}",
        "Rank {member:number}] Caught collective operation timeout: WorkNCCL({work:work}",
        "Rank {member:number}] Work WorkNCCL({work:work}) timed out in blocking wait",
    )
    NCCL_TIMEOUT_BARE = ("Watchdog caught collective operation timeout",)
    NCCL_PROGRESS = (
        "[PG {group:number} Rank {member:number}] Timeout at NCCL work: {seq:number},",
        "[PG {group:number} Rank {member:number}] Exception (either an error or timeout) detected",
        "[PG {group:number} ({name:label}) Rank {member:number}] Exception (either an error or timeout) detected",
        "[PG ID {group:number} PG GUID {guid:word}{name:name} Rank {member:number}] failure detected by watchdog",
        "[PG ID {group:number} PG GUID {guid:word}{name:name} Rank {member:number}] Exception (either an error",
    )
    NCCL_DUMP = (
        "Rank {member:number}] Received a … Last enqueued NCCL work: {entered:number},"
        " last completed NCCL work: {finished:number}.",
    )
    NCCL_STACK = ("Stack trace of the failed collective: {frames:stack}",)  # from the flight recorder
    NCCL_FIRST_CALL = (
        "[{member:number}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d",
        "[{member:number}] is setting up NCCL communicator and retreiving ncclUniqueId from [0] via c10d",
    )
    GLOO_TIMEOUT = ("Timed out waiting {ms:number}ms for {way:word} operation to complete",)
    GLOO_CLOSED = (
        "Connection closed by peer [{address:address}]",
        "Read error [{address:address}]:{port:number}: Connection reset by peer",
        "Application timeout caused pair closure",
    )
    # Healthy jobs log these as they shut down, so they count only as part of an error.
    PEER_LOST = (
        "remote process exited or there was a network error",
        "ncclRemoteError",
        "Connection closed by remote peer",
        "NCCL communicator was aborted",
        "ailed to recv, got 0 bytes",
    )
    GLOO_SIZES = ("op.preamble.length <= op.nbytes. {sent:number} vs {expected:last}",)
    BARRIER = (
        "Rank {late:ranks} failed to pass monitoredBarrier in {ms:number} ms",
        "Ranks {late:ranks} failed to pass monitoredBarrier in {ms:number} ms",
    )
    NCCL_CONNECT = (
        "Connect to {address:address}<{port:number}> returned {code:number}({reason:reason})",
        "Connect to {address:address}<{port:number}> failed : {reason:reason}",
        "connect to {address:address}<{port:number}> returned {reason:reason}, exceeded error retry count",
        "connect to {address:address}<{port:number}> failed : {reason:reason}",
        "connect returned {reason:reason}, exceeded error retry count",
        "socketStartConnect: exceeded",
        "socketPollConnect: exceeded",
    )
    GLOO_CONNECT = (
        "timed out connecting: {call:word}: {reason:reason}, remote=[{address:address}]:{port:last}",
        "] connect [{address:address}]:{port:number}: {reason:reason}",
        "Connect timeout [{address:address}]:{port:last}",
        "Gloo connectFullMesh failed with",
    )
    STORE_CONNECT = (
        "The client socket has timed out after {after:word} while trying to connect to"
        " ({address:address}, {port:number})",
        "The client socket has failed to connect to any network address of ({address:address}, {port:number})",
        "Error: connect() timed out",
    )
    C10D_RENDEZVOUS = ("c10d_rendezvous_backend.py", "The connection to the C10d store has failed", "backend=c10d")
    STORE_SHORT = (
        "waiting for clients. {joined:number}/{size:number} clients joined",
        "Timed out initializing process group in … (world_size={size:number}, worker_count={joined:number},",
        "Timed out initializing process group in … (world_size={size:number}, num_workers_joined={joined:number},",
        "rendezvous.api.RendezvousTimeoutError",
    )
    AGENT_JOINING = (", in _assign_worker_ranks",)  # a frame of torchrun, as it waits for the other nodes
    STORE_TIMEOUT = ("Error: Socket Timeout", "Error: wait timeout after")
    UNRESOLVED = (
        "network addresses of ({address:address}, {port:number}) cannot be retrieved (gai error: -{code:number}",
    )
    NO_GPU = (
        "only supported with GPUs, no GPUs found",
        "No supported gpu backend found",
        "CUDAAccelerator` can not run on your system",
        "But your machine only has: []",
        "No CUDA GPUs are available",
        "no CUDA-capable device is detected",
        "Found no NVIDIA driver on your system",
        "The NVIDIA driver on your system is too old",
        "Torch not compiled with CUDA enabled",
        "Error 802: system not yet initialized",
    )
    MEMBER = ("MEMBER: {number:number}/{size:last}",)
    ONE_GPU = ("LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [{index:number}]",)
    SIZE = (
        "processes registered. Starting with {size:number} processes",
        "nranks {size:number} cudaDev",
        "nRanks {size:number} nNodes",
        "global_world_sizes=[{size:number},",  # torchrun
    )
    SETTING = (
        "world_size = {size:last}",
        "world_size : {size:last}",
        "world size : {size:last}",
        "WORLD_SIZE = {size:last}",
        "Num processes: {size:last}",  # accelerate
    )
    PEERS = ("Expected number of connected peer ranks is : {peers:last}", "connected peers is: {peers:last}")
    SENTRY = (
        "Retrying (Retry(total= … /api/{project:number}/envelope/",
        "Retrying (Retry(total= … /api/{project:number}/store/",
        "Max retries exceeded with url: /api/{project:number}/envelope/",
    )
    LIGHTNING = ("Initializing distributed: GLOBAL_RANK", "lightning/pytorch/", "pytorch_lightning/")
    # Once in a run, from its launcher or its first rank.
    START = (
        "Setting OMP_NUM_THREADS environment variable for each process",  # torchrun
        "(Re)Starting worker group",
        "WORLD INFO DICT:",  # DeepSpeed
        "The following values were not passed to `accelerate launch`",
        "Started a local Ray instance",
        "TPU available:",  # Lightning
        "distributed init (rank 0",  # fairseq, and the many scripts that descend from DETR's
    )
    COMMAND = ("torchrun -", "-m torch.distributed.", "accelerate launch ")  # as a script echoes it
    TRACKER_OPENED = ("wandb: Tracking run with wandb version",)
    TRACKER_CLOSED = ("wandb: Find logs at:",)  # as its process exits, after an error too
    FINISHED = (
        "`Trainer.fit` stopped:",
        "worker group successfully finished",
        "Process {pid:number} exits successfully",
        "'train_runtime':",  # Hugging Face's Trainer
        "Final validation metrics:",  # verl
    )
    DONE = ("Training complete", "Training finished")  # which a batch script may print whatever happened
    NOT_STARTED = (
        ".py: error: ",  # argparse
        "torchrun: error: ",
        ": error: argument ",
        ": error: unrecognized arguments",
        ": error: the following arguments are required",
        "Ambiguous value for argument '",  # Hydra
        "Could not override '",
        "Error parsing override '",
        "Cannot find primary config '",
        ": can't open file '",
        "{program:launcher}: No module named",
        "{program:launcher}: command not found",
        "{program:launcher}: error while loading shared libraries",
        "error: execve(): ",
        "srun: error: Unable to ",
    )
    COMPLAINT = (
        "ERROR",
        "error: ",
        "Error: ",
        "FATAL",
        "CRITICAL",
        ": command not found",
        "free(): ",
        "double free",
        "terminate called without an active exception",
    )

    # A launcher's report of the first process that failed. It stops the others afterwards.
    FIRST_EXIT = (
        "failed (exitcode: {code:number}) local_rank: {local:number} (pid: {pid:number})",  # torchrun
        "exits with return code = {code:last}",  # DeepSpeed, after the command of its last rank, whichever failed
        "Child process with PID {pid:number} terminated with code {code:number}.",  # Lightning
        "process {local:number} terminated with signal {signal:signal}",  # torch.multiprocessing
        "process {local:number} terminated with exit code {code:last}",
        "]' died with <Signals.{signal:signal}:",  # accelerate
        "noticed that process rank {who:number} with PID {pid:number} on node {host:host} exited on signal {sig:last}",
        "Process name: [[{job:number},{step:number}],{who:number}] Exit code: {code:last}",  # mpirun
    )
    # A report of any process that ended: torchrun's summary, and a shell.
    EXIT = (
        "rank : {who:number} (local_rank: {local:number}) exitcode : {code:number} (pid: {pid:last}",
        ": line {line:number}: {pid:number} {ending:ending}",
        "{start:start}Killed{end:end}",
        "{start:start}Terminated{end:end}",
        "{start:start}Aborted (core dumped)",
        "{start:start}Segmentation fault (core dumped)",
    )
    SUMMARY = ("Root Cause (first observed failure): [0]: time : {time:address} host : {host:host}",)  # torchrun
    SRUN_EXIT = (
        "srun: error: {host:host}: task {tasks:ranges}: {ending:ending}",
        "srun: error: {host:host}: tasks {tasks:ranges}: {ending:ending}",
    )
    STOPPING = ("srun: Terminating", "srun: Job step aborted", "srun: Force Terminated", "forcefully exiting via")
    # Lightning's and Ray's. The launcher may have sent it, for another rank's failure.
    SIGTERM = ("Received SIGTERM: 15", "*** SIGTERM received at time=")
    NODE_LAUNCHER = ("torch/distributed/run.py", "torch.distributed.run", "torch.distributed.elastic", "[launch.py:")
    RAY_WORKER = ("pid={pid:number}) world_rank={who:number},",)
    MERGED = ("[repeated {times:number}x across cluster]",)

    # A parent passes on the uncaught error of a rank: torch.multiprocessing, and Ray Train.
    RELAYED = (
        "-- Process {local:number} terminated with the following error",
        "[Rank {ranks:ranks} Error Snippet]",
        "due to worker errors: [Rank {who:number}]",
        "ray::{call:word}() (pid={pid:number},",
        "failed to import on the worker",
    )
    # What stands above a traceback after which the process goes on, and above one after which it does not.
    HARMLESS = ("Exception ignored in", "--- Logging error ---", "Exception in thread", "Error in atexit")
    FATAL = ("Error executing job with overrides",)  # Hydra, which leaves out the outer frames
    TRACEBACK = ("Traceback (most recent call last)",)
    FRAME = (
        'File "{file:path}", line {line:number}{end:end}',  # of a syntax error
        'File "{file:path}", line {line:number}, in {function:function}',
        "│ {file:script}:{line:number} in {function:function}",  # rich
    )
    ERROR = ("Error: {text:rest}", "Exception: {text:rest}")
    NAME = ("{name:exception}",)  # a line that starts as an exception's does, whatever its name
    CHAINED = ("During handling of the above exception, another", "The above exception was the direct cause of")
    # The C++ runtime ends the process, with no Python traceback.
    ABORT = (
        "Rank {member:number}] Process group watchdog thread terminated with exception: {text:rest}",
        "Rank {member:number}] NCCL watchdog thread terminated with exception: {text:rest}",
        "Rank {member:number}] Collective WorkNCCL({work:work}) raised the following async exception: {text:rest}",
        "what(): {text:rest}",
    )
    NCCL_REASON = ("Last error: {text:rest}",)
    GUARDED = ("Full report: ddp-guard explain {folder:rest}",)
    FAILURE = ()  # any message of the table of failure kinds


class Format(Struct, frozen=True):
    """One wording, and what it stands for."""

    kind: Message
    template: Template
    failure: FailureKind | None = None

    @property
    def clue(self) -> Template:
        """What must be in a text for this to be worth a search. A bare name counts only below a frame."""
        return _FRAME if self.kind == Message.NAME else self.template


_FRAME = Template(Message.FRAME.value[0])
FORMATS = (
    *(Format(kind, Template(text)) for kind in Message for text in kind.value),
    *(Format(Message.FAILURE, Template(text), failure) for failure in KINDS for text in failure.messages),
)
