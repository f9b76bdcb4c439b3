import dataclasses
import socket

import pytest
from msgspec import structs

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.preflight.network import probes
from lightning_ddp_guard.preflight.records import Library


def test_a_probe_tells_the_listener_from_an_impostor_and_from_a_closed_port(monkeypatch):
    monkeypatch.setattr(probes, "TIMING", dataclasses.replace(TIMING, probe_refusal=0))
    listener = probes.ProbeListener(socket.create_server(("127.0.0.1", 0)))
    right = listener.endpoint(Library.GLOO, "127.0.0.1")
    wrong = structs.replace(right, token="x" * 16)
    try:
        assert probes.reach_all([right, wrong]) == ("", "something else answers at that address")
    finally:
        listener.close()
    assert probes.reach(right) == "Connection refused"


def test_dialling_gives_both_ends_or_the_reason():
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert probes.dial(*server.getsockname()) == ("127.0.0.1", "127.0.0.1")
    with pytest.raises(OSError, match="host name") as raised:
        probes.dial("a..b", 1)  # rejected before any look-up
    assert probes.describe(raised.value) == "that is not a host name"
