"""What a spool holds, by destination, and how a file is set aside."""

import secrets
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from jinja2.filters import do_filesizeformat

from lightning_ddp_guard.offline.sentry import envelopes, spool
from lightning_ddp_guard.offline.sentry.dsn import Destination, parse_dsn
from lightning_ddp_guard.records import decode

DAMAGED, REJECTED = "damaged", "rejected"  # the folders, inside the spool, for what is set aside


class SpoolEntry(msgspec.Struct, frozen=True):
    """One waiting envelope, without its payloads."""

    path: Path
    size: int
    kind: str
    types: frozenset[str]


class Inventory(msgspec.Struct):
    """Every file of some spools."""

    entries: dict[Destination, list[SpoolEntry]] = msgspec.field(default_factory=dict)
    unaddressed: list[SpoolEntry] = msgspec.field(default_factory=list)  # with no valid DSN
    damaged: dict[Path, str] = msgspec.field(default_factory=dict)  # with the cause
    unreadable: dict[Path, str] = msgspec.field(default_factory=dict)
    tallies: dict[Path, spool.Dropped] = msgspec.field(default_factory=dict)
    set_aside: dict[Path, int] = msgspec.field(default_factory=dict)  # by earlier runs: files in each folder

    def notes(self, folder: Path) -> Iterator[str]:
        """Sentences on all but the entries and the damaged files. ``folder`` is the one that the user named."""
        if not (self.entries or self.unaddressed or self.damaged or self.unreadable):
            yield f"Nothing to send: {folder} holds no envelope."
        if self.unaddressed:
            yield f"No valid DSN: {describe(self.unaddressed)}. Name a destination with send --dsn."
        yield from (f"{path} cannot be read: {cause}" for path, cause in self.unreadable.items())
        yield from (f"The job {phrase}." for phrase in spool.describe_dropped(sum(self.tallies.values(), Counter())))
        yield from (f"{count} set aside earlier in {aside}" for aside, count in self.set_aside.items())


class _TallyRow(msgspec.Struct):
    reason: str
    type: str
    count: int


class _Tally(msgspec.Struct):
    dropped: list[_TallyRow]


def take_inventory(folders: Iterable[Path], destination: Destination | None = None) -> Inventory:
    """Read the spools, and change nothing. Raises OSError if one cannot be listed.

    ``destination`` replaces every envelope's own.
    """
    inventory = Inventory()
    for folder in folders:
        for path in waiting(folder) + sorted(folder.glob(spool.TALLY_FILE.format("*"))):
            try:
                if path.suffix == spool.SUFFIX:
                    _add_envelope(inventory, path, destination)
                else:
                    inventory.tallies[path] = _read_tally(path)
            except FileNotFoundError:
                continue  # a sender has just delivered it
            except OSError as error:
                inventory.unreadable[path] = error.strerror or str(error)
            except ValueError as error:
                inventory.damaged[path] = str(error)
        for aside in (folder / DAMAGED, folder / REJECTED):
            if aside.is_dir() and (count := len(waiting(aside))):
                inventory.set_aside[aside] = count
    return inventory


def describe(entries: Sequence[SpoolEntry]) -> str:
    """Return ``3 events, 1 session (12.5 kB)``."""
    size = do_filesizeformat(sum(entry.size for entry in entries)).replace("Byte", "byte")
    return f"{spool.count_kinds(Counter(entry.kind for entry in entries))} ({size})"


def describe_sent(folders: Iterable[Path]) -> Iterator[str]:
    """For each spool that holds files which have been sent, how to send them again and how to clear them."""
    for sent in (folder / spool.SENT for folder in folders):
        if sent.is_dir() and (count := len(waiting(sent))):
            path = shlex.quote(str(sent))
            yield f"{count} already sent, in {sent}"
            yield f"  To send again: ddp-guard telemetry send {path}"
            yield f"  To clear:      rm -r {path}"


def waiting(folder: Path) -> list[Path]:
    """The envelopes in ``folder``, oldest first. A name that starts with a dot is a file still being written."""
    return sorted(path for path in folder.iterdir() if path.suffix == spool.SUFFIX and not path.name.startswith("."))


def set_aside(path: Path, folder_name: str) -> Path:
    """Move a file into a folder beside it, where later runs do not look, and return its new path. Raises OSError."""
    if path.parent.name == folder_name:
        return path
    target = path.parent / folder_name / path.name
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        target = target.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
    return path.rename(target)


def _add_envelope(inventory: Inventory, path: Path, destination: Destination | None) -> None:
    data = path.read_bytes()
    envelope = envelopes.parse(data)
    entry = SpoolEntry(
        path, len(data), envelopes.kind_of(envelope), frozenset(str(item.type) for item in envelope.items)
    )
    if destination := destination or parse_dsn(envelope.headers.get("dsn")):
        inventory.entries.setdefault(destination, []).append(entry)
    else:
        inventory.unaddressed.append(entry)


def _read_tally(path: Path) -> spool.Dropped:
    try:
        return Counter({(row.reason, row.type): row.count for row in decode(_Tally, path.read_bytes()).dropped})
    except (ValueError, RecursionError):
        raise ValueError("it is not a count of dropped envelopes") from None
