import random

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_ddp_guard.compat.lightning.cluster import Launcher, launcher_of
from lightning_ddp_guard.preflight.checks import launcher
from lightning_ddp_guard.preflight.checks.launcher import LaunchPlan


def environ(text):
    return dict(pair.split("=", 1) for pair in text.split())


def plan(devices=1, num_nodes=1, kind=Launcher.LIGHTNING, **options):
    return LaunchPlan(kind, devices, num_nodes, **options)


@pytest.mark.parametrize(
    ("trainer", "variables", "fix"),
    [
        (plan(), "WORLD_SIZE=2 RANK=1", "Trainer(num_nodes=2), and give each node its own NODE_RANK: here NODE_RANK=1"),
        (plan(), "WORLD_SIZE=2 RANK=0", "Trainer(num_nodes=2), and give each node its own NODE_RANK: here NODE_RANK=0"),
        (
            plan(8),
            "WORLD_SIZE=3 RANK=2",
            "Trainer(num_nodes=3), and give each node its own NODE_RANK: here NODE_RANK=2",
        ),
        (
            plan(4),
            "WORLD_SIZE=8 RANK=5 LOCAL_RANK=1",
            "Trainer(num_nodes=2), and give each node its own NODE_RANK: here NODE_RANK=1",
        ),
        (plan(), "WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", "Trainer(devices=4, num_nodes=2)"),
        (plan(), "WORLD_SIZE=2 RANK=1 LOCAL_RANK=1", "Trainer(devices=2, num_nodes=1)"),
        (plan(1, 2), "WORLD_SIZE=2 RANK=1", "here NODE_RANK=1"),
        (plan(8, 4), "WORLD_SIZE=4 RANK=3", "here NODE_RANK=3"),
        (plan(8, 4), "WORLD_SIZE=32 RANK=17 LOCAL_RANK=1", "here NODE_RANK=2"),
        (plan(4), "WORLD_SIZE=4 RANK=3", "LOCAL_RANK=3"),
        (plan(1, 2), "NODE_RANK=2 MASTER_PORT=1", "counts from 0"),
        (plan(1, 2), "NODE_RANK=1", "MASTER_ADDR and MASTER_PORT"),
        (plan(1, 2), "SLURM_JOB_NAME=bash SLURM_NTASKS=2 SLURM_NNODES=2", "--job-name"),
        (plan(4, 2), "SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=2", "--ntasks-per-node=4, start with `srun"),
        (plan(2, 1, Launcher.TORCHRUN), "WORLD_SIZE=6 LOCAL_WORLD_SIZE=2", "Trainer(devices=2, num_nodes=3)"),
        (plan(4, 1, Launcher.SLURM), "SLURM_NTASKS_PER_NODE=4 SLURM_NNODES=2", "Trainer(devices=4, num_nodes=2)"),
        (plan(8, 1, Launcher.SLURM), "SLURM_NTASKS_PER_NODE=1 SUBMITIT_EXECUTOR=slurm", "tasks_per_node=8"),
    ],
)
def test_a_contradiction_comes_with_its_fix(trainer, variables, fix):
    assert fix in launcher.contradiction(trainer, environ(variables)).advice


@pytest.mark.parametrize(
    ("trainer", "variables"),
    [
        (plan(4), ""),
        (plan(4), "WORLD_SIZE=1 RANK=0"),
        (plan(4), "WORLD_SIZE=4 RANK=0 LOCAL_RANK=3 NODE_RANK=0"),  # a child of Lightning's launcher
        (plan(8, 2), "WORLD_SIZE=2 RANK=1 NODE_RANK=1 MASTER_PORT=1"),  # the scheduler counts nodes
        (plan(8, 2), "WORLD_SIZE=16 RANK=1 NODE_RANK=1 LOCAL_RANK=5 MASTER_PORT=1"),  # and a child there
        (plan(8, 2), "WORLD_SIZE=16 RANK=1 NODE_RANK=1 MASTER_PORT=1"),
        (plan(), "WORLD_SIZE= RANK=none"),
        (plan(), "SLURM_JOB_NAME=bash SLURM_NTASKS=8 SLURM_PTY_PORT=4000 SLURM_PROCID=0"),
        (plan(), "SLURM_JOB_NAME=interactive SLURM_NTASKS=8 SLURM_STEP_ID=4294967290 SLURM_PROCID=0"),
        (plan(), "SLURM_JOB_NAME=interactive SLURM_NTASKS=8 SLURM_JOB_ID=7"),  # salloc's own shell
        (plan(1, 1, Launcher.OTHER), "WORLD_SIZE=8 RANK=5"),
        (plan(4, 2, Launcher.SLURM), "SLURM_NTASKS_PER_NODE=4 SLURM_NNODES=2 WORLD_SIZE=3 RANK=1"),
    ],
)
def test_settings_that_work_under_stock_lightning_pass_in_silence(trainer, variables):
    assert launcher.contradiction(trainer, environ(variables)) is None
    assert launcher.ignored(trainer, environ(variables)) is None


