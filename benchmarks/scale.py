"""The real rendezvous, gate, relay, watchdog and diagnosis at hundreds of ranks, on a real TCPStore.

A node is a process and a rank is a thread; a counter stands in for the backend, and there is no exit timer. The ranks
pass some gates, rest, and then one of them gathers a tensor of another size. The run moves to a network namespace of
its own where it can: there the loopback counters hold the store's traffic alone, and no DNS look-up can stall.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.distributed import TCPStore

from lightning_ddp_guard import GuardError
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor.guard import Config, ExitTimer, Guard
from lightning_ddp_guard.monitor.node.joining import join

PER_NODE, GATES, REST_S = 8, 40, 2.0
PATIENCE = timedelta(minutes=3)
_context = multiprocessing.get_context("fork")


@dataclass
class Result:
    ranks: int
    gate_ms: float
    plain_gate_ms: float
    plain_packets_per_gate: float
    packets_per_gate: float
    resting_packets_per_s: float
    verdict_s: float
    verdict_kb: float
    culprits: list[int]
    message_lines: int
    raised: int


def _loopback() -> tuple[int, int]:
    counters = psutil.net_io_counters(pernic=True, nowrap=False)["lo"]
    return counters.packets_sent, counters.bytes_sent


def _plain_gates(port: int, rank: int, ranks: int) -> tuple[float, float]:
    """For comparison: every rank meets on the store itself. Returns the milliseconds and packets of a gate."""
    store, times, packets = TCPStore("127.0.0.1", port, timeout=PATIENCE), [], []
    for number in range(GATES // 4 + 1):
        start = time.perf_counter()
        if store.add(f"plain/{number}", 1) == ranks:
            store.set(f"plain/{number}/open", "")
        store.get(f"plain/{number}/open")
        times.append(time.perf_counter() - start)
        packets.append(_loopback()[0] if rank == 0 else 0)
    return statistics.median(times[1:]) * 1000, (packets[-2] - packets[0]) / (len(packets) - 2)


def _rank(rank: int, ranks: int, store: TCPStore, folder: Path, raised: Any) -> None:
    notes: dict[str, Any] = {"plain": _plain_gates(store.port, rank, ranks)}
    count = [0]
    node = join(store, rank, ranks, PATIENCE.total_seconds())
    guard = Guard(node, lambda: count[0], Config(Settings(), 1800, str(folder)))
    guard.enter("validation")

    def enqueue() -> None:
        count[0] += 1

    def gather(size: int = 4) -> float:
        start, arguments = time.perf_counter(), Arguments(torch.float32, size * ranks, shape=torch.Size([size]))
        guard.collective("all_gather", arguments, sys._getframe(), True, enqueue)
        return time.perf_counter() - start

    try:
        gather(), gather()
        count_traffic = _loopback if rank == 0 else lambda: (0, 0)
        before = count_traffic()
        notes["gate"] = statistics.median(gather() for _ in range(GATES)) * 1000
        after = count_traffic()
        for _ in range(int(REST_S * 4)):  # as in a pass that makes no collective
            time.sleep(0.25)
            guard.move("validation")
        notes["packets"] = (after[0] - before[0]) / GATES, (count_traffic()[0] - after[0]) / REST_S
        gather()
        notes["fault"] = time.time(), count_traffic()[1]
        if rank == 0:
            (folder / "notes.json").write_text(json.dumps(notes))
        gather(5 if rank == ranks * 2 // 3 else 4)
    except GuardError as error:
        with raised.get_lock():
            raised.value += 1
        guard.close(error)


def _node(node: int, ranks: int, port: int, folder: Path, raised: Any) -> None:
    os.dup2(os.open(folder / f"{node}.log", os.O_WRONLY | os.O_CREAT), 2)
    sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
    socket.gethostname = lambda: f"node{node}"
    ExitTimer.arm = lambda _: None  # a process has one, so ranks that are threads would keep replacing each other's
    store = TCPStore("127.0.0.1", port, timeout=PATIENCE)
    threads = [
        threading.Thread(target=_rank, args=(rank, ranks, store, folder, raised))
        for rank in range(node * PER_NODE, (node + 1) * PER_NODE)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _serve(port: Any) -> None:
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # it warns of every client that has no DNS name
    port.put(server.port)
    time.sleep(3600)


def simulate(ranks: int) -> Result:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ports, raised = _context.SimpleQueue(), _context.Value("i", 0)
    server = _context.Process(target=_serve, args=(ports,))
    server.start()
    port, nodes = ports.get(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            for node in range(ranks // PER_NODE):
                nodes.append(_context.Process(target=_node, args=(node, ranks, port, folder, raised)))
                nodes[-1].start()
            deadline = time.monotonic() + PATIENCE.total_seconds()
            for process in nodes:
                process.join(max(0.0, deadline - time.monotonic()))
        finally:
            for process in [*nodes, server]:
                process.kill()
                process.join()
        notes, (report,) = json.loads((folder / "notes.json").read_text()), folder.glob("*/incident.json")
        return Result(
            ranks,
            notes["gate"],
            *notes["plain"],
            *notes["packets"],
            report.stat().st_mtime - notes["fault"][0],
            (_loopback()[1] - notes["fault"][1]) / 1000,
            json.loads(report.read_text())["culprits"],
            len(re.findall(r"^(?:ddp-guard|  |$)", (folder / "0.log").read_text().strip(), re.MULTILINE)),
            raised.value,
        )


def _move_to_a_namespace() -> None:
    isolate = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if "ISOLATED" not in os.environ and shutil.which("unshare") and subprocess.call([*isolate, "true"]) == 0:
        command = [*isolate, sys.executable, "-m", "benchmarks.scale", *sys.argv[1:]]
        os.execvpe("unshare", command, {**os.environ, "ISOLATED": "1"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ranks", nargs="*", type=int, default=[16, 128, 256, 512], help=f"multiples of {PER_NODE}, from 16"
    )
    args = parser.parse_args()
    _move_to_a_namespace()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the nodes are reaped
    columns = "Ranks|Packets a gate|Plain|Gate, ms|Plain|Packets a second at rest|Verdict, s|Verdict, kB|Lines"
    print(f"| {columns.replace('|', ' | ')} |\n" + "|---" * 9 + "|")
    for ranks in args.ranks:
        r = simulate(ranks)
        if r.culprits != [ranks * 2 // 3] or r.raised != ranks:
            sys.exit(f"wrong verdict: {r}")
        print(
            f"| {ranks} | {r.packets_per_gate:.0f} | {r.plain_packets_per_gate:.0f} "
            f"| {r.gate_ms:.1f} | {r.plain_gate_ms:.1f} "
            f"| {r.resting_packets_per_s:.0f} | {r.verdict_s:.2f} | {r.verdict_kb:.0f} | {r.message_lines} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
