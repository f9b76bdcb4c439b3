"""``ddp-guard doctor``: the start-up checks, with no training script."""

import os

import click

from lightning_ddp_guard._durations import parse_duration
from lightning_ddp_guard._settings import parse_port_range
from lightning_ddp_guard.preflight.records import CheckResult, CheckStatus
from lightning_ddp_guard.preflight.rollcall.verdicts import name_hosts
from lightning_ddp_guard.records import codec, tables
from lightning_ddp_guard.reporting.terminal import show

_PORT_RANGE_HELP = "The job's port_range, such as 20000-20100."


@click.command()
@click.option("--port-range", envvar="DDP_GUARD_PORT_RANGE", show_envvar=True, help=_PORT_RANGE_HELP)
@click.option("--gpu/--cpu", default=None, help="Whether the job needs GPUs. Default: if SLURM allocated any.")
@click.option("--devices", type=click.IntRange(min=1), help="The Trainer's devices, to check the launcher.")
@click.option("--num-nodes", type=click.IntRange(min=1), help="The Trainer's num_nodes, likewise.")
@click.option("--timeout", default="60s", show_default=True, help="How long to wait for the other ranks.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def doctor(
    port_range: str | None, gpu: bool | None, devices: int | None, num_nodes: int | None, timeout: str, as_json: bool
) -> None:
    """Check that a job could start here. Run it alone, or under srun or torchrun in place of the script.

    Exits with 0 if no check failed, 1 if one did, and 2 for a bad option.
    """
    try:
        ports = parse_port_range(port_range, "--port-range") if port_range and port_range.strip() else None
        seconds = parse_duration(timeout, "--timeout")
    except ValueError as error:
        raise click.BadParameter(str(error)) from None

    from lightning_ddp_guard.preflight.doctor import Doctor, DoctorOptions  # only this command needs torch

    # gloo reports its connections on standard output, which must hold the result alone.
    with os.fdopen(os.dup(1), "w") as out:
        os.dup2(2, 1)

        def report(checks: list[CheckResult]) -> None:
            show(_json(checks) if as_json else _table(checks), out)

        try:
            passed = Doctor(DoctorOptions(seconds, ports, gpu, devices, num_nodes), report).run()
        finally:
            os.dup2(out.fileno(), 1)
    raise click.exceptions.Exit(0 if passed else 1)


def _json(checks: list[CheckResult]) -> str:
    passed = all(check.status is not CheckStatus.FAIL for check in checks)
    return codec.encode({"format": 1, "ok": passed, "checks": checks})


def _table(checks: list[CheckResult]) -> str:
    rows = [("check", "result", "hosts", "detail")]
    for check in checks:
        first, *more = check.detail.split("\n")
        if check.fix:
            more += f"Fix: {check.fix}".split("\n")
        rows.append((check.name, check.status, name_hosts(check.hosts, 2), first))
        rows += [("", "", "", line) for line in more]
    return "\n".join(tables.align(rows))
