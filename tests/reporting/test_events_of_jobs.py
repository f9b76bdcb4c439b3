"""Each event of a job on real ranks reaches each outlet once."""

import logging
import os
import signal
import time
import warnings
from pathlib import Path

import pytest

from lightning_ddp_guard import GuardedDDP, GuardWarning, ValSyncCheck
from lightning_ddp_guard.monitor.shutdown import stacks
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


def log_to_a_file():
    logging.basicConfig(filename="own.log", format="RECORD %(name)s %(levelname)s %(message)s", force=True)


def levels(folder):
    records = [line.split() for line in (folder / "own.log").read_text().splitlines() if line.startswith("RECORD")]
    return [level for _, name, level, *_ in records if name in ("lightning_ddp_guard", "py.warnings")]


def kinds(outcome):
    return [event["event"] for event in outcome.events]


def own_key(module, batch, index):
    module.log(f"only_on_{module.global_rank}", 1.0, sync_dist=True)


def stalls_and_raises(module, batch, index):
    if (module.global_rank, module.current_epoch, index) == (1, 1, 0):
        time.sleep(6)
    if (module.global_rank, module.current_epoch, index) == (0, 2, 1):
        raise ValueError("a corrupt sample")


def troubled():
    warnings.simplefilter("ignore")
    log_to_a_file()
    # With a disk for each node, only the store can keep the nodes from announcing the same event.
    strategy = GuardedDDP(warn_after=2.5, report_dir=f"reports{os.environ['NODE_RANK'].strip('0')}")
    run = trainer(strategy=strategy, callbacks=[ValSyncCheck()], max_epochs=3, num_sanity_val_steps=0)
    run.fit(Scripted(validation_step=own_key, training_step=stalls_and_raises), loader(), loader())


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (3, 3)])
def test_a_finding_a_stall_and_an_incident_reach_the_owner_once(ranks, nodes, tmp_path):
    outcome = run_ranks(troubled, ranks=ranks, nodes=nodes, folder=tmp_path)
    written = "".join(path.read_text() for path in tmp_path.glob("reports*/*/events.jsonl"))
    names = sorted(line.split('"')[3] for line in written.splitlines())
    assert names == ["finding", "incident", "stall", "stall-cleared"], outcome.output
    assert levels(tmp_path) == ["WARNING"] * 3 + ["ERROR"]
    assert outcome.output.count("[ddp-guard:keys-differ]") == 1
    assert outcome.output.count("\nddp-guard: rank 0 raised") == nodes


def is_killed(module, batch, index):
    if (module.global_rank, index) == (0, 1):
        os.kill(os.getpid(), signal.SIGKILL)


def loses_rank_zero():
    log_to_a_file()
    trainer().validate(Scripted(validation_step=is_killed), loader())


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (3, 3), (4, 2)])
def test_the_death_of_rank_0_is_announced_once(ranks, nodes, tmp_path):
    outcome = run_ranks(loses_rank_zero, ranks=ranks, nodes=nodes, folder=tmp_path)
    assert [(event["event"], event["ranks"]) for event in outcome.events] == [("incident", [0])], outcome.output
    assert levels(tmp_path) == ["ERROR"]


def raises(module, batch, index):
    if module.global_rank == 1:
        raise ValueError("a corrupt sample")


def loses_the_reporter():
    log_to_a_file()
    stacks.with_silent_stacks = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # it has won, and has said nothing
    trainer().validate(Scripted(validation_step=raises), loader())


def test_the_rank_that_stands_in_for_a_dead_reporter_announces_the_incident(tmp_path):
    outcome = run_ranks(loses_the_reporter, ranks=3, folder=tmp_path)
    assert outcome.codes[0] == -signal.SIGKILL
    assert [(event["event"], event["ranks"]) for event in outcome.events] == [("incident", [1])], outcome.output
    assert levels(tmp_path) == ["ERROR"]
    assert outcome.output.count("\nddp-guard: rank 1 raised") == 1


def logs_to_the_terminal():
    logging.basicConfig(force=True)
    warnings.simplefilter("error", GuardWarning)
    with pytest.raises(GuardWarning):
        trainer(strategy="auto", callbacks=[ValSyncCheck()]).validate(
            Scripted(), loader(5, batch_size=2, drop_last=True)
        )


def test_on_one_device_a_finding_that_is_an_error_and_is_logged_to_the_terminal_is_there_once():
    outcome = run_ranks(logs_to_the_terminal, ranks=1)
    assert outcome.values == [None]
    assert [event["code"] for event in outcome.events] == ["dropped-samples"]
    assert outcome.output.count("[ddp-guard:dropped-samples]") == 1
    assert "WARNING:lightning_ddp_guard:[ddp-guard:dropped-samples]" in outcome.output


def unguarded(captures_warnings):
    warnings.simplefilter("default")
    log_to_a_file()
    logging.captureWarnings(captures_warnings)
    warnings.filterwarnings("ignore", module="(?!lightning_ddp_guard)")
    run = trainer(strategy="ddp", callbacks=[ValSyncCheck()])
    run.validate(Scripted(), loader(5), verbose=False)


@pytest.mark.parametrize("captures_warnings", [False, True])
def test_a_finding_needs_no_guard_and_python_shows_no_second_copy(captures_warnings, tmp_path):
    outcome = run_ranks(unguarded, captures_warnings, folder=tmp_path)
    assert outcome.values == [None, None]
    assert [event["code"] for event in outcome.events] == ["duplicate-samples"]
    assert levels(tmp_path) == ["WARNING"]
    assert outcome.output.count("[ddp-guard:duplicate-samples]") == 1


def starts_late():
    while os.environ["RANK"] == "1" and not any(Path("reports").glob("*/events.jsonl")):
        time.sleep(0.05)
    run = trainer(strategy=GuardedDDP(warn_after=3), callbacks=[ValSyncCheck()])
    run.validate(Scripted(validation_step=own_key), loader(), verbose=False)


def test_the_events_of_the_start_up_are_in_the_folder_of_the_run():
    outcome = run_ranks(starts_late)
    assert outcome.values == [None, None]
    assert kinds(outcome) == ["stall", "stall-cleared", "finding"]
    assert len({event["run"] for event in outcome.events}) == 1
