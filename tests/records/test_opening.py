import gzip
import io
import sys
from types import SimpleNamespace

import pytest

from lightning_ddp_guard.records.opening import STDIN, opened

TEXT = "époque 3\r\nrank 1 is stuck\n"


class Trickle(io.RawIOBase):
    """A pipe in which the bytes arrive one at a time."""

    def __init__(self, content):
        self._content = io.BytesIO(content)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._content.readinto(memoryview(buffer)[:1])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_slow_pipe_is_unpacked_and_decoded(monkeypatch, pack, encoding):
    pipe = io.BufferedReader(Trickle(pack(TEXT.encode(encoding))))
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=pipe))
    with opened(STDIN) as source:
        assert (source.name, "".join(source.blocks)) == ("standard input", TEXT)
