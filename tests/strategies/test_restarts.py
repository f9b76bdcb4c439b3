"""torchrun's store outlives a restart."""

import os

import torch.distributed as dist

from tests.harness import free_port, run_ranks, trainer
from tests.models import Scripted, loader


def attempt():
    trainer().fit(Scripted(), loader(4))
    store = dist.distributed_c10d._get_default_store()
    is_stale = store.check([f"left by {os.environ['RANK']}"])
    store.set(f"left by {os.environ['RANK']}", "an address")
    return is_stale


def test_an_attempt_sees_none_of_the_backends_keys_from_the_one_before():
    agent = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
    env = {"MASTER_PORT": str(agent.port), "TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RESTART_COUNT": "0"}
    assert [run_ranks(attempt, env=env, timeout=40).values for _ in range(2)] == [[False, False]] * 2
