"""A fault stops the job and names its rank, and the job can come back from it."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from tests.harness import run_ranks
from tests.models import marked_line
from tests.promises.jobs import CLASSES, cuda_only, fit, keep_busy

# A first step on a GPU loads kernels, which takes seconds.
LIMITS = {"cpu": {"stage_timeouts": {"train": 3}}, "cuda": {"stage_timeouts": {"train": 15}}}


def is_due(module):
    """Rank 1's fourth training step."""
    return (module.global_rank, module.global_step) == (1, 3)


def verdict(outcome):
    assert outcome.incident, outcome.output
    return outcome.incident["kind"], outcome.incident["culprits"]


def is_rescued(outcome):
    return any(name.endswith("rescue.ckpt") for name in outcome.reports)


def gathers_more(module, logits, labels):
    module.all_gather(labels.repeat(2 if (module.global_rank, module.current_epoch) == (1, 1) else 1))  # here


def test_a_mismatch_is_named_with_its_line_and_rescued(device):
    outcome = run_ranks(fit, None, gathers_more, ranks=3, device=device)
    assert verdict(outcome) == ("mismatch", [1]), outcome.output
    assert outcome.incident["location"] == {"file": __file__, "line": marked_line(gathers_more)}
    assert outcome.errors == dict.fromkeys(range(3), "GuardError")  # so the backend never saw the doomed call
    assert is_rescued(outcome), outcome.output


def out_of_memory_in_forward(module, logits, labels):
    if is_due(module):
        logits.new_empty(2**50)  # here


def out_of_memory_in_backward(module, logits, labels):
    if is_due(module):
        logits.register_hook(lambda gradient: gradient.new_empty(2**50))


def while_its_device_is_busy(module, logits, labels):
    if is_due(module):
        keep_busy(module.device, 8 if module.on_gpu else 0.5)
        raise ValueError("corrupt sample")  # here


def after_send_and_recv(module, logits, labels):
    (dist.recv if module.global_rank else dist.send)(labels.clone(), 1 - module.global_rank)
    if is_due(module):
        raise ValueError("corrupt sample")  # here


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        pytest.param(out_of_memory_in_forward, "memory", id="out of memory"),
        pytest.param(while_its_device_is_busy, "ValueError", id="device busy"),
        pytest.param(after_send_and_recv, "ValueError", id="after send and recv"),
    ],
)
def test_a_rank_that_raises_is_named_with_its_line_and_rescued(device, fault, words):
    outcome = run_ranks(fit, fault, device=device)
    assert verdict(outcome) == ("rank_failed", [1]), outcome.output
    assert outcome.incident["location"] == {"file": __file__, "line": marked_line(fault)}
    assert words in outcome.incident["summary"] + outcome.incident["advice"]
    assert is_rescued(outcome), outcome.output


def test_a_rank_out_of_memory_in_backward_is_named_and_rescued(device):
    outcome = run_ranks(fit, out_of_memory_in_backward, device=device)
    assert verdict(outcome) == ("rank_failed", [1]), outcome.output
    assert is_rescued(outcome), outcome.output


def label_out_of_range(module, logits, labels):
    """On CUDA the loss's kernel asserts, and the host hears of it later and elsewhere."""
    if module.global_rank == 1 and module.global_step >= 3:
        labels.fill_(CLASSES)


def test_a_label_out_of_range_in_training_names_its_rank(device):
    outcome = run_ranks(fit, label_out_of_range, device=device)
    assert verdict(outcome)[1] == [1], outcome.output


def test_a_label_out_of_range_in_validation_names_its_rank_and_is_rescued(device):
    outcome = run_ranks(fit, None, label_out_of_range, device=device)
    assert verdict(outcome)[1] == [1], outcome.output
    assert is_rescued(outcome), outcome.output


def reduces_a_cpu_tensor(module, logits, labels):
    dist.all_reduce(torch.zeros((), device="cpu" if module.global_rank == 1 else module.device))  # here


@cuda_only
def test_a_cpu_tensor_in_a_collective_is_named_with_its_line_and_rescued(device):
    outcome = run_ranks(fit, None, reduces_a_cpu_tensor, device=device)
    assert verdict(outcome)[1] == [1], outcome.output
    assert outcome.incident["location"] == {"file": __file__, "line": marked_line(reduces_a_cpu_tensor)}
    assert is_rescued(outcome), outcome.output


def stuck_on_the_host(module, logits, labels):
    if is_due(module):
        time.sleep(600)  # here


def test_a_stuck_step_is_named_with_its_line_and_rescued(device, tmp_path):
    outcome = run_ranks(fit, stuck_on_the_host, None, LIMITS[device], device=device, folder=tmp_path)
    assert verdict(outcome) == ("stall", [1]), outcome.output
    assert outcome.incident["location"] == {"file": __file__, "line": marked_line(stuck_on_the_host)}
    (path,) = tmp_path.glob("reports/*/rescue.ckpt")
    state = torch.load(path, weights_only=False)
    assert (state["global_step"], {each.device.type for each in state["state_dict"].values()}) == (3, {"cpu"})


def stuck_in_backward(module, logits, labels):
    def hook(gradient):
        time.sleep(600)  # here

    if module.global_step == 3:
        logits.register_hook(hook)


def test_a_stuck_backward_is_named_with_its_line(device):
    """On CUDA it runs on a thread of autograd's."""
    outcome = run_ranks(fit, stuck_in_backward, None, LIMITS[device], ranks=1, device=device)
    assert verdict(outcome) == ("stall", [0]), outcome.output
    assert outcome.incident["location"]["line"] == marked_line(stuck_in_backward)


def stuck_in_a_kernel(module, logits, labels):
    if is_due(module):
        keep_busy(module.device, 120)


def test_a_stuck_kernel_names_its_rank_alone(device):
    outcome = run_ranks(fit, stuck_in_a_kernel, None, LIMITS[device], device=device)
    assert verdict(outcome) == ("stall", [1]), outcome.output


def stuck_on_every_device(module, logits, labels):
    if module.global_step == 3:
        copy = logits.detach().clone()
        keep_busy(module.device, 120)
        dist.all_reduce(copy)
        copy.cpu()


@cuda_only
def test_a_hang_on_every_device_is_seen_in_the_flight_recorder(device):
    env = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
    outcome = run_ranks(fit, stuck_on_every_device, None, LIMITS[device], device=device, env=env)
    assert verdict(outcome)[0] == "stall", outcome.output
    assert "the devices of ranks 0-1 have not come to the next collective" in outcome.incident["summary"]
    assert outcome.incident["rescue"].endswith("has a blocked device.")


def killed(module, logits, labels):
    if is_due(module):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_rank_is_named(device):
    outcome = run_ranks(fit, killed, device=device)
    assert verdict(outcome) == ("rank_lost", [1]), outcome.output


def raises_after_a_forward(module, logits, labels):
    if (module.global_rank, module.global_step) == (1, 8):
        raise ValueError("corrupt sample")


def resumable(fault=None):
    return fit(fault, guard={"resume": True}, precision="16-mixed", deterministic=True)


def test_a_resume_after_an_error_gives_the_weights_and_buffers_of_an_unbroken_run(device, tmp_path):
    (unbroken, steps), _ = run_ranks(resumable, device=device).values
    broken = run_ranks(resumable, raises_after_a_forward, device=device, folder=tmp_path)
    assert is_rescued(broken), broken.output
    resumed = run_ranks(resumable, device=device, folder=tmp_path)
    assert resumed.codes == [0, 0], resumed.output
    assert resumed.returned[0] == (unbroken, steps - 8)
