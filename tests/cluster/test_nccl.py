"""The real libnccl. It loads without a GPU, and ncclGetUniqueId opens its bootstrap listener."""

import json
from importlib.metadata import PackageNotFoundError, files

import pytest

from tests.cluster.conftest import lack
from tests.cluster.hosts import on_both

pytestmark = pytest.mark.cluster

SCRIPT = """
import ctypes, json, sys
import psutil
from lightning_ddp_guard.preflight.network import interfaces, ports

nccl = ctypes.CDLL(sys.argv[1])
if sys.argv[2:] == ["confine"]:
    ports.confine((20000, 20100))
elif sys.argv[2:]:
    interfaces.use("nccl", sys.argv[2])
expected = interfaces.choose_nccl(interfaces.nccl_settings(), interfaces.local_interfaces(), "").address
for _ in range(2):
    assert nccl.ncclGetUniqueId(ctypes.create_string_buffer(128)) == 0
listeners = sorted(entry.laddr for entry in psutil.Process().net_connections() if entry.status == "LISTEN")
print("FOUND", json.dumps([expected, listeners]))
"""


@pytest.fixture(scope="module")
def library():
    try:
        return next(path.locate() for path in files("nvidia-nccl-cu13") if path.name == "libnccl.so.2")
    except PackageNotFoundError:
        return lack("nvidia-nccl-cu13 is not installed")


def listen(host, library, *arguments, **env):
    return found(host.start("python", "-c", SCRIPT, library, *arguments, **env).succeeds())


def found(output):
    return json.loads(output.partition("FOUND")[2].splitlines()[0])


def test_nccl_listens_inside_the_range_only_when_confined(hosts, library):
    assert listen(hosts[0], library, "confine")[1] == [["10.77.0.1", 20000], ["10.77.0.1", 20001]]
    assert [port >= 32768 for _, port in listen(hosts[0], library)[1]] == [True, True]


AFTER_ROLL_CALL = """
import os
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import Placement
from lightning_ddp_guard.preflight.rollcall.participant import RollCall

place = Placement(int(os.environ["NODE_RANK"]), 2, "node0", 29500, "nccl")
with RollCall(place, Publisher("ddp_guard"), 60, 120) as call:
    call.run()
    import torch.distributed as dist
    dist.init_process_group("gloo", rank=place.rank, world_size=2)  # in NCCL's place, to keep the store up
    dist.barrier()
    dist.destroy_process_group()
"""


def test_nccl_is_moved_off_a_network_that_does_not_connect_and_needs_both_directions(hosts, library):
    for number, host in enumerate(hosts):
        host.sh(f"ip link add ib0 type veth peer name p && ip address add 10.{number}.0.1/24 dev ib0")
        host.sh("ip link set ib0 up && ip link set p up")
    for host, job in zip(hosts, on_both(hosts, "python", "-c", AFTER_ROLL_CALL + SCRIPT, library), strict=True):
        assert "so nccl uses eth0" in job.succeeds()
        assert {address for address, _ in found(job.output)[1]} == {host.address}

    hosts[1].firewall("reject", "22")
    for job in on_both(hosts, "python", "-c", AFTER_ROLL_CALL):
        assert "node0 (10.77.0.1) cannot reach node1 (10.77.0.2) where nccl will listen" in job.fails()


def test_the_probe_goes_to_the_address_that_nccl_picks(hosts, library):
    host = hosts[0]

    def add(name, number, state="up"):
        host.sh(
            f"ip link add {name} type veth peer name p{number} && ip address add 10.{number}.0.1/24 dev {name} && "
            f"ip link set {name} up && ip link set p{number} {state}"
        )

    def check(address, *arguments, **env):
        expected, listeners = listen(host, library, *arguments, **env)
        assert expected == listeners[0][0] == address

    add("docker0", 1)
    add("eth10", 2)
    add("eth1", 3)
    add("ib0", 4, state="down")
    check("10.77.0.1")
    check("10.2.0.1", NCCL_SOCKET_IFNAME="eth1")
    check("10.3.0.1", "eth1")
    check("10.1.0.1", NCCL_SOCKET_IFNAME="^lo,eth")
    add("ib1", 5)
    check("10.5.0.1")
    (host.folder / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME==eth10\n")
    check("10.2.0.1", NCCL_CONF_FILE=host.folder / ".nccl.conf")
