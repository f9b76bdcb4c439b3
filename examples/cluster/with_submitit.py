"""Submit train.py to SLURM with submitit. Run it from this folder: python with_submitit.py [--gpus N]"""

import argparse

import submitit


def task(num_nodes, devices):
    from train import train  # imported in the job, so that the login node needs no torch

    return train(num_nodes, devices)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--gpus", type=int, default=0, help="per node")
    options = parser.parse_args()
    devices = options.gpus or 1

    executor = submitit.AutoExecutor(folder="submitit_logs", cluster="slurm")
    # Lightning needs tasks_per_node, equal to the Trainer's devices, and every GPU of a node visible to every task.
    executor.update_parameters(nodes=options.nodes, tasks_per_node=devices, timeout_min=10)
    if options.gpus:
        executor.update_parameters(gpus_per_node=options.gpus)
    print("val_loss per task:", executor.submit(task, options.nodes, devices).results())
