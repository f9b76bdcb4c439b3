"""The ``ddp-guard`` command. Commands import what is heavy inside their functions, so that all start fast."""

from lightning_ddp_guard.cli import doctor, explain, offline, status, telemetry
from lightning_ddp_guard.cli.group import Commands

app = Commands(
    commands=[explain.explain, status.status, doctor.doctor, offline.offline, telemetry.telemetry],
    help="Explain, watch and prevent the faults of distributed PyTorch jobs.",
)


def main() -> None:
    app(prog_name="ddp-guard")