@pytest.mark.parametrize(
    ("trainer", "variables", "words"),
    [
        (plan(), "SLURM_JOB_NAME=bash SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_STEP_ID=0 SLURM_PROCID=0", "--job-name"),
        (plan(), "SLURM_JOB_NAME=bash SLURM_NTASKS=2 SLURM_PROCID=1", "MEMBER: 1/1"),
        (plan(), "WORLD_SIZE=2", "WORLD_SIZE is 2"),
        (plan(chosen=True), "WORLD_SIZE=2 RANK=1", "WORLD_SIZE is 2"),
        (plan(), "OMPI_COMM_WORLD_SIZE=4", "mpi4py"),
        (plan(2), "SLURM_JOB_NUM_NODES=3", "SLURM allocated 3 nodes"),
        (plan(1, 1, Launcher.SLURM), "SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1", None),
    ],
)
def test_training_alone_is_a_finding_where_it_may_be_meant(trainer, variables, words):
    assert launcher.contradiction(trainer, environ(variables)) is None
    finding = launcher.ignored(trainer, environ(variables))
    assert words in str(finding) if words else finding is None


def test_the_fix_leads_to_the_rank_that_the_launcher_meant():
    generator = random.Random(5)
    for _ in range(300):
        devices, nodes = generator.randint(1, 8), generator.randint(2, 9)
        rank = generator.randrange(devices * nodes)
        node, local = divmod(rank, devices)
        variables = environ(f"WORLD_SIZE={devices * nodes} RANK={rank} LOCAL_RANK={local} MASTER_PORT=1")
        advice = launcher.contradiction(plan(devices), variables).advice
        assert f"num_nodes={nodes})" in advice
        assert f"NODE_RANK={node}." in advice
        assert launcher.contradiction(plan(devices, nodes), {**variables, "NODE_RANK": str(node)}) is None


def test_the_hint_for_tasks_per_node_counts_one_node():
    variables = environ("SLURM_NTASKS=16 SLURM_NNODES=4")
    assert "--nodes=4 --ntasks-per-node=4" in launcher.tasks_per_node_unset(variables).advice
    for harmless in ("SLURM_NTASKS_PER_NODE=4", "TORCHELASTIC_RUN_ID=x", "SLURM_JOB_NAME=bash", "SLURM_NTASKS=1"):
        assert launcher.tasks_per_node_unset(variables | environ(harmless)) is None


@pytest.mark.parametrize(
    ("variables", "lacking"),
    [("", True), ("SLURM_STEP_ID=4294967291", True), ("SLURM_STEP_ID=0", False), ("OMPI_COMM_WORLD_SIZE=2", False)],
)
def test_lacks_srun(variables, lacking):
    assert launcher.lacks_srun(environ(variables)) is lacking


@pytest.mark.parametrize(
    ("listing", "names"),
    [
        ("", ""),
        ("a,b", "a b"),
        ("gpu[08-10,15],login", "gpu08 gpu09 gpu10 gpu15 login"),
        ("r[1-2]n[1-2].x", "r1n1.x r1n2.x r2n1.x r2n2.x"),
    ],
)
def test_node_names(listing, names):
    assert launcher.node_names({"SLURM_NODELIST": listing}) == tuple(names.split())


def test_a_kubeflow_pod_is_told_to_set_node_rank_or_use_torchrun():
    pod = environ("WORLD_SIZE=8 RANK=1 PET_NODE_RANK=1 PET_NNODES=2 PET_NPROC_PER_NODE=4 MASTER_PORT=1")
    advice = launcher.contradiction(plan(4, 2), pod).advice
    assert "NODE_RANK=1" in advice and "torchrun" in advice
    assert "LOCAL_RANK" not in advice and "num_nodes=8" not in advice


def test_an_environment_that_reads_the_variables_itself_as_on_sagemaker_is_not_second_guessed():
    sagemaker = LightningEnvironment()
    assert launcher_of(sagemaker) is Launcher.LIGHTNING
    sagemaker.world_size, sagemaker.global_rank = lambda: 2, lambda: 1
    variables = environ("WORLD_SIZE=2 RANK=1 LOCAL_RANK=0 MASTER_PORT=1")
    assert launcher.contradiction(plan(1, 2), variables) is not None
    assert launcher.contradiction(plan(1, 2, launcher_of(sagemaker)), variables) is None
