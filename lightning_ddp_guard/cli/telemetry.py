"""``ddp-guard telemetry list|send DIR``: look at the Sentry events of an offline job, and upload them."""

import contextlib
import fcntl
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from lightning_ddp_guard._errors import log
from lightning_ddp_guard.cli.ending import Commands, refuse
from lightning_ddp_guard.offline import links
from lightning_ddp_guard.offline.mode import SPOOL_NAME
from lightning_ddp_guard.offline.switches import wandb_runs
from lightning_ddp_guard.records import plural
from lightning_ddp_guard.reporting.folder import DEFAULT_REPORT_DIR
from lightning_ddp_guard.reporting.terminal import show

telemetry = Commands("telemetry", help="List or upload the Sentry events that offline mode spooled.")
_SECONDS = click.FloatRange(0)
_folder_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@telemetry.command("list")
@_folder_argument
def list_spool(folder: Path) -> None:
    """Show the events and the wandb runs that wait for an upload, and what was dropped. Changes nothing.

    DIR is the spool, or the report_dir that holds it.
    """
    from lightning_ddp_guard.offline.sentry import inventory  # it imports sentry_sdk

    with _spools_in(folder) as spools:
        found = inventory.take_inventory(spools)
        sent = [*inventory.describe_sent(spools), *_describe_runs(folder, spools)]
    for destination, entries in found.entries.items():
        show(f"{destination}: {inventory.describe(entries)}")
    for path, cause in found.damaged.items():
        show(f"{path} is damaged: {cause}")
    for note in (*found.notes(folder), *sent):
        show(note)


@telemetry.command(context_settings={"show_default": True})
@_folder_argument
@click.option("--dsn", "given_dsn", help="Send everything here, whatever each event's own DSN.")
@click.option("--max-wait", type=_SECONDS, default=90, metavar="SECONDS", help="The longest wait on a rate limit.")
def send(folder: Path, given_dsn: str | None, max_wait: float) -> None:
    """Upload the spool. Safe to interrupt and run again. Exits with 1 if anything was not delivered.

    DIR is the spool, or the report_dir that holds it. What has been sent moves to the spool's folder 'sent'; name that
    folder to send it again.
    """
    from lightning_ddp_guard.offline.sentry import dsn, inventory, replay  # they import sentry_sdk

    override, fates = dsn.parse_dsn(given_dsn), Counter[replay.Fate]()
    if given_dsn is not None and override is None:
        raise click.BadParameter("it is not of the form https://KEY@HOST/PROJECT_NUMBER", param_hint="--dsn")
    with _spools_in(folder) as spools:
        for spool in spools:
            _lock(spool)
        found = inventory.take_inventory(spools, override)
        for destination, entries in found.entries.items():
            show(f"Sending to {destination}: {inventory.describe(entries)}")
        for path, cause in found.damaged.items():
            show(f"{path.name} is damaged: {cause}; moved to {inventory.set_aside(path, inventory.DAMAGED)}")
        for note in found.notes(folder):
            show(note)
        try:
            for destination, entries in found.entries.items():
                replay.Replay(destination, max_wait, fates).run(entries)
        except KeyboardInterrupt:
            refuse(f"interrupted after {fates[replay.Fate.SENT]} sent. Run the same command to go on.", 130)
        kept = fates[replay.Fate.KEPT] + len(found.unaddressed) + len(found.unreadable)
        aside = fates[replay.Fate.REJECTED] + len(found.damaged)
        if not kept:  # until then, each run tells what the job dropped
            for path in found.tallies:
                path.unlink(missing_ok=True)
        for line in (*inventory.describe_sent(spools), *_describe_runs(folder, spools)):
            show(line)
    if fates or kept or aside:
        show(f"{fates[replay.Fate.SENT]} sent, {kept} kept for another try, {aside} set aside.")
    raise click.exceptions.Exit(1 if kept or aside else 0)


@contextlib.contextmanager
def _spools_in(folder: Path) -> Iterator[list[Path]]:
    """Yield the spools that a user may mean by a spool, a ``report_dir`` or a ``default_root_dir``.

    An error of the disk or of the proxy settings, in the block too, becomes a refusal.
    """
    try:
        if folder.exists() and not folder.is_dir():
            refuse(f"{folder} is a file. Give the folder that holds it.", 2)
        if not folder.exists():
            refuse(f"{folder} does not exist. A job makes <report_dir>/{SPOOL_NAME} once it has something for it.", 2)
        spools = list(filter(Path.is_dir, [folder, folder / SPOOL_NAME, folder / DEFAULT_REPORT_DIR / SPOOL_NAME]))
        moved = [target for spool in spools for target in links.targets(spool) if target.name == SPOOL_NAME]
        for target in moved:
            if not target.is_dir():
                show(f"A job moved its spool to {target}, which does not exist.")
        yield list({spool.resolve(): spool for spool in (*spools, *moved) if spool.is_dir()}.values())
    except OSError as error:
        refuse(f"cannot use the spool: {error}")
    except ValueError as error:
        refuse(f"cannot connect; check HTTPS_PROXY and HTTP_PROXY: {error}")


def _describe_runs(folder: Path, spools: list[Path]) -> Iterator[str]:
    """Those that the spools link to, and those under the ``default_root_dir`` that ``folder`` is or lies in."""
    folder = folder.resolve()
    above = folder.parents[: {SPOOL_NAME: 2, DEFAULT_REPORT_DIR: 1}.get(folder.name, 0)]
    if runs := wandb_runs.waiting([folder, *above, *(target for spool in spools for target in links.targets(spool))]):
        yield f"{len(runs)} wandb {plural(len(runs), 'run waits', 'runs wait')}. To upload:"
        yield f"  wandb sync {shlex.join(map(str, runs))}"


def _lock(spool: Path) -> None:
    """Be the only sender until the command ends, since two would deliver each event twice."""
    descriptor = os.open(spool, os.O_RDONLY)
    click.get_current_context().call_on_close(lambda: os.close(descriptor))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        refuse(f"another ddp-guard telemetry send is working on {spool}.")
    except OSError:
        log.debug("Sending without a lock, which the file system of %s does not offer", spool, exc_info=True)
