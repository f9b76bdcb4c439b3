"""``ddp-guard doctor``: the start-up checks, with no training script."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated

import typer

from lightning_ddp_guard._durations import parse_duration
from lightning_ddp_guard._settings import parse_port_range
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.wording import printable

if TYPE_CHECKING:
    from lightning_ddp_guard.preflight.records import Check

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_LOG_WIDTH = 120


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    port_range: Annotated[
        str | None, typer.Option(envvar="DDP_GUARD_PORT_RANGE", help="The job's port_range, such as 20000-20100.")
    ] = None,
    gpu: Annotated[
        bool | None, typer.Option("--gpu/--cpu", help="Whether the job needs GPUs. Default: if SLURM allocated any.")
    ] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="The Trainer's devices, to check the launcher.")] = None,
    num_nodes: Annotated[int | None, typer.Option(min=1, help="The Trainer's num_nodes, likewise.")] = None,
    timeout: Annotated[str, typer.Option(help="How long to wait for the other ranks.")] = "60s",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Check that a job could start here. Run it alone, or under srun or torchrun in place of the script.

    Exits with 0 if no check failed, 1 if one did, and 2 for a bad option.
    """
    try:
        ports = parse_port_range(port_range, "--port-range") if port_range and port_range.strip() else None
        seconds = parse_duration(timeout, "--timeout")
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None

    from lightning_ddp_guard.preflight.checkup import Request, check_up

    # gloo reports its connections on standard output, which must hold the result alone.
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)

        def show(checks: list[Check]) -> None:
            out.write(_json(checks) if as_json else _table(checks, out.isatty()))
            out.flush()

        try:
            passed = check_up(Request(seconds, ports, gpu, devices, num_nodes), show)
        finally:
            os.dup2(out.fileno(), 1)
    raise typer.Exit(0 if passed else 1)


def _json(checks: list[Check]) -> str:
    return encode({"format": 1, "ok": all(check.status != "fail" for check in checks), "checks": checks}) + "\n"


def _table(checks: list[Check], terminal: bool) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from lightning_ddp_guard.preflight.verdicts import name_hosts

    table = Table("check", "result", "hosts", "detail", box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for check in checks:
        detail = check.detail + (f"\nFix: {check.fix}" if check.fix else "")
        status = Text(check.status, _STYLES[check.status])
        table.add_row(check.name, status, Text(printable(name_hosts(check.hosts, 2))), Text(printable(detail)))
    console = Console(force_terminal=terminal, width=None if terminal else _LOG_WIDTH)
    with console.capture() as capture:
        console.print(table)
    return "".join(f"{line.rstrip()}\n" for line in capture.get().splitlines())
