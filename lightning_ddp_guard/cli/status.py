"""``ddp-guard status``: a running job, seen from another shell."""

from pathlib import Path

import click

from lightning_ddp_guard.cli.output import refusing_bad_input
from lightning_ddp_guard.reporting.terminal import show


@click.command()
@click.argument("path", default=".")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--all", "every_rank", is_flag=True, help="One row per rank, however many there are.")
def status(path: str, as_json: bool, every_rank: bool) -> None:
    """Show where each rank of a job is, and who waits for whom.

    PATH is a run's folder, or the report_dir that holds it. Default: the current folder.
    """
    from lightning_ddp_guard.cli.locating import look_at, open_run
    from lightning_ddp_guard.records.codec import encode
    from lightning_ddp_guard.reporting.overview import of_incident
    from lightning_ddp_guard.reporting.status import render, render_stopped

    with refusing_bad_input():
        run, note = open_run(Path(path), prefer_running=True)
    seen = of_incident(run.incident) if run.incident else look_at(run)
    if as_json:
        show(encode(seen, indent=2))
    elif run.incident:
        show(render_stopped(run.incident, run.path, every_rank))
    else:
        show(render(seen, every_rank))
    if note and not as_json:
        show(f"\n{note}")
