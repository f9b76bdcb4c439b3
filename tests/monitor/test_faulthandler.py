"""The guard borrows faulthandler, and leaves whatever the user does with it meanwhile."""

import faulthandler
import signal
from pathlib import Path

import pytest
import torch.distributed as dist

from lightning_ddp_guard import guard
from lightning_ddp_guard.monitor.node.dumps import free_signals
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


def enables_in_a_hook():
    trainer().fit(Scripted(setup=lambda _: faulthandler.enable()), loader(), loader())
    return faulthandler.is_enabled()


def test_a_faulthandler_that_a_hook_enabled_stays_on():
    assert run_ranks(enables_in_a_hook).values == [True, True]


def enables_and_crashes(asks_first):
    with open("crash", "w") as file:
        with guard():
            if not (asks_first and faulthandler.is_enabled()):
                faulthandler.enable(file)
        signal.raise_signal(signal.SIGSEGV)


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_later_crash_is_written_to_the_users_own_file(asks_first, tmp_path):
    run_ranks(enables_and_crashes, asks_first, ranks=1, folder=tmp_path)
    assert "in enables_and_crashes" in (tmp_path / "crash").read_text()


def registers():
    dist.init_process_group("gloo")
    path = Path(f"stacks{dist.get_rank()}")
    with path.open("w") as file:
        with guard():
            for number in (signal.SIGURG, signal.SIGTERM):
                faulthandler.register(number, file, all_threads=False)
        for number in (signal.SIGURG, signal.SIGTERM):
            signal.raise_signal(number)
    return path.read_text().count("in registers")


def test_a_dump_that_the_user_registered_on_one_of_the_guards_signals_stays():
    assert run_ranks(registers).values == [2, 2]


def handles():
    heard = []
    with guard():
        signal.signal(signal.SIGURG, lambda number, _: heard.append(number))
    signal.raise_signal(signal.SIGURG)
    return heard


def test_a_handler_that_the_user_installed_on_one_of_the_guards_signals_stays():
    assert run_ranks(handles, ranks=1).values == [[signal.SIGURG]]


def leaves_it_alone():
    dist.init_process_group("gloo")
    before = free_signals()
    with guard():
        taken = before - free_signals()
    return {signal.SIGSEGV, signal.SIGURG, signal.SIGTERM} <= taken, free_signals() == before, faulthandler.is_enabled()


def test_the_guards_own_handlers_go():
    assert run_ranks(leaves_it_alone).values == [(True, True, False)] * 2
