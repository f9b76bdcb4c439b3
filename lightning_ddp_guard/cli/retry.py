"""``ddp-guard should-retry``: the field ``retry`` of the last attempt's incident, for a launcher's script."""

from pathlib import Path

import click

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.cli.ending import refuse
from lightning_ddp_guard.records.opening import Unreadable
from lightning_ddp_guard.records.redaction import redact
from lightning_ddp_guard.reporting import runs
from lightning_ddp_guard.reporting.fetching import fetched


@click.command("should-retry")
@click.argument("path", default=".", envvar="DDP_GUARD_REPORT_DIR")
def should_retry(path: str) -> None:
    """Exit with 1 if the last attempt's incident says that a restart will not help, and otherwise with 0.

    PATH is the job's own report_dir; it may be a URL. Default: DDP_GUARD_REPORT_DIR, or else the current folder.
    """
    with tolerating(Unreadable, when="reading the last attempt, which may have left no report"), fetched(path) as local:
        attempts = runs.find_attempts(Path(local))
        incident = runs.load_run(attempts[-1]).incident if attempts else None
        if incident and incident.retry is False:
            refuse(redact(f"a restart will not help: {incident.summary}   [{incident.kind}]"))
