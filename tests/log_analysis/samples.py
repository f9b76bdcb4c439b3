"""Logs made up for the tests, in the formats of each library's source, and the ways in which people save them."""

import io
import json
import textwrap

from rich.console import Console

from lightning_ddp_guard.log_analysis import explain_logs, read_log


def explained(*logs, block=2**18):
    def blocks(log):
        return (log[at : at + block] for at in range(0, len(log), block))

    return explain_logs([read_log(f"node{n}.log", blocks(log)) for n, log in enumerate(logs)])


def verdicts(*logs, block=2**18):
    return explained(*logs, block=block).verdicts


def found(*logs):
    """The cause and the suspects of each verdict."""
    return [(verdict.cause or verdict.kind, verdict.suspects) for verdict in verdicts(*logs)]


def summaries(*logs):
    return [verdict.summary for verdict in verdicts(*logs)]


def started(size, ranks=None):
    ranks = range(size) if ranks is None else ranks
    return "".join(f"Initializing distributed: GLOBAL_RANK: {rank}, MEMBER: {rank + 1}/{size}\n" for rank in ranks)


def watchdog(rank, op="ALLREDUCE", seq=9120, sizes=(1, 1), ms=600000, member=None, group=0):
    """What a rank prints at a timeout, with the copy that the C++ runtime adds as it aborts."""
    member = rank if member is None else member
    head = f"[rank{rank}]:[E311 04:10:52.118204416 ProcessGroupNCCL.cpp:685]"
    in_group = f"[PG ID {group} PG GUID {group}({'undefined' if group else 'default_pg'}) Rank {member}]"
    report = (
        f"[Rank {member}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, "
        f"NumelIn={sizes[0]}, NumelOut={sizes[1]}, Timeout(ms)={ms}) ran for {ms + 41} milliseconds before timing out."
    )
    return (
        f"{head} {report}\n"
        f"{head} {in_group}  failure detected by watchdog at work sequence id: {seq} PG status: "
        f"last enqueued work: {seq}, last completed work: {seq - 1}\n"
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  {in_group} Process group watchdog thread terminated with exception: {report}\n"
    )


def told(rank, entered, finished):
    return (
        f"[rank{rank}]:[E311 04:10:53.001 ProcessGroupNCCL.cpp:1870] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        "Received a dump signal due to a collective timeout from  rank 1 and we will try our best to dump the debug "
        f"info. Last enqueued NCCL work: {entered}, last completed NCCL work: {finished}.This is most likely ...\n"
    )


def raised(rank, error, function="all_reduce"):
    lines = [
        "Traceback (most recent call last):",
        '  File "/home/ada/birds/train.py", line 88, in <module>',
        "    main()",
        '  File "/home/ada/birds/model.py", line 41, in validation_step',
        "    step(batch)",
        f'  File "/opt/env/site-packages/torch/distributed/distributed_c10d.py", line 2810, in {function}',
        "    work.wait()",
        error,
    ]
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


FINISHED = "`Trainer.fit` stopped: `max_epochs=4` reached.\n"
_GLOO = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/"
GLOO_TIMEOUT = f"{_GLOO}unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete"
GLOO_CLOSED = f"{_GLOO}pair.cc:534] Connection closed by peer [192.0.2.7]:20110"
NO_ROUTE = (
    "gpu07:4411:4502 [1] misc/socket.cc:533 NCCL WARN socketPollConnect: Connect to 192.0.2.14<41873> returned "
    "113(No route to host) errno 115(Operation now in progress)\n"
)
SENTRY = (
    "Retrying (Retry(total=2, connect=None, read=None, redirect=None, status=None)) after connection broken by "
    "'NewConnectionError('<urllib3.connection.HTTPSConnection object at 0x7f01>: Failed to establish a new "
    "connection: [Errno 101] Network is unreachable')': /api/5288891/envelope/\n"
)
STALL = started(12) + "".join(watchdog(rank, "ALLGATHER", sizes=(1, 12)) for rank in range(12) if rank != 10)


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def folded(width):
    """As a terminal does it, in the middle of a word."""
    return each_line(lambda line: "\n".join(line[at : at + width] for at in range(0, len(line), width)))


def through_rich(log):
    """As rich's log handler lays it out, with its right-hand column."""
    from logging import WARNING, LogRecord

    from rich.logging import RichHandler

    console = Console(file=io.StringIO(), width=110, force_terminal=True, legacy_windows=False)
    handler = RichHandler(console=console)
    for line in log.splitlines():
        handler.emit(LogRecord("job", WARNING, "/opt/env/pool.py", 812, line, (), None))
    return console.file.getvalue()


SAVED = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "no last line feed": str.rstrip,
    "double spaced": lambda log: log.replace("\n", "\n\n"),
    "iso time": each_line(lambda line: f"2026-03-11T04:10:52.118Z {line}"),
    "bracketed time": each_line(lambda line: f"[2026-03-11 04:10:52,118] {line}"),
    "kubernetes": each_line(lambda line: f"2026-03-11T04:10:52.118204416+01:00 stderr F {line}"),
    "syslog": each_line(lambda line: f"Mar 11 04:10:52 gpu07 python[4411]: {line}"),
    "srun label": each_line(lambda line: f" 0: {line}"),
    "torchrun tee": each_line(lambda line: f"[default0]:{line}"),
    "ray": each_line(lambda line: f"\x1b[36m(RayTrainWorker pid=4411, ip=192.0.2.7)\x1b[0m {line}"),
    "kubectl": each_line(lambda line: f"[pod/trainer-0/pytorch] 2026-03-11T04:10:52.118204416Z {line}"),
    "docker json": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}).replace("<", "\\u003c")),
    "json, spaces and cr": lambda log: SAVED["docker json"](log).replace("\n", "  \r"),
    "one json record": lambda log: "[pod/a/b] " + json.dumps({"severity": "ERROR", "textPayload": log}),
    "compose": each_line(lambda line: f"trainer-1  | {line}"),
    "colour": each_line(lambda line: " ".join(f"\x1b[1;31m{word}\x1b[0m" for word in line.split(" "))),
    "colour without its escape": each_line(lambda line: f"[31m{line.replace('=', '=[1m')}[0m"),
    "after a progress bar": each_line(lambda line: f"\rEpoch 3:  50%|█████     | 5/10 [00:01<00:01]{line}"),
    "word wrapped": each_line(lambda line: textwrap.fill(line, 72, subsequent_indent=" " * 14)),
    "folded": folded(80),
    "folded, then stamped": lambda log: each_line(lambda line: f"04:10:52 {line}")(folded(67)(log)),
    "rich": through_rich,
}
