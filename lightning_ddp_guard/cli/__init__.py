"""The ``ddp-guard`` command. Commands import what is heavy inside their functions, so that all start fast."""

import typer

from lightning_ddp_guard.cli import doctor, explain, offline, status, telemetry

app = typer.Typer(
    help="Explain, watch and prevent the faults of distributed PyTorch jobs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (explain, status, doctor, offline, telemetry):
    _command.register(app)


def main() -> None:
    app(prog_name="ddp-guard")
