"""GuardedDDP(offline=...) on real ranks, in a network namespace with no route out."""

import os
import pickle
import re
import struct
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from click.testing import CliRunner
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader, Dataset

from lightning_ddp_guard import GuardedDDP, go_offline
from lightning_ddp_guard.cli import app
from lightning_ddp_guard.offline.switches.services import WANDB_SERVER
from tests.harness import guard_lines, run_ranks, trainer
from tests.offline.island import ROOT, Attempts, open_island
from tests.offline.sentry_server import Server, events, messages

DSN = "https://key@sentry.example.test/1"
DEFAULT_REPORT_DIR = {"DDP_GUARD_REPORT_DIR": ""}


@pytest.fixture(scope="module")
def island():
    with open_island() as opened:
        yield opened


def need_wandb():
    pytest.importorskip("wandb")


def capture(message):
    import sentry_sdk

    client = sentry_sdk.Client(DSN, default_integrations=False)
    client.capture_event({"message": message})
    client.flush(30)


class Numbers(Dataset):
    def __init__(self, noisy=False):
        self.noisy = noisy

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.noisy:
            capture(f"sample {index}")
        return torch.tensor([float(index)])


class Model(LightningModule):
    def __init__(self, on_step=None):
        super().__init__()
        self.layer, self.on_step, self.started = torch.nn.Linear(1, 1), on_step, None

    def training_step(self, batch, index):
        self.started = self.started or time.monotonic()
        if self.on_step:
            self.on_step(self, index)
        self.log("ten_steps", 10.0 * (index + 1))
        return self.layer(batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def noisy_fit(**options):
    strategy = GuardedDDP(**options)
    capture("before the Trainer")
    model = Model(lambda module, index: capture(f"rank {module.global_rank} step {index}"))
    fitter = trainer(strategy=strategy, default_root_dir="root")
    capture("Trainer built")
    fitter.fit(model, DataLoader(Numbers(noisy=True), num_workers=1))
    return os.environ.get("WANDB_MODE")


FIT_EVENTS = [f"rank {rank} step {step}" for rank in (0, 1) for step in (0, 1)] + [f"sample {n}" for n in range(4)]


@pytest.mark.slow
def test_every_event_of_every_rank_and_worker_is_spooled(island, tmp_path):
    env = {"DDP_GUARD_OFFLINE": "1", **DEFAULT_REPORT_DIR}
    outcome, attempts = island.call(run_ranks, noisy_fit, folder=tmp_path, env=env)
    assert (outcome.values, attempts) == (["offline"] * 2, Attempts())
    assert messages(tmp_path / "ddp_guard/telemetry") == ["before the Trainer"] * 2
    assert messages(tmp_path / "root/ddp_guard/telemetry") == ["Trainer built"] * 2 + FIT_EVENTS
    assert [output.count("offline mode") for output in outcome.outputs] == [1, 0]
    assert re.findall("telemetry send (.*)", outcome.output) == [f"{tmp_path}/root/ddp_guard/telemetry"]


@pytest.mark.parametrize("env", [{}, {"DDP_GUARD_OFFLINE": "1", "DDP_GUARD_DISABLE": "1"}], ids=["default", "disabled"])
def test_otherwise_nothing_is_switched(island, tmp_path, env):
    outcome, attempts = island.call(run_ranks, noisy_fit, ranks=1, folder=tmp_path, env=env)
    assert outcome.values == [None]
    assert set(attempts.names) == {"sentry.example.test"}
    assert (outcome.reports, guard_lines(outcome.output)) == ([], [])


def capture_under_three_trainers():
    trainer(strategy=GuardedDDP(offline=True, report_dir="first"))
    capture("one")
    trainer(strategy=GuardedDDP(), default_root_dir="second")
    capture("two")
    go_offline(report_dir="mine")
    trainer(strategy=GuardedDDP(offline=True), default_root_dir="third")
    capture("three")


def test_the_spool_follows_each_trainer_until_the_user_picks_a_folder(island, tmp_path):
    outcome, _ = island.call(run_ranks, capture_under_three_trainers, ranks=1, folder=tmp_path, env=DEFAULT_REPORT_DIR)
    assert outcome.values == [None]
    spools = ("first/telemetry", "second/ddp_guard/telemetry", "mine/telemetry")
    assert [messages(tmp_path / spool) for spool in spools] == [["one"], ["two"], ["three"]]
    assert "3 events" in CliRunner().invoke(app, ["telemetry", "list", str(tmp_path / "first")]).output


def unpickle_and_capture(pickled):
    pickle.loads(pickled)
    capture("unpickled")


def pickle_a_strategy():
    return pickle.dumps(GuardedDDP(offline=True, report_dir="chosen"))


@pytest.mark.slow
def test_a_pickled_strategy_takes_the_mode_to_an_unrelated_process(island, tmp_path):
    (pickled,) = island.call(run_ranks, pickle_a_strategy, ranks=1)[0].values
    outcome, attempts = island.call(run_ranks, unpickle_and_capture, pickled, ranks=1, folder=tmp_path)
    assert (outcome.values, attempts) == ([None], Attempts())
    assert messages(tmp_path / "chosen/telemetry") == ["unpickled"]


def fit_where_rank_zero_alone_has_a_server():
    with Server() as server:
        os.environ["WANDB_BASE_URL"] = server.url if os.environ["RANK"] == "0" else "http://127.0.0.1:1"
        fitter = trainer(strategy=GuardedDDP(offline="auto"))
        fitter.fit(Model(), DataLoader(Numbers()))
    return os.environ.get("WANDB_MODE"), fitter.global_step


def test_ranks_may_reach_different_verdicts(island):
    outcome, attempts = island.call(run_ranks, fit_where_rank_zero_alone_has_a_server)
    assert (outcome.values, attempts) == ([(None, 2), ("offline", 2)], Attempts())
    assert outcome.reports == []


class Mismatched(Model):
    def on_train_epoch_end(self):
        if self.global_rank == 0:
            torch.distributed.all_reduce(torch.ones(3))
        else:
            torch.distributed.barrier()


def mismatch_under_sentry():
    import sentry_sdk

    sentry_sdk.init(DSN, auto_enabling_integrations=False)
    try:
        trainer(strategy=GuardedDDP(offline=True)).fit(Mismatched(), DataLoader(Numbers()))
    except Exception:
        sys.excepthook(*sys.exc_info())  # as at the end of a script
        raise


def test_an_incident_is_one_event_for_the_job(island, tmp_path):
    outcome, attempts = island.call(run_ranks, mismatch_under_sentry, ranks=3, folder=tmp_path)
    assert set(outcome.errors.values()) == {"GuardError"}, outcome.output
    (event,) = events(tmp_path / "reports/telemetry")
    assert event["message"] == outcome.incident["summary"]
    assert event["fingerprint"] == ["ddp-guard", "mismatch", f"test_offline.py:{outcome.incident['location']['line']}"]
    assert attempts == Attempts()


def fit_with_wandb(case):
    """Returns the seconds from building the logger to the first batch."""
    from lightning.pytorch.loggers import WandbLogger

    start, model = time.monotonic(), Model()
    if case == "session already set up":
        import wandb

        os.environ["WANDB_ERROR_REPORTING"] = "false"
        wandb.setup()
    arguments = {"mode": "online"} if case == "asks for online" else {}
    logger = case != "no logger" and WandbLogger(project="p", save_dir="my logs", **arguments)
    trainer(strategy=GuardedDDP(offline=True), logger=logger, log_every_n_steps=1).fit(model, DataLoader(Numbers()))
    if logger:
        logger.experiment.finish()
    return model.started - start


def logged(folder, key):
    """The values of `key` in the one offline run. The file is a 7-byte header, then records in 32 kB blocks."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(folder).glob("wandb/offline-run-*/run-*.wandb")
    data, at, pending, values = path.read_bytes(), 7, b"", []
    while at < len(data):
        at += room if (room := -at % 32768) < 7 else 0
        _, size, part = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # a whole record, or the end of one
            items = Record.FromString(pending).history.item
            values += [float(item.value_json) for item in items if key in (item.key, *item.nested_key)]
            pending = b""
    return values


def test_a_wandb_logger_built_first_makes_no_attempt_and_keeps_its_metrics(island, tmp_path):
    need_wandb()
    env = {"WANDB_API_KEY": "0" * 40}
    bare = island.call(run_ranks, fit_with_wandb, "no logger", env=env)[0].values[0]
    outcome, attempts = island.call(run_ranks, fit_with_wandb, "plain", folder=tmp_path, env=env)
    delay = outcome.values[0] - bare
    print(f"WandbLogger delays the first batch by {delay:.1f} s")
    assert attempts == Attempts()
    assert logged(tmp_path / "my logs", "ten_steps") == [10, 20]
    assert "wandb sync 'my logs/wandb'/offline-run-*" in outcome.outputs[0]
    (run,) = tmp_path.glob("my logs/wandb/offline-run-*")
    assert f"wandb sync '{run}'" in CliRunner().invoke(app, ["telemetry", "list", str(tmp_path / "reports")]).output


@pytest.mark.slow
@pytest.mark.parametrize("case", ["session already set up", "asks for online"])
def test_runs_that_would_ignore_the_variable_are_offline_too(island, tmp_path, case):
    need_wandb()
    env = {"WANDB_API_KEY": "0" * 40}
    outcome, attempts = island.call(run_ranks, fit_with_wandb, case, ranks=1, folder=tmp_path, env=env)
    assert not outcome.errors, outcome.output
    assert logged(tmp_path / "my logs", "ten_steps") == [10, 20, 30, 40]
    assert set(attempts.names) == ({urlsplit(WANDB_SERVER.public()).hostname} if case == "asks for online" else set())
    assert ("does not answer" in outcome.output) == (case == "asks for online")


def test_the_public_server_that_is_probed_is_the_installed_wandbs():
    need_wandb()
    from wandb import Settings

    assert WANDB_SERVER.public() == Settings().base_url


def modes_given_to_wandb():
    import wandb

    wandb.init = lambda **arguments: arguments.get("mode")
    with Server() as server:
        os.environ["WANDB_BASE_URL"] = server.url
        go_offline()
        given = [wandb.init(), wandb.init(mode="online"), wandb.init(mode="disabled")]
        given += [wandb.init(settings={"mode": "disabled"}), wandb.init(settings=wandb.Settings(console="off"))]
    os.environ["WANDB_MODE"] = "disabled"
    return [*given, wandb.init()]


def test_a_mode_that_can_work_is_left_to_wandb(island):
    need_wandb()
    outcome, _ = island.call(run_ranks, modes_given_to_wandb, ranks=1)
    assert outcome.values == [["offline", "online", "disabled", "disabled", "offline", None]]


@pytest.mark.slow
def test_spawned_ranks_and_their_spawned_workers_are_covered(island, tmp_path):
    source = """
        from torch.utils.data import DataLoader
        from lightning_ddp_guard import GuardedDDP
        from tests.harness import guard_lines, trainer
        from tests.strategies.test_offline import Model, Numbers, capture

        def on_step(module, index):
            capture(f"rank {module.global_rank} step {index}")

        if __name__ == "__main__":
            strategy = GuardedDDP(offline=True, start_method="spawn")
            loader = DataLoader(Numbers(noisy=True), num_workers=1, multiprocessing_context="spawn")
            trainer(strategy=strategy, devices=2, default_root_dir="root").fit(Model(on_step), loader)
    """
    run = island.python(source, tmp_path, {"PYTHONPATH": str(ROOT)})
    assert messages(tmp_path / "root/ddp_guard/telemetry") == FIT_EVENTS
    assert (run.attempts, run.err.count("offline mode")) == (Attempts(), 1)


@pytest.mark.slow
def test_the_example_under_lightnings_own_launcher(island, tmp_path):
    run = island.run([sys.executable, ROOT / "examples" / "offline.py"], tmp_path)
    assert messages(tmp_path / "ddp_guard/telemetry") == [f"rank {rank} finished training" for rank in (0, 1)]
    assert (run.attempts, run.err.count("offline mode")) == (Attempts(), 1)
