"""The start-up times in docs/performance.md. As root: python -m tests.cluster.measure"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.hosts import on_both, two_hosts

PAIRS = 15


def rank_main(mode):
    import os

    import torch.distributed as dist
    from lightning.pytorch import Trainer
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.strategies import DDPStrategy

    from lightning_ddp_guard import GuardedDDP, GuardError

    rank = int(os.environ["NODE_RANK"])
    starting_line = dist.TCPStore("node0", 29499, 2, rank == 0)
    seconds = {DDPStrategy: [], GuardedDDP: []}
    turns = [GuardedDDP] if mode == "blocked" else [DDPStrategy, GuardedDDP, GuardedDDP, DDPStrategy] * PAIRS
    for turn, kind in enumerate(turns[: 2 * PAIRS]):
        os.environ["MASTER_PORT"] = str(29500 + turn)
        trainer = Trainer(accelerator="cpu", num_nodes=2, strategy=kind(), logger=False, limit_val_batches=1)
        starting_line.set(f"{turn}/{rank}", "")
        starting_line.wait([f"{turn}/{1 - rank}"])
        start = time.perf_counter()
        try:
            trainer.validate(BoringModel(), verbose=False)
        except GuardError:
            return print(f"\nFIGURE stopped after {time.perf_counter() - start:.1f} s")
        seconds[kind].append(time.perf_counter() - start)
        dist.destroy_process_group()
    stock, guarded = (statistics.median(times) for times in seconds.values())
    return print(f"\nFIGURE stock {stock:.3f} s, guarded {guarded:.3f} s, ratio {guarded / stock:.1f}")


def main():
    for firewall in (None, "reject", "drop"):
        with tempfile.TemporaryDirectory() as folder, two_hosts(Path(folder)) as hosts:
            for host in hosts if firewall else ():
                host.firewall(firewall, "29499-29500")
            mode = "blocked" if firewall else "healthy"
            jobs = on_both(hosts, "python", "-m", __spec__.name, mode, PYTHONPATH=Path(__file__).parents[2])
            for host, job in zip(hosts, jobs, strict=True):
                print(firewall or "healthy", host.name, job.succeeds().partition("FIGURE ")[2].splitlines()[0])


if __name__ == "__main__":
    rank_main(sys.argv[1]) if sys.argv[1:] else main()
