import random
from collections import Counter

from lightning_ddp_guard.preflight.network import paths
from lightning_ddp_guard.preflight.records import Endpoint, Member


def offers(library, addresses):
    return [[Endpoint(f"node{n}", library, address, 1, "t")] for n, address in enumerate(addresses)]


def test_work_is_linear_and_every_host_that_must_listen_is_called():
    generator = random.Random(5)
    for hosts in (2, 3, 9, 200):
        numbers = generator.sample(range(1, 250), hosts)
        addresses = [f"10.0.0.{number}" for number in numbers]
        for library in ("gloo", "nccl"):
            plan = paths.plan(offers(library, addresses), [library], spare=False)
            assert max(Counter(path.caller for path in plan).values()) <= 3
            spared = set(range(hosts)) - {path.callee for path in plan}
            assert spared == ({numbers.index(max(numbers))} if library == "gloo" else set())
            assert library == "nccl" or all(numbers[path.caller] > numbers[path.callee] for path in plan)


def test_a_host_without_a_spare_keeps_its_own_address():
    first, second = offers("nccl", ["10.0.0.1", "172.17.0.1"])
    second.insert(0, Endpoint("node1", "nccl", "10.0.0.2", 1, "t", spare=True))
    for spare, address in ((False, "172.17.0.1"), (True, "10.0.0.2")):
        assert {path.target.address for path in paths.plan([first, second], ["nccl"], spare)} == {"10.0.0.1", address}
    assert paths.plan([first, []], ["nccl"], False) == paths.plan([first, second], ["gloo"], False) == []


def test_only_the_ends_of_a_blocked_path_are_culprits():
    hosts = [[Member(str(rank), rank, 6, f"node{n}") for rank in (2 * n, 2 * n + 1)] for n in range(3)]
    plan = paths.plan(offers("nccl", ["10.0.0.1", "10.0.0.2", "10.0.0.3"]), ["nccl"], False)
    [path] = [path for path in plan if (path.caller, path.callee) == (1, 2)]
    incident = paths.blocked({path: "no answer"}, hosts, (20000, 20100))
    assert incident.culprits == [2, 3, 4, 5]
    assert all(words in incident.summary for words in ("10.0.0.2", "10.0.0.3", "port_range 20000-20100"))


def test_master_blocked():
    master, own = Endpoint("node0", "the store", "10.0.0.1", 1, "t"), ("node0", "10.0.0.1", "")
    assert paths.master_blocked(master, [own, own], None) is None
    assert paths.master_blocked(master, [own, own, ("node1", "10.0.0.2", "no answer")], None).culprits == [0, 2]
