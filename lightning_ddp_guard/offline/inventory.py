"""What a spool holds, by destination. Reading it changes nothing."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lightning_ddp_guard.offline import envelopes, spool
from lightning_ddp_guard.offline.dsn import Dsn


@dataclass(frozen=True)
class Entry:
    """One waiting envelope, without its payloads."""

    path: Path
    size: int
    kind: str
    types: frozenset[str]


@dataclass
class Inventory:
    entries: dict[Dsn, list[Entry]] = field(default_factory=dict)
    unaddressed: list[Entry] = field(default_factory=list)
    damaged: dict[Path, str] = field(default_factory=dict)  # with the cause
    unreadable: dict[Path, str] = field(default_factory=dict)
    dropped: spool.Dropped = field(default_factory=Counter)
    tallies: list[Path] = field(default_factory=list)
    shelves: dict[Path, int] = field(default_factory=dict)  # files set aside earlier, by folder


def take_stock(folders: Iterable[Path], dsn: Dsn | None = None) -> Inventory:
    """Read the spools. ``dsn`` replaces every envelope's own destination. Raises OSError if one cannot be listed."""
    stock = Inventory()
    for folder in folders:
        for path in spool.waiting(folder) + spool.tallies(folder):
            try:
                _add(stock, path, dsn)
            except FileNotFoundError:
                continue
            except OSError as error:
                stock.unreadable[path] = error.strerror or str(error)
            except ValueError as error:
                stock.damaged[path] = str(error)
        for shelf in (folder / spool.DAMAGED, folder / spool.REJECTED):
            if shelf.is_dir() and (count := len(spool.waiting(shelf))):
                stock.shelves[shelf] = count
    return stock


def _add(stock: Inventory, path: Path, dsn: Dsn | None) -> None:
    if path.suffix != spool.SUFFIX:
        stock.dropped += spool.read_tally(path)
        stock.tallies.append(path)
        return
    data = path.read_bytes()
    envelope = envelopes.parse(data)
    entry = Entry(path, len(data), envelope.kind, frozenset(item.type for item in envelope.items))
    try:
        destination = dsn or Dsn.parse(envelope.headers.get("dsn"))
    except ValueError:
        stock.unaddressed.append(entry)
    else:
        stock.entries.setdefault(destination, []).append(entry)
