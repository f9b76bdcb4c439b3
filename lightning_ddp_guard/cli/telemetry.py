"""``ddp-guard telemetry list|send DIR``: look at the Sentry events of an offline job, and upload them."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from lightning_ddp_guard.offline.dsn import Dsn
    from lightning_ddp_guard.offline.inventory import Entry, Inventory

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The spool, or the report_dir that holds it.")]


def register(app: typer.Typer) -> None:
    telemetry = typer.Typer(help="List or upload the Sentry events that offline mode spooled.", no_args_is_help=True)
    telemetry.command("list")(show)
    telemetry.command()(send)
    app.add_typer(telemetry, name="telemetry")


def show(folder: Folder) -> None:
    """Show what is waiting for each destination, and what was dropped. Changes nothing."""
    from lightning_ddp_guard.offline.inventory import take_stock

    with _explained():
        stock = take_stock(_spools(folder))
    for destination, entries in stock.entries.items():
        _print(f"{destination}: {_describe(entries)}")
    for path, cause in stock.damaged.items():
        _print(f"{path} is damaged: {cause}")
    _print_the_rest(stock, folder)


def send(
    folder: Folder,
    dsn: Annotated[str | None, typer.Option(help="Send everything here, whatever each event's own DSN.")] = None,
    max_wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The longest wait on a rate limit.")] = 90,
) -> None:
    """Upload the spool. Safe to interrupt and run again. Exits with 1 if anything was not delivered."""
    from lightning_ddp_guard.offline import spool
    from lightning_ddp_guard.offline.dsn import Dsn
    from lightning_ddp_guard.offline.inventory import take_stock

    try:
        override = None if dsn is None else Dsn.parse(dsn)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--dsn") from None
    spools, fates = _spools(folder), Counter[str]()
    with _explained(), _sole_sender(spools):
        stock = take_stock(spools, override)
        for destination, entries in stock.entries.items():
            _print(f"Sending to {destination}: {_describe(entries)}")
        for path, cause in stock.damaged.items():
            _print(f"{path.name} is damaged: {cause}; moved to {spool.set_aside(path, spool.DAMAGED)}")
        _print_the_rest(stock, folder)
        try:
            for destination, entries in stock.entries.items():
                _send_to(destination, entries, max_wait, fates)
        except KeyboardInterrupt:
            _fail(f"interrupted after {fates['sent']} sent. Run the same command to go on.", 130)
        kept = fates["kept"] + len(stock.unaddressed) + len(stock.unreadable)
        aside = fates["rejected"] + len(stock.damaged)
        for path in () if kept else stock.tallies:
            path.unlink(missing_ok=True)
    if fates or kept or aside:
        _print(f"{fates['sent']} sent, {kept} kept for another try, {aside} set aside.")
    raise typer.Exit(1 if kept or aside else 0)


def _send_to(destination: Dsn, entries: Sequence[Entry], max_wait: float, fates: Counter[str]) -> None:
    from rich import progress
    from rich.markup import escape

    from lightning_ddp_guard.offline.replay import Replay

    def on_wait(seconds: float) -> None:
        _print(f"{destination} is rate limiting: waiting {seconds:.0f} s")

    kept = Counter[str]()
    columns = (progress.TextColumn("{task.description}"), progress.BarColumn(), progress.MofNCompleteColumn())
    with progress.Progress(*columns, progress.TimeRemainingColumn()) as bar:
        task = bar.add_task(escape(str(destination)), total=len(entries))
        for result in Replay(destination, max_wait, on_wait).run(entries):
            fates[result.fate] += 1
            if result.fate == "kept":
                kept[result.reason] += 1
                continue
            bar.advance(task)
            if result.fate == "rejected":
                _print(f"{result.entry.path.name} was rejected: {result.reason}")
    for reason, count in kept.items():
        _print(f"Kept {count} for {destination}: {reason}")


def _spools(folder: Path) -> list[Path]:
    from lightning_ddp_guard.offline.mode import SPOOL_NAME
    from lightning_ddp_guard.offline.spool import find_spools

    if folder.exists() and not folder.is_dir():
        _fail(f"{folder} is a file. Give the folder that holds it.", 2)
    # A job with no event leaves no spool, and the command that it printed must still succeed.
    if not folder.exists() and folder.name not in (SPOOL_NAME, "ddp_guard"):
        _fail(f"{folder} does not exist. The spool is <report_dir>/{SPOOL_NAME}.", 2)
    return find_spools(folder)


def _describe(entries: Sequence[Entry]) -> str:
    from rich.filesize import decimal

    from lightning_ddp_guard.offline.spool import count_kinds

    return f"{count_kinds(Counter(entry.kind for entry in entries))} ({decimal(sum(entry.size for entry in entries))})"


def _print_the_rest(stock: Inventory, folder: Path) -> None:
    from lightning_ddp_guard.offline.spool import describe_dropped

    if not (stock.entries or stock.unaddressed or stock.damaged or stock.unreadable):
        _print(f"Nothing to send: {folder} {'holds no envelope' if folder.exists() else 'does not exist'}.")
    if stock.unaddressed:
        _print(f"No valid DSN: {_describe(stock.unaddressed)}. Name a destination with send --dsn.")
    for path, cause in stock.unreadable.items():
        _print(f"{path} cannot be read: {cause}")
    for line in describe_dropped(stock.dropped):
        _print(f"The job {line}.")
    for shelf, count in stock.shelves.items():
        _print(f"{count} set aside earlier in {shelf}")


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
                _fail(f"another ddp-guard telemetry send is working on {folder}.", 1)
            except OSError:
                continue
        yield


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _fail(f"cannot use the spool: {error}", 1)
    except ValueError as error:
        _fail(f"cannot connect; check HTTPS_PROXY and HTTP_PROXY: {error}", 1)


def _print(text: str) -> None:
    from lightning_ddp_guard.records.wording import printable

    print(printable(text), flush=True)


def _fail(text: str, status: int) -> NoReturn:
    from lightning_ddp_guard.records.wording import printable

    typer.echo(f"ddp-guard: {printable(text)}", err=True)
    raise typer.Exit(status)
