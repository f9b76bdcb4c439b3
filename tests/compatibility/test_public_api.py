"""The public interface as of commit 6cd20da. Additions pass; a removal or a change fails.

Add a released name here, and never edit what is here to make a test pass.
"""

import dataclasses
import importlib
import inspect
import pickle
from inspect import Parameter
from pathlib import Path

import click
import pytest

import lightning_ddp_guard
from lightning_ddp_guard import GuardError, GuardWarning
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.cli import app
from lightning_ddp_guard.records.codec import decode
from lightning_ddp_guard.records.incident import Incident


def strategy(
    *args,
    stage_timeouts=None,
    warn_after=None,
    report_dir=None,
    rescue=None,
    offline=None,
    port_range=None,
    resume=None,
    **kwargs,
): ...


def callback(repair=True, padding="auto", strict=False, ignore=()): ...


# Each name, with a function that has its signature.
EXPORTS = {
    "lightning_ddp_guard": {
        "GuardError": lambda incident: ...,
        "GuardWarning": None,
        "GuardedDDP": strategy,
        "GuardedDeepSpeed": None,
        "GuardedFSDP": None,
        "GuardedModelParallel": None,
        "ValSyncCheck": callback,
        "gather_all": lambda data, interleave=False: ...,
        "go_offline": lambda offline=True, *, sentry=None, keep_online=None, report_dir=None, spool_mb=None: ...,
        "guard": lambda *, stage_timeouts=None, warn_after=None, report_dir=None, offline=None, timeout=None: ...,
        "idle": lambda: ...,
        "stage": lambda name, timeout=...: ...,
    },
    "lightning_ddp_guard.integrations.pytorch_lightning": {"GuardedDDP": strategy, "ValSyncCheck": callback},
    # The first arguments of GuardedTorchConfig are Ray's own, so it has a test to itself.
    "lightning_ddp_guard.integrations.ray": {"GuardedRayDDP": strategy, "GuardedTorchConfig": None},
}
NEEDS = {"lightning_ddp_guard.integrations.ray": "ray.train"}

FIELDS = {
    "incident": "kind culprits stage summary advice location ranks where rows divergence rescue run time format",
    "location": "file line",
    "row": "ranks cells",
    "rank": "rank host pid status stage section hook epoch batch batches train_passes train_batches eval_passes "
    "eval_batches reached at_gate stalled_for arrived_ago limit limit_set exited can_rescue error link_error stack "
    "collectives",
    "call": "seq op dtype count root reduction name shape via site stage hook epoch batch",
    "frame": "file line function code user",
}

# Each command's parameters, by their flag or the argument's place, with what they take and their defaults.
FLAG, ONE, MANY, REQUIRED = "flag", "one value", "many values", "required"
COMMANDS = {
    "explain": {0: (MANY, ()), "--json": (FLAG, False), "--html": (ONE, None), "--all": (FLAG, False)},
    "status": {0: (ONE, "."), "--json": (FLAG, False), "--all": (FLAG, False)},
    "doctor": {
        "--port-range": (ONE, None),
        "--gpu": (FLAG, None),
        "--cpu": (FLAG, None),
        "--devices": (ONE, None),
        "--num-nodes": (ONE, None),
        "--timeout": (ONE, "60s"),
        "--json": (FLAG, False),
    },
    "run": {
        0: (MANY, REQUIRED),
        "--resume": (FLAG, False),
        "--offline": (FLAG, False),
        "--no-val-check": (FLAG, False),
    },
    "offline": {
        0: (MANY, REQUIRED),
        "--auto": (FLAG, False),
        "--sentry": (ONE, None),
        "--keep-online": (MANY, ()),
        "--report-dir": (ONE, None),
        "--spool-mb": (ONE, None),
    },
    "telemetry list": {0: (ONE, REQUIRED)},
    "telemetry send": {0: (ONE, REQUIRED), "--dsn": (ONE, None), "--max-wait": (ONE, 90)},
}


