"""``ddp-guard status``: a running job, seen from another shell."""

import click

from lightning_ddp_guard.records import codec
from lightning_ddp_guard.reporting import overview, runs, terminal
from lightning_ddp_guard.reporting.fetching import fetched
from lightning_ddp_guard.reporting.status import render, render_stopped


@click.command()
@click.argument("path", default=".")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--all", "every_rank", is_flag=True, help="One row per rank, however many there are.")
def status(path: str, as_json: bool, every_rank: bool) -> None:
    """Show where each rank of a job is, and who waits for whom.

    PATH is a run's folder, or the report_dir that holds it; it may be a URL. Default: the current folder.
    """
    with fetched(path) as local:
        run, note = runs.open_named(path, local, prefer_running=True)
    seen = overview.of_incident(run.incident) if run.incident else runs.look_at(run)
    if as_json:
        terminal.show(codec.encode(seen, indent=2))
    elif run.incident:
        terminal.show(render_stopped(run.incident, run.path, every_rank))
    else:
        terminal.show(render(seen, every_rank))
    if note and not as_json:
        terminal.show(f"\n{note}")
