import pytest

from lightning_ddp_guard.preflight.network.interfaces import InterfaceChoice, choose_gloo, choose_nccl, route_interface
from lightning_ddp_guard.preflight.records import Member

HOST = {
    "lo": ("127.0.0.1", "::1"),
    "docker0": ("172.17.0.1",),
    "eth10": ("10.10.0.1",),
    "eth1": ("10.1.0.1", "fd00::1"),
}


@pytest.mark.parametrize(
    ("settings", "resolved", "address", "spare", "forced"),
    [
        ({}, "10.1.0.1", "10.1.0.1", "", False),
        ({}, "10.10.0.1", "10.10.0.1", "eth1", False),
        ({}, "127.0.1.1", "10.1.0.1", "eth1", True),
        ({}, "", "10.1.0.1", "eth1", True),
        ({"GLOO_SOCKET_IFNAME": "lo"}, "", "127.0.0.1", "", False),
        ({"GLOO_SOCKET_IFNAME": "eth10,eth1"}, "", "10.10.0.1", "", False),
        ({"GLOO_DEVICE_TRANSPORT": "IBVERBS"}, "", "", "", False),
    ],
)
def test_gloo(settings, resolved, address, spare, forced):
    choice = choose_gloo(settings, HOST, "eth1", lambda: resolved)
    assert (choice.address, choice.spare, bool(choice.forced), choice.error) == (address, spare, forced, "")


@pytest.mark.parametrize(
    ("settings", "address", "spare"),
    [
        ({}, "10.10.0.1", "eth1"),
        ({"NCCL_SOCKET_IFNAME": "eth1"}, "10.10.0.1", ""),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "10.1.0.1", ""),
        ({"NCCL_SOCKET_IFNAME": "^=lo,docker0,eth10"}, "10.1.0.1", ""),
        ({"NCCL_SOCKET_FAMILY": "AF_INET6"}, "fd00::1", ""),
        ({"NCCL_COMM_ID": "node0:1"}, "", ""),
    ],
)
def test_nccl(settings, address, spare):
    assert choose_nccl(settings, HOST, "eth1") == InterfaceChoice("nccl", address, spare)


def test_nccl_prefers_infiniband_and_rejects_a_name_that_matches_nothing():
    assert choose_nccl({}, {**HOST, "ib0": ("10.9.0.1",)}, "eth1").address == "10.9.0.1"
    assert "'bond'" in choose_nccl({"NCCL_SOCKET_IFNAME": "bond"}, HOST, "eth1").error


def test_the_masters_host_takes_the_address_that_the_others_called():
    master = Member("a", 0, 2, "node0", address="127.0.0.1", master="127.0.1.1")
    other = Member("b", 1, 2, "node1", address="127.0.0.1", master="10.1.0.1")
    assert route_interface(master, other, HOST) == "eth1"
    assert route_interface(other, master, HOST) == ""