def breaks(released, current):
    """How ``current`` would fail a call that ``released`` took."""
    old, new = ([p.replace(annotation=p.empty) for p in parameters(each)] for each in (released, current))
    problems = [f"{parameter} is gone or changed" for parameter in old if parameter not in new]
    by_place = [parameter for parameter in old if parameter.kind < Parameter.KEYWORD_ONLY]
    if new[: len(by_place)] != by_place:
        problems.append("the positional parameters have moved")
    named = [p for p in new if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    return problems + [f"{p} is new and required" for p in named if p not in old and p.default is p.empty]


def parameters(function):
    return inspect.signature(function).parameters.values()


@pytest.mark.parametrize(
    ("current", "passes"),
    [
        (lambda a, b=1, added=0, *, c=2, also=3: ..., True),
        (lambda a, b=1: ..., False),
        (lambda a, b=2, *, c=2: ..., False),
        (lambda a, *, b=1, c=2: ..., False),
        (lambda a, added=0, b=1, *, c=2: ..., False),
        (lambda a, b=1, *, c=2, added: ..., False),
    ],
)
def test_only_an_addition_passes_the_comparison(current, passes):
    assert (not breaks(lambda a, b=1, *, c=2: ..., current)) == passes


@pytest.mark.parametrize(("module", "name"), [(module, name) for module in EXPORTS for name in EXPORTS[module]])
def test_a_public_name_keeps_its_signature(module, name):
    if module in NEEDS:
        pytest.importorskip(NEEDS[module])
    imported = importlib.import_module(module)
    assert name in imported.__all__
    current = getattr(imported, name)
    if released := EXPORTS[module][name]:
        assert breaks(released, current) == []


def test_the_config_for_ray_keeps_its_fields():
    ray_torch = pytest.importorskip("ray.train.torch")
    from lightning_ddp_guard.integrations.ray import GuardedTorchConfig

    assert issubclass(GuardedTorchConfig, ray_torch.TorchConfig)
    own = dataclasses.fields(GuardedTorchConfig)[len(dataclasses.fields(ray_torch.TorchConfig)) :]
    assert [(field.name, field.default) for field in own[:2]] == [("port_range", None), ("report_dir", None)]


def test_the_classes_keep_their_bases():
    from lightning.pytorch import Callback
    from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

    assert issubclass(GuardError, RuntimeError)
    assert issubclass(GuardWarning, UserWarning)
    assert issubclass(lightning_ddp_guard.ValSyncCheck, Callback)
    assert isinstance(StrategyRegistry.get("guarded_ddp"), DDPStrategy)


@pytest.fixture
def incident():
    return decode(Incident, (Path(__file__).with_name("written_by_6cd20da") / "stopped" / "incident.json").read_text())


def test_the_incident_of_an_error_is_made_of_frozen_dataclasses_with_their_fields(incident):
    incident = GuardError(incident).incident
    rank = incident.ranks[0]
    parts = (incident, incident.location, incident.rows[0], rank, rank.collectives[0], rank.stack[0])
    for part, names in zip(parts, map(str.split, FIELDS.values()), strict=True):
        assert [field.name for field in dataclasses.fields(part)][: len(names)] == names
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(part, names[0], None)
    assert (incident.kind, f"{incident.kind}", incident.culprits) == ("mismatch", "mismatch", [0])
    assert (rank.status, rank.site.line) == ("waiting", 30)


def test_an_error_survives_pickling(incident):
    error = pickle.loads(pickle.dumps(GuardError(incident)))
    assert (type(error), error.incident) == (GuardError, incident)
    assert str(error) == "rank 0 called a collective that the other ranks did not   [mismatch]"


@pytest.mark.parametrize(
    ("variable", "text", "argument", "value"),
    [
        ("DDP_GUARD_STAGE_TIMEOUTS", "validation=120,data=5m", "stage_timeouts", {"validation": 120, "data": 300}),
        ("DDP_GUARD_WARN_AFTER", "2 min", "warn_after", 120),
        ("DDP_GUARD_REPORT_DIR", "/data/reports", "report_dir", "/data/reports"),
        ("DDP_GUARD_RESCUE", "0", "rescue", False),
        ("DDP_GUARD_RESUME", "1", "resume", True),
        ("DDP_GUARD_OFFLINE", "auto", "offline", "auto"),
        ("DDP_GUARD_PORT_RANGE", "20000-20100", "port_range", (20000, 20100)),
    ],
)
def test_a_variable_sets_its_argument(monkeypatch, variable, text, argument, value):
    monkeypatch.setenv(variable, text)
    assert getattr(Settings.read(), argument) == value


def test_the_variable_that_disables(monkeypatch):
    assert not disabled()
    monkeypatch.setenv("DDP_GUARD_DISABLE", "1")
    assert disabled()


@pytest.mark.parametrize("words", COMMANDS)
def test_a_command_keeps_its_parameters(words):
    command = app
    for word in words.split():
        command = command.commands[word]
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    defaults = command.make_context(words, ["x" for argument in arguments if argument.required]).params
    current = dict(enumerate(arguments)) | {flag: p for p in command.params for flag in p.opts + p.secondary_opts}

    def describe(parameter):
        default = REQUIRED if parameter.required else defaults[parameter.name]
        if getattr(parameter, "is_flag", False):
            return FLAG, default
        return MANY if parameter.multiple or parameter.nargs == -1 else ONE, default

    assert {key: describe(current[key]) for key in COMMANDS[words]} == COMMANDS[words]


def test_doctor_reads_the_variable_of_the_port_range(monkeypatch):
    monkeypatch.setenv("DDP_GUARD_PORT_RANGE", "20000-20100")
    assert app.commands["doctor"].make_context("doctor", []).params["port_range"] == "20000-20100"
