"""The stack of a rank that has been stopped."""

import os
import signal
import threading

from lightning_ddp_guard.monitor.node import LocalRank
from lightning_ddp_guard.monitor.node.dumps import dumping_to, read_dump, request_dump
from tests.harness import run_ranks


def freeze(memory):
    for _ in range(4):  # any of these could take a signal that is sent to the process
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    memory.main.thread, memory.main.native_thread = threading.get_ident(), threading.get_native_id()
    with dumping_to(memory):
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0)


def lines_at_which_children_froze(count):
    lines = []
    for _ in range(count):
        rank = LocalRank.private(0)
        if (pid := os.fork()) == 0:
            freeze(rank.memory)
        os.waitpid(pid, os.WUNTRACED)
        request_dump(rank._replace(pid=pid))
        os.waitpid(pid, 0)
        lines += [(function, line) for _, line, function in read_dump(rank.memory)[1][-1:]]
    return lines


def test_a_frozen_rank_dumps_its_stack_before_it_runs_another_line():
    stop_line = freeze.__code__.co_firstlineno + 5
    assert run_ranks(lines_at_which_children_froze, 30, ranks=1).values == [[("freeze", stop_line)] * 30]
