"""Whole logs of jobs in which one rank fails, as each launcher prints them, with random noise and consequences."""

from tests.log_analysis.failures import LISTEN, OOM, last_error
from tests.log_analysis.samples import GLOO_CLOSED, raised, started, watchdog

NOISE = (
    "WARNING: CUDA out of memory, retrying with a smaller batch\n",
    "[W311 04:00:02.1 CUDACachingAllocator.cpp:3933] memory allocation failed with OOM on device 0\n",
    "gpu07:411:502 [0] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_open_device failed\n",
    "gpu07:411:502 [0] net_ib.cc:115 NCCL WARN NET/IB : mlx5_0:1 Got async event : client reregistration\n",
    "gpu07:411:502 [0] socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer gpu08<50211>\n",
    "NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34) after sleep for 100 msec\n",
    "[W socket.cpp:464] [c10d] The server socket has failed to bind to ? (errno: 98 - Address already in use).\n"
    f"[E socket.cpp:500] [c10d] {LISTEN}\n",
    "cache.py:12: UserWarning: could not write the cache: [Errno 28] No space left on device\n",
    "Exception ignored in: <function _MultiProcessingDataLoaderIter.__del__ at 0x7f01>\n"
    'Traceback (most recent call last):\n  File "/opt/env/site-packages/dataloader.py", line 9, in __del__\n'
    "    self._shutdown_workers()\nAssertionError: can only test a child process\n",
    "UserWarning: This DataLoader will create 16 worker processes in total. Our suggested max number is 2\n",
)


def traceback(error, function="forward"):
    """As Python prints it with no label of torch's."""
    lines = ["Traceback (most recent call last):", f'  File "/home/ada/birds/model.py", line 41, in {function}']
    return "\n".join([*lines, "    step(batch)", error, ""])


def uncaught(error):
    """The same from the top of the script."""
    return traceback(error).replace("\n", '\n  File "/home/ada/birds/train.py", line 88, in <module>\n    main()\n', 1)


def labelled(label, text):
    return "".join(f"{label}{line}\n" for line in text.splitlines())


def steps(start, count):
    return (
        "".join(f"\rEpoch 3: 4%|# | {n}/900 [00:{n % 60:02}<09:00, 1.5it/s]" for n in range(start, start + count))
        + "\n"
    )


def chatter(lines):
    """Output that shows neither progress nor trouble."""
    return "".join(f"wrote shard {n}\n" for n in range(lines))


def caught(start):
    """An error that the script logs, and survives."""
    return "ERROR:root:skipping a batch\n" + traceback(OOM) + steps(start, 25)


def entry(rank, local, status):
    return f"  rank      : {rank} (local_rank: {local})\n  exitcode  : {status} (pid: {500 + rank})\n"


def torchrun(rank, status, others=(), local=None, host="gpu07"):
    local = rank if local is None else local
    return (
        "".join(f"W0311 04:11:00.1 400 api.py:897] Sending process {500 + n} closing signal SIGTERM\n" for n in others)
        + f"E0311 04:11:01.1 400 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: {status}) "
        f"local_rank: {local} (pid: {500 + rank}) of binary: /opt/env/bin/python\n"
        'Traceback (most recent call last):\n  File "/opt/env/site-packages/torch/distributed/run.py", line 9, in run\n'
        "    elastic_launch(\ntorch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=======\n"
        + "".join(entry(other, other, -15) for other in others)
        + f"Root Cause (first observed failure):\n[0]:\n  time      : 2026-03-11_04:11:00\n  host      : {host}\n"
        + entry(rank, local, status)
    )


def srun(rank, status, others=()):
    ending = {-9: "Killed", -11: "Segmentation fault (core dumped)"}.get(status, f"Exited with exit code {status}")
    return (
        f"srun: error: gpu07: task {rank}: {ending}\nsrun: Terminating StepId=88.0\n"
        "slurmstepd: error: *** STEP 88.0 ON gpu07 CANCELLED AT 2026-03-11T04:11:00 ***\n"
        + "".join(f"srun: error: gpu07: task {other}: Killed\n" for other in others)
    )


def deepspeed(rank, status, others=()):
    head = "[2026-03-11 04:11:00,118] [INFO] [launch.py:319:sigkill_handler]"
    kills = "".join(f"{head} Killing subprocess {500 + n}\n" for n in sorted([rank, *others]))
    return f"{kills}{head} ['python', '-u', 'train.py', '--local_rank=7'] exits with return code = {status}\n"


def accelerate(rank, status, others=()):
    ending = {-9: "died with <Signals.SIGKILL: 9>.", -11: "died with <Signals.SIGSEGV: 11>."}
    command = "subprocess.CalledProcessError: Command '['/opt/env/bin/python', 'train.py']'"
    return traceback(f"{command} {ending.get(status, f'returned non-zero exit status {status}.')}")


def lightning(rank, status, others=()):
    return f"[rank: {rank}] Child process with PID 500 terminated with code {status}. Forcefully terminating all\n"


def spawn(rank, status, others=()):
    how = {-9: "signal SIGKILL", -11: "signal SIGSEGV"}.get(status, f"exit code {status}")
    return traceback(f"torch.multiprocessing.spawn.ProcessExitedException: process {rank} terminated with {how}")


LAUNCHERS = (torchrun, srun, deepspeed, accelerate, lightning, spawn)
# What each puts before a rank's lines.
PREFIXES = (
    "",
    "{rank}: ",
    "[default{rank}]:",
    "gpu07: ",
    "[1,{rank}]<stderr>:",
    "\x1b[36m(RayTrainWorker pid=5{rank:02}, ip=192.0.2.7)\x1b[0m ",
    "2026-03-11T04:10:52.118Z ",
)


def consequence(chance, rank):
    """What a rank prints when another has failed."""
    return chance.choice(
        [
            watchdog(rank, sizes=(6_553_600, 6_553_600)),
            watchdog(rank) + raised(rank, "RuntimeError: CUDA error: unspecified launch failure"),
            raised(rank, GLOO_CLOSED),
            raised(rank, last_error("socketProgress: Connection closed by remote peer gpu08<50211>")),
            raised(rank, "torch.distributed.DistBackendError: NCCL communicator was aborted on rank 0."),
            raised(rank, "RuntimeError: DataLoader worker (pid 411) is killed by signal: Terminated."),
            f"[rank: {rank}] Received SIGTERM: 15\n",
            "",
        ]
    )


def failed_job(chance, error):
    """The rank that raised ``error``, and the job's logs: one for all ranks or one for each, in any order."""
    size, prefix = chance.choice([2, 3, 8, 12]), chance.choice(PREFIXES)
    culprit = chance.randrange(size)
    others = [rank for rank in range(size) if rank != culprit]
    parts = [labelled(prefix.format(rank=rank), consequence(chance, rank)) for rank in others]
    parts.append(labelled(prefix.format(rank=culprit), labelled(f"[rank{culprit}]: ", traceback(error))))
    chance.shuffle(parts)
    start = started(size) + "".join(chance.sample(NOISE, 3)) + chance.choice([caught(1), steps(1, 3)])
    end = chance.choice(LAUNCHERS)(culprit, 1, others)
    if chance.random() < 0.3:
        return culprit, [start, *parts, end]
    return culprit, [start + "".join(parts) + end]
