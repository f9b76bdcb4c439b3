"""The ``ddp-guard`` command. So that it starts fast, torch, sentry_sdk and jinja2 are imported where they are used."""

from lightning_ddp_guard.cli import doctor, explain, offline, retry, run, status, telemetry
from lightning_ddp_guard.cli.ending import Commands

app = Commands(
    commands=[
        run.run,
        explain.explain,
        status.status,
        retry.should_retry,
        doctor.doctor,
        offline.offline,
        telemetry.telemetry,
    ],
    help="Explain, watch and prevent the faults of distributed PyTorch jobs.",
)


def main() -> None:
    app(prog_name="ddp-guard")
