"""``ddp-guard telemetry list|send DIR``: look at the Sentry events of an offline job, and upload them."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lightning_ddp_guard.cli.group import Commands
from lightning_ddp_guard.cli.output import refuse
from lightning_ddp_guard.reporting.terminal import show

if TYPE_CHECKING:
    from lightning_ddp_guard.offline.dsn import Dsn
    from lightning_ddp_guard.offline.inventory import Entry, Inventory

telemetry = Commands("telemetry", help="List or upload the Sentry events that offline mode spooled.")
_folder_argument = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@telemetry.command("list")
@_folder_argument
def list_spool(folder: Path) -> None:
    """Show what is waiting for each destination, and what was dropped. Changes nothing.

    DIR is the spool, or the report_dir that holds it.
    """
    from lightning_ddp_guard.offline.inventory import take_stock

    with _explained():
        stock = take_stock(_spools(folder))
    for destination, entries in stock.entries.items():
        show(f"{destination}: {_describe(entries)}")
    for path, cause in stock.damaged.items():
        show(f"{path} is damaged: {cause}")
    _print_the_rest(stock, folder)


@telemetry.command()
@_folder_argument
@click.option("--dsn", help="Send everything here, whatever each event's own DSN.")
@click.option(
    "--max-wait",
    type=click.FloatRange(min=0),
    default=90,
    show_default=True,
    metavar="SECONDS",
    help="The longest wait on a rate limit.",
)
def send(folder: Path, dsn: str | None, max_wait: float) -> None:
    """Upload the spool. Safe to interrupt and run again. Exits with 1 if anything was not delivered.

    DIR is the spool, or the report_dir that holds it.
    """
    from lightning_ddp_guard.offline import spool
    from lightning_ddp_guard.offline.dsn import Dsn
    from lightning_ddp_guard.offline.inventory import take_stock

    try:
        override = None if dsn is None else Dsn.parse(dsn)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--dsn") from None
    spools, fates = _spools(folder), Counter[str]()
    with _explained(), _sole_sender(spools):
        stock = take_stock(spools, override)
        for destination, entries in stock.entries.items():
            show(f"Sending to {destination}: {_describe(entries)}")
        for path, cause in stock.damaged.items():
            show(f"{path.name} is damaged: {cause}; moved to {spool.set_aside(path, spool.DAMAGED)}")
        _print_the_rest(stock, folder)
        try:
            for destination, entries in stock.entries.items():
                _send_to(destination, entries, max_wait, fates)
        except KeyboardInterrupt:
            refuse(f"interrupted after {fates['sent']} sent. Run the same command to go on.", 130)
        kept = fates["kept"] + len(stock.unaddressed) + len(stock.unreadable)
        aside = fates["rejected"] + len(stock.damaged)
        for path in () if kept else stock.tallies:
            path.unlink(missing_ok=True)
    if fates or kept or aside:
        show(f"{fates['sent']} sent, {kept} kept for another try, {aside} set aside.")
    raise click.exceptions.Exit(1 if kept or aside else 0)


def _send_to(destination: Dsn, entries: Sequence[Entry], max_wait: float, fates: Counter[str]) -> None:
    from tqdm import tqdm

    from lightning_ddp_guard.offline.replay import Replay

    def show_above_the_bar(text: str) -> None:
        with tqdm.external_write_mode():
            show(text)

    def on_wait(seconds: float) -> None:
        show_above_the_bar(f"{destination} is rate limiting: waiting {seconds:.0f} s")

    kept, done = Counter[str](), 0
    tqdm.monitor_interval = 0  # its thread would outlive the bar
    # The bar is drawn on a terminal only. The line after it gives the count to a log as well.
    with tqdm(total=len(entries), unit="event", miniters=1, leave=False, disable=None) as bar:
        for result in Replay(destination, max_wait, on_wait).run(entries):
            fates[result.fate] += 1
            if result.fate == "kept":
                kept[result.reason] += 1
                continue
            done += 1
            bar.update()
            if result.fate == "rejected":
                show_above_the_bar(f"{result.entry.path.name} was rejected: {result.reason}")
    show(f"{destination} {done}/{len(entries)}")
    for reason, count in kept.items():
        show(f"Kept {count} for {destination}: {reason}")


def _spools(folder: Path) -> list[Path]:
    from lightning_ddp_guard.offline.mode import SPOOL_NAME
    from lightning_ddp_guard.offline.spool import find_spools

    if folder.exists() and not folder.is_dir():
        refuse(f"{folder} is a file. Give the folder that holds it.", 2)
    # A job with no event leaves no spool, and the command that it printed must still succeed.
    if not folder.exists() and folder.name not in (SPOOL_NAME, "ddp_guard"):
        refuse(f"{folder} does not exist. The spool is <report_dir>/{SPOOL_NAME}.", 2)
    return find_spools(folder)


def _describe(entries: Sequence[Entry]) -> str:
    from jinja2.filters import do_filesizeformat

    from lightning_ddp_guard.offline.spool import count_kinds

    size = do_filesizeformat(sum(entry.size for entry in entries)).replace("Byte", "byte")
    return f"{count_kinds(Counter(entry.kind for entry in entries))} ({size})"


def _print_the_rest(stock: Inventory, folder: Path) -> None:
    from lightning_ddp_guard.offline.spool import describe_dropped

    if not (stock.entries or stock.unaddressed or stock.damaged or stock.unreadable):
        show(f"Nothing to send: {folder} {'holds no envelope' if folder.exists() else 'does not exist'}.")
    if stock.unaddressed:
        show(f"No valid DSN: {_describe(stock.unaddressed)}. Name a destination with send --dsn.")
    for path, cause in stock.unreadable.items():
        show(f"{path} cannot be read: {cause}")
    for line in describe_dropped(stock.dropped):
        show(f"The job {line}.")
    for shelf, count in stock.shelves.items():
        show(f"{count} set aside earlier in {shelf}")


@contextlib.contextmanager
def _sole_sender(spools: Sequence[Path]) -> Iterator[None]:
    """Two senders would deliver each event twice. Where the file system has no locks, go on without."""
    import fcntl

    with contextlib.ExitStack() as stack:
        for folder in spools:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                refuse(f"another ddp-guard telemetry send is working on {folder}.", 1)
            except OSError:
                continue
        yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        refuse(f"cannot use the spool: {error}", 1)
    except ValueError as error:
        refuse(f"cannot connect; check HTTPS_PROXY and HTTP_PROXY: {error}", 1)
