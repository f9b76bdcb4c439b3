import pytest

from tests.log_analysis.launchers import traceback
from tests.log_analysis.samples import NO_ROUTE, SENTRY, started, verdicts, watchdog

REFUSED = "could not connect to 192.0.2.14 port 41873: Connection refused"


@pytest.mark.parametrize(
    ("line", "summary"),
    [
        (NO_ROUTE, "NCCL could not connect to 192.0.2.14 port 41873: No route to host"),
        ("NCCL WARN Net : Connect to 192.0.2.14<41873> failed : Connection refused\nnext line", f"NCCL {REFUSED}"),
        ("NCCL WARN socketStartConnect: connect to 192.0.2.14<41873> failed : Connection refused", f"NCCL {REFUSED}"),
        (
            "NCCL WARN socketPollConnect: connect to 192.0.2.14<41873> returned Connection refused, "
            "exceeded error retry count after 35 attempts",
            f"NCCL {REFUSED}",
        ),
        (
            "NCCL WARN socketPollConnect: connect returned Connection timed out, exceeded error retry count (35)",
            "NCCL could not connect to another rank: Connection timed out",
        ),
        ("NCCL WARN socketStartConnect: exceeded retries (20000)", "NCCL could not connect to another rank"),
        # 41873 is 0xA391, and gloo prints 0x91A3.
        ("RuntimeError: [pair.cc:799] connect [192.0.2.14]:37283: Connection refused", f"gloo {REFUSED}"),
        (
            "RuntimeError: Gloo connectFullMesh failed with [pair.cc:152] timed out connecting: "
            "SO_ERROR: Connection refused, remote=[192.0.2.14]:37283$0",
            f"gloo {REFUSED}",
        ),
    ],
)
def test_unreachable_ports(line, summary):
    (found,) = verdicts(line)
    assert (found.kind, found.summary) == ("unreachable-port", summary)
    assert "port_range" in found.advice[0]


def test_a_loopback_address_points_to_the_hosts_file():
    (found,) = verdicts(NO_ROUTE.replace("192.0.2.14", "127.0.1.1"))
    assert "/etc/hosts" in found.advice[0]


@pytest.mark.parametrize(
    ("line", "kind", "advice"),
    [
        ("ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!", "no-gpu", "ddp-guard doctor"),
        ("MisconfigurationException: No supported gpu backend found!", "no-gpu", "ddp-guard doctor"),
        ("You requested gpu: [0, 1]\n But your machine only has: []", "no-gpu", "ddp-guard doctor"),
        (started(1), "single-process", "num_nodes"),
        (SENTRY, "sentry-retries", "offline=True"),
        ("The client socket has timed out after 600s while trying to connect to (gpu07, 29500).", "rendezvous", "PORT"),
        ("Timed out after 1801 seconds waiting for clients. 4/8 clients joined.", "rendezvous", "num_nodes"),
        ("torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError", "rendezvous", "num_nodes"),
        ("  Full report: ddp-guard explain ddp_guard/20260311-041052-4f2a", "guarded", "20260311-041052-4f2a"),
    ],
)
def test_each_fault_has_its_fix(line, kind, advice):
    (found,) = verdicts(line)
    assert found.kind == kind
    assert advice in found.advice[0]


@pytest.mark.parametrize(
    "line",
    [
        started(16),
        started(100, [0]),
        "GPU available: False, used: False",
        "NCCL INFO socketPollConnect: connect returned Connection refused, retrying (1/34) after sleep for 100 msec",
        "[W socket.cpp:601] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 99).",
        SENTRY.replace("/api/5288891/envelope/", "/api/models/bert"),
    ],
)
def test_what_a_healthy_job_prints_is_no_fault(line):
    assert verdicts(line) == []


def test_sentry_is_never_blamed_for_a_hang():
    timeout, sentry = verdicts(SENTRY * 2 + watchdog(1))
    assert (timeout.kind, sentry.summary) == ("nccl-timeout", "Sentry could not be reached (2 failed attempts)")
    assert "do not change training or validation" in sentry.meaning[0]
    assert "wandb" in sentry.meaning[1]
    assert "wandb" not in str(verdicts(SENTRY.replace("5288891", "42")))


TIMED_OUT = "The client socket has timed out after 60s while trying to connect to (gpu07, 294).\n"
UNRESOLVED = "[c10d] The IPv6 network addresses of (gpu07, 294) cannot be retrieved (gai error: -2 - unknown).\n"


def test_an_endpoint_that_nobody_serves_is_told_only_of_torchruns_rendezvous():
    (found,) = verdicts(TIMED_OUT + "RendezvousConnectionError: The connection to the C10d store has failed.")
    assert (found.kind, found.cause) == ("rendezvous", "rendezvous-unserved")
    assert verdicts(TIMED_OUT)[0].cause is None


def test_a_name_that_is_not_found_counts_only_if_the_job_got_no_further():
    assert [found.cause for found in verdicts(UNRESOLVED * 3)] == ["unknown-host"]
    assert [found.cause for found in verdicts(UNRESOLVED + "\n" * 9 + TIMED_OUT)] == ["unknown-host"]
    assert verdicts(UNRESOLVED + started(2)) == []


def test_a_connection_that_a_retry_made_is_no_fault():
    assert verdicts(TIMED_OUT + NO_ROUTE + started(2) + "step 1 loss 0.52\nstep 2 loss 0.41\n") == []


def test_another_librarys_warning_of_no_gpu_is_no_fault():
    warning = "E cuda_driver.cc:271] failed call to cuInit: no CUDA-capable device is detected\n"
    assert verdicts(warning + "GPU available: True (cuda), used: True\nstep 1\nstep 2\n") == []


@pytest.mark.parametrize("words", ["Socket Timeout", "wait timeout after 900000ms, keys: /none/role_info/1"])
def test_a_store_that_times_out_as_torchrun_gathers_its_nodes_is_a_failed_rendezvous(words):
    error = f"torch.distributed.DistStoreError: {words}"
    (found,) = verdicts(traceback(error, "_assign_worker_ranks"))
    assert (found.kind, found.summary) == ("rendezvous", "not all nodes joined torchrun's rendezvous in time")
    assert "rendezvous" not in [found.kind for found in verdicts(traceback(error, "_exit_barrier"))]
