import json

import pytest

from tests.cluster.conftest import incident_in
from tests.cluster.hosts import JOB, NO_CAPABILITIES, assert_no_python_is_left, eventually, on_both, results
from tests.harness import guard_lines

pytestmark = pytest.mark.cluster

OPEN = "29500, 20000-20100"
DOCTOR = ("python", "-m", "lightning_ddp_guard.cli", "doctor", "--json", "--num-nodes=2")


@pytest.mark.parametrize(("action", "why"), [("reject", "No route to host"), ("drop", "no answer")])
def test_a_firewall_is_explained_without_port_range_and_passed_with_it(hosts, tmp_path, action, why):
    for host in hosts:
        host.firewall(action, OPEN)
    for job in on_both(hosts, *NO_CAPABILITIES, "python", JOB):
        output = job.fails()
        assert output.count("ddp-guard: node1 (10.77.0.2) cannot reach node0 (10.77.0.1)") == 1, output
        assert why in output
        assert "[c10d]" not in output
        assert "port_range=(20000, 20100)" in output
    assert (incident_in(tmp_path)["kind"], incident_in(tmp_path)["culprits"]) == ("startup", [0, 1])

    jobs = on_both(hosts, *NO_CAPABILITIES, "python", JOB, DDP_GUARD_PORT_RANGE="20000-20100")
    first, second = (result for job in jobs for result in results(job.succeeds()))
    assert (first["listening"], second["listening"]) == ([20000, 29500], [20000])
    assert first["weights"] == second["weights"]
    assert first["capabilities"] == second["capabilities"] == 0


def test_a_firewall_that_gloo_does_not_mind_raises_no_alarm(hosts):
    hosts[1].firewall("drop", "22")
    for job in on_both(hosts, "python", JOB):
        assert guard_lines(job.succeeds()) == []


def test_host_names_that_resolve_to_loopback_or_nothing_are_overcome(hosts):
    hosts[0].resolves_to("127.0.1.1")
    hosts[1].resolves_to(None)
    outputs = [job.succeeds() for job in on_both(hosts, "python", JOB, "--devices=2", MASTER_ADDR="node0")]
    assert outputs[0].count("on node0 the host name resolves to 127.0.1.1, so gloo uses eth0 (10.77.0.1)") == 1
    assert outputs[1].count("on node1 the host name resolves to none of its addresses, so gloo uses eth0") == 1
    assert [result["world_size"] for result in results("".join(outputs))] == [4] * 4


def test_a_name_on_a_private_bridge_is_replaced_but_the_users_choice_is_not(hosts):
    for host in hosts:  # the same address on both, as with docker0
        host.sh("ip link add br0 type veth peer name br1 && ip address add 10.1.0.1/24 dev br0 && ip link set br0 up")
        host.sh("ip link set br1 up")
        host.resolves_to("10.1.0.1")
    for job in on_both(hosts, *DOCTOR):
        assert "so gloo uses eth0" in job.succeeds()
    first, second = on_both(hosts, *DOCTOR, GLOO_SOCKET_IFNAME="br0")
    assert "(10.1.0.1) cannot reach" in first.fails()
    assert "so gloo uses" not in second.fails()


def test_the_doctor_tells_a_wrong_range_from_the_right_one(hosts):
    for host in hosts:
        host.firewall("reject", OPEN)
    first, second = on_both(hosts, "sh", "-c", f"{' '.join(DOCTOR)} --port-range=21000-21100 2>/dev/null")
    assert (first.code, second.code, second.output) == (1, 1, "")
    [failure] = [check for check in json.loads(first.output)["checks"] if check["status"] == "fail"]
    assert "port_range 21000-21100" in failure["detail"]

    first, second = on_both(hosts, "sh", "-c", f"{' '.join(DOCTOR)} --port-range=20000-20100 2>/dev/null")
    checks = {check["name"]: check for check in json.loads(first.succeeds())["checks"]}
    assert "10.77.0.2 -> 10.77.0.1" in checks["paths"]["detail"]
    assert (checks["process group"]["status"], second.code) == ("ok", 0)


def test_hosts_with_ipv6_alone_and_no_names_meet(hosts):
    for number, host in enumerate(hosts):
        host.sh(f"ip -4 address flush dev eth0 && ip address add fd77::{number + 1}/64 dev eth0 nodad")
    first, second = on_both(hosts, *DOCTOR, "--port-range=20000-20100", MASTER_ADDR="fd77::1")
    assert "fd77::2 -> fd77::1" in first.succeeds()
    assert "so gloo uses eth0 (fd77::2)" in second.succeeds()


def test_a_blocked_master_port_is_named_on_both_sides(hosts):
    hosts[0].firewall("reject", "22")
    first, second = on_both(hosts, *DOCTOR, "--timeout=3")
    assert "rank 1 (node 1) has not joined" in first.fails()
    assert "No route to host" in second.fails()
    assert "TCP port 29500" in second.output


def test_two_hosts_that_both_claim_rank_0_both_say_so(hosts, tmp_path):
    jobs = [host.start("python", JOB, MASTER_ADDR="node0", MASTER_PORT=29500) for host in hosts]
    for job in jobs:
        assert "rank 0 is claimed twice" in job.fails()
    assert "node0" in incident_in(tmp_path)["summary"]
    assert "node1" in incident_in(tmp_path)["summary"]


def test_a_cut_link_in_validation_ends_both_sides_with_a_message(hosts, tmp_path):
    jobs = on_both(hosts, "python", JOB, "--fault=cut", DDP_GUARD_STAGE_TIMEOUTS="validation=6")
    eventually(lambda: len(list(tmp_path.glob("validating*"))) == 2, lambda: jobs[0].output)
    for host in hosts:
        host.sh("nft 'add table ip cut; add chain ip cut c { type filter hook input priority 0; }'")
        host.sh("nft add rule ip cut c iif eth0 drop")
    (tmp_path / "cut").touch()
    for job, other in zip(jobs, (1, 0), strict=True):
        headline = next(line for line in job.fails().splitlines() if line.endswith(("[stall]", "[rank_lost]")))
        assert headline.startswith("ddp-guard: "), job.output
        assert str(other) in headline, job.output
    assert_no_python_is_left(hosts)
