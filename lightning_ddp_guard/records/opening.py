"""A file or a pipe that a user hands to ``ddp-guard``, as text.

It may be packed, and in any Unicode encoding. Its first bytes tell which, since a pipe has no name to go by. Whatever
is wrong with it becomes an ``Unreadable`` of one line.
"""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

STDIN = "-"
_BLOCK = 2**18
# The standard library has no call that chooses among these, and fsspec chooses by the name alone.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_FENCE = re.compile(r"^ {0,3}(?:`{3,9}|~{3,9}) ?[\w+-]{0,20}(?= {0,9}\r?$)", re.M)
_LONGEST_FENCE = 64  # a block is read this much further to the end of its line, so that no fence is cut in two
_NOT_TEXT = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")


class Unreadable(Exception):
    """A path that cannot be explained. The text is one line that names the path and the cause."""


@dataclass(frozen=True)
class Source:
    """An open file as text. ``blocks`` yields all of it, once, and ``head`` is the first block."""

    name: str
    head: str
    blocks: Iterator[str]
    size: int  # on disk, or 0 for standard input


@contextlib.contextmanager
def opened(path: str, may_be_empty: bool = False) -> Iterator[Source]:
    """Open a file, or standard input for ``-``. Damage that shows only while the block reads it is reported too."""
    try:
        if path == STDIN:
            path = "standard input"
            if sys.stdin is None:
                raise Unreadable(f"{path} is closed: name a run's folder or a log.")
            yield _as_text(path, sys.stdin.buffer, 0, may_be_empty)
        else:
            with open(path, "rb") as file:
                yield _as_text(path, file, os.fstat(file.fileno()).st_size, may_be_empty)
    except EOFError:
        raise Unreadable(f"{path} is truncated: unpack what is there (zcat) and pipe it to `explain -`.") from None
    except FileNotFoundError:
        raise Unreadable(f"{path} does not exist.") from None
    except (OSError, zlib.error, lzma.LZMAError, UnicodeError) as error:
        raise Unreadable(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _as_text(name: str, file: Any, size: int, may_be_empty: bool) -> Source:
    # A pipe's own peek() gives what has arrived so far. That of a second buffer around it waits until it is full.
    stream = io.BufferedReader(file)
    for magic, unpack in _UNPACKERS.items():
        if stream.peek().startswith(magic):
            stream = io.BufferedReader(unpack(stream))
            break
    # A log that was rotated while in use starts with a hole of NULs, which detect_encoding() would take for UTF-32.
    encoding = json.detect_encoding(re.sub(rb"\0{4,}", b"", stream.peek()[:4096]))
    text = io.TextIOWrapper(stream, encoding, errors="replace", newline="")
    blocks: Iterator[str] = iter(lambda: text.read(_BLOCK) + text.readline(_LONGEST_FENCE), "")
    head = next(blocks, "")
    if _FENCE.match(head.lstrip()):  # pasted from Markdown. The emptied lines keep the others' numbers right.
        head, blocks = _FENCE.sub("", head), (_FENCE.sub("", block) for block in blocks)
    if not head.strip() and not may_be_empty:
        raise Unreadable(f"{name} is empty.")
    if len(_NOT_TEXT.findall(head)) > len(head) / 50:
        raise Unreadable(f"{name} is not text: give a run's folder, or a log (plain, gzip, bzip2 or xz).")
    return Source(name, head, itertools.chain([head], blocks), size)
