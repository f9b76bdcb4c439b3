import random

from msgspec import structs

from lightning_ddp_guard.preflight.records import CheckResult, CheckStatus, Member, Placement
from lightning_ddp_guard.preflight.rollcall import verdicts
from lightning_ddp_guard.reporting.message import render


def job(size, per_node=1):
    return [Member(f"t{rank}", rank, size, f"node{rank // per_node}", backend="nccl") for rank in range(size)]


def with_one(members, rank, **changes):
    return [structs.replace(member, **changes) if member.rank == rank else member for member in members]


def test_exactly_the_absent_are_named_and_the_message_stays_on_one_screen():
    generator = random.Random(5)
    for size in (2, 16, 64, 1024):
        members = job(size, 8)
        gone = set(generator.sample(range(1, size), generator.randint(1, size - 1)))
        present = [member for member in members if member.rank not in gone]
        generator.shuffle(present)
        incident = verdicts.absent(Placement(0, size, "node0", 1, "nccl", per_node=8), present)
        assert verdicts.conflict(present) is None
        assert incident.culprits == [state.rank for state in incident.ranks if state.status == "absent"] == sorted(gone)
        assert len(render(incident).splitlines()) < 24


def test_an_absent_host_is_named_by_a_neighbour_the_scheduler_or_its_number():
    place = Placement(0, 8, "a", 1, "nccl", per_node=2, node_names=("a", "b", "c"))
    assert "ranks 3-7 (node1, c, node 3)" in verdicts.absent(place, job(8, 2)[:3]).summary


def test_the_odd_one_out_is_blamed_and_an_even_split_blames_both():
    assert verdicts.conflict(with_one(job(3), 0, world_size=6)).culprits == [0]
    assert verdicts.conflict(with_one(job(2), 1, world_size=4)).culprits == [0, 1]


def test_a_node_that_fell_back_on_the_cpu_is_named_with_its_cause():
    cause = CheckResult("gpu", CheckStatus.WARN, "cuInit gives error 802", "Start it.")
    incident = verdicts.conflict(with_one(job(3), 2, backend="gloo", checks=(cause,)))
    assert incident.culprits == [2]
    assert "On node2: cuInit gives error 802. Start it." in incident.advice


def test_containers_that_share_a_name_are_different_hosts():
    assert len(verdicts.by_host(with_one(job(2, 2), 1, network="other"))) == 2
