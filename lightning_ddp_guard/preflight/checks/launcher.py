"""What the launcher's variables say, held against what the Trainer was told. Pure.

A ``contradiction`` stops the job. Each of its rules belongs to one launcher, and yields the problem that it sees, if
any. Where the processes may be meant to train apart, ``ignored`` gives a finding instead.
"""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from lightning_ddp_guard.compat.lightning.cluster import Launcher
from lightning_ddp_guard.preflight.records import Problem, startup_incident
from lightning_ddp_guard.records import Finding, Incident

Environ = Mapping[str, str]

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SPECIAL_STEPS = 0xFFFFFFF0  # from here up, SLURM's step ids are those of batch scripts and interactive shells
_JOB_NAME = (
    "Lightning ignores SLURM in a job named 'bash' or 'interactive', and `srun bash -c ...` names the job 'bash'. "
    "Pass --job-name=train to srun, or run `srun python ...` with no shell."
)


class LaunchPlan(Struct, frozen=True):
    """The Trainer's side. ``launcher`` is the cluster environment that Lightning uses, not the one it should."""

    launcher: Launcher
    devices: int
    num_nodes: int
    chosen: bool = False  # the script named that environment itself
    spawns: bool = False  # it starts its processes whatever LOCAL_RANK says

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    def __str__(self) -> str:
        return f"devices={self.devices}, num_nodes={self.num_nodes}"


def number(environ: Environ, *names: str) -> int | None:
    """The first of these variables that holds a whole number."""
    return next((int(text) for name in names if (text := environ.get(name, "").strip()).isdecimal()), None)


def contradiction(plan: LaunchPlan, environ: Environ) -> Incident | None:
    """Settings under which the job cannot be the one that was launched."""
    rank = number(environ, "SLURM_PROCID" if plan.launcher == Launcher.SLURM else "RANK")
    if rank is None:
        rank = (number(environ, "NODE_RANK") or 0) * plan.devices
    for rule in _RULES.get(plan.launcher, ()):
        for problem in rule(plan, environ):
            return startup_incident([rank], *problem)
    return None


def _starts_children(plan: LaunchPlan, environ: Environ) -> bool:
    return plan.spawns or "LOCAL_RANK" not in environ


def _pod_index(plan: LaunchPlan, environ: Environ) -> int | None:
    """Kubeflow starts one process in each pod, and sets the PET_ variables for a torchrun that should be that one."""
    return number(environ, "PET_NODE_RANK") if _starts_children(plan, environ) else None


def _world_size(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    size, rank = number(environ, "WORLD_SIZE"), number(environ, "RANK")
    if size is None or rank is None or size in (1, plan.world_size) or (plan.chosen and plan.num_nodes == 1):
        return
    if _starts_children(plan, environ):
        if size == plan.num_nodes:  # some schedulers count nodes, and leave the processes to Lightning
            return
        likely_per_node = size // (number(environ, "PET_NNODES") or size)
    else:
        fits = size % plan.devices == 0 and (number(environ, "LOCAL_RANK") or 0) < plan.devices
        likely_per_node = plan.devices if fits else size
    per_node = number(environ, "LOCAL_WORLD_SIZE") or max(1, likely_per_node)
    nodes = max(1, size // per_node)
    devices = "" if per_node in (1, plan.devices) else f"devices={per_node}, "
    summary = f"the launcher set WORLD_SIZE={size} and RANK={rank}, but the Trainer has {plan}"
    fix = f"Lightning reads neither variable. Set Trainer({devices}num_nodes={nodes})"
    if nodes > 1:
        fix += f", and give each node its own NODE_RANK: here NODE_RANK={_pod_index(plan, environ) or rank // per_node}"
        if plan.num_nodes == 1:
            summary += ", so each node would train alone"
    yield Problem(summary, f"{fix}. If this process is meant to run by itself, unset WORLD_SIZE.")


def _node_rank_unset(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    size, rank = number(environ, "WORLD_SIZE"), number(environ, "RANK") or 0
    node = _pod_index(plan, environ)
    if node is None:
        node = rank if size == plan.num_nodes else rank // plan.devices
    if size and node and plan.num_nodes > 1 and "NODE_RANK" not in environ and "GROUP_RANK" not in environ:
        yield Problem(
            f"the launcher set RANK={rank} but no NODE_RANK, so this node claims to be node 0 and rank 0 is claimed "
            "twice",
            f"Lightning reads NODE_RANK, not RANK. Give each node its own: here NODE_RANK={node}. Or start the script "
            "with torchrun.",
        )


def _local_rank_unset(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    size, rank = number(environ, "WORLD_SIZE"), number(environ, "RANK")
    if size != plan.world_size or not rank or "LOCAL_RANK" in environ or plan.chosen or plan.spawns:
        return
    if rank % plan.devices and (plan.num_nodes == 1 or rank != number(environ, "NODE_RANK", "GROUP_RANK")):
        per_node = f"NODE_RANK={rank}" if rank < plan.num_nodes else f"Trainer(num_nodes={size}) and NODE_RANK={rank}"
        yield Problem(
            f"the launcher set WORLD_SIZE={size} and RANK={rank} but no LOCAL_RANK, so this process would start "
            f"{plan.devices - 1} more of its own",
            f"If the launcher starts one process per device, set LOCAL_RANK={rank % plan.devices} for this one. If it "
            f"starts one per node, set {per_node}.",
        )


def _out_of_range(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    if (node := number(environ, "NODE_RANK", "GROUP_RANK") or 0) >= plan.num_nodes:
        yield Problem(
            f"NODE_RANK is {node}, but the Trainer has num_nodes={plan.num_nodes}",
            "NODE_RANK counts from 0 and stays below num_nodes. Set Trainer(num_nodes=...) to the number of nodes.",
        )


def _no_master_port(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    fix = "Set the same MASTER_ADDR and MASTER_PORT on every node, and a NODE_RANK of its own; or use torchrun or srun."
    if plan.num_nodes > 1 and "MASTER_PORT" not in environ and "STANDALONE_PORT" not in environ:
        yield Problem(
            f"the Trainer has num_nodes={plan.num_nodes}, but no launcher is in use and MASTER_PORT is not set, "
            "so the nodes cannot meet",
            _slurm_fix(plan, environ) or fix,
        )


def _torchrun(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    size = number(environ, "WORLD_SIZE")
    if size and size != plan.world_size and not plan.spawns:
        per_node = number(environ, "LOCAL_WORLD_SIZE") or size
        yield Problem(
            f"torchrun started WORLD_SIZE={size} processes, {per_node} per node, but the Trainer has {plan}",
            f"Set Trainer(devices={per_node}, num_nodes={size // per_node}), or change --nproc-per-node and --nnodes.",
        )


def _slurm(plan: LaunchPlan, environ: Environ) -> Iterator[Problem]:
    per_node = number(environ, "SLURM_NTASKS_PER_NODE") or plan.devices
    nodes = number(environ, "SLURM_NNODES") or plan.num_nodes
    if (per_node, nodes) != (plan.devices, plan.num_nodes) and not plan.spawns and not _is_interactive(environ):
        option = "tasks_per_node" if "SUBMITIT_EXECUTOR" in environ else "--ntasks-per-node"
        yield Problem(
            f"SLURM gave the job --nodes={nodes} and --ntasks-per-node={per_node}, but the Trainer has {plan}",
            f"Lightning needs one task per device. Set Trainer(devices={per_node}, num_nodes={nodes}), or ask SLURM "
            f"for {option}={plan.devices} on {plan.num_nodes} node{'s' * (plan.num_nodes > 1)}.",
        )


_RULES = {
    Launcher.LIGHTNING: (_world_size, _node_rank_unset, _local_rank_unset, _out_of_range, _no_master_port),
    Launcher.TORCHRUN: (_torchrun,),
    Launcher.SLURM: (_slurm,),
}


def _is_interactive(environ: Environ) -> bool:
    return environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def _in_step(environ: Environ) -> bool:
    step = number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    return step is not None and step < _SPECIAL_STEPS


def lacks_srun(environ: Environ) -> bool:
    """Whether this is a batch script's own process. mpirun can stand in for srun."""
    return not _in_step(environ) and number(environ, *_MPI_SIZES) is None


def detect(environ: Environ) -> Launcher:
    """The environment that Lightning picks when left alone."""
    if "TORCHELASTIC_RUN_ID" in environ:
        return Launcher.TORCHRUN
    if "SLURM_NTASKS" in environ and not _is_interactive(environ):
        return Launcher.SLURM
    return Launcher.LIGHTNING


def tasks_per_node_unset(environ: Environ) -> Incident | None:
    """Lightning refuses such a job, and hints the number of all tasks where that of one node's is wanted."""
    tasks = number(environ, "SLURM_NTASKS") or 1
    if detect(environ) != Launcher.SLURM or tasks == 1 or "SLURM_NTASKS_PER_NODE" in environ:
        return None
    nodes = number(environ, "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    per_node = max(1, tasks // nodes)
    fix = f"Ask for --nodes={nodes} --ntasks-per-node={per_node} (in submitit: tasks_per_node={per_node})"
    if "SUBMITIT_EXECUTOR" in environ:
        fix = f"Add tasks_per_node={per_node} to submitit's update_parameters()"
    return startup_incident(
        [number(environ, "SLURM_PROCID") or 0],
        f"SLURM runs {tasks} tasks on {nodes} node{'s' * (nodes > 1)} without --ntasks-per-node, which Lightning needs",
        f"{fix}, and set Trainer(devices={per_node}, num_nodes={nodes}). Use one task per device.",
    )


def _slurm_fix(plan: LaunchPlan, environ: Environ) -> str:
    """How to make Lightning see SLURM, or "" outside a SLURM job."""
    if not any(name in environ for name in ("SLURM_JOB_ID", "SLURM_NTASKS", "SLURM_JOB_NUM_NODES")):
        return ""
    nodes = number(environ, "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or plan.num_nodes
    if _is_interactive(environ):
        per_node = max(1, (number(environ, "SLURM_NTASKS") or nodes) // nodes)
        return f"{_JOB_NAME} Use --ntasks-per-node={per_node} and Trainer(devices={per_node}, num_nodes={nodes})."
    return f"Ask for --ntasks-per-node={plan.devices}, start with `srun python ...`, and set num_nodes={nodes}."


def ignored(plan: LaunchPlan, environ: Environ) -> Finding | None:
    """Processes that were launched together but train apart, which may be what was meant."""
    if plan.launcher != Launcher.LIGHTNING or plan.num_nodes > 1:
        return None
    if _starts_children(plan, environ) or plan.devices == 1:
        # A shell from salloc or `srun --pty` is the only task that runs, whatever SLURM_NTASKS says.
        tasks = number(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
        step = number(environ, "SLURM_STEP_ID") or 0
        if tasks > 1 and "SLURM_PROCID" in environ and "SLURM_PTY_PORT" not in environ and step < _SPECIAL_STEPS:
            fix = "Leave out the LightningEnvironment plugin." if plan.chosen else _slurm_fix(plan, environ)
            return _alone(f"SLURM counts {tasks} tasks", plan, fix)
        for name in _MPI_SIZES:
            if (size := number(environ, name) or 1) > 1:
                return _alone(f"MPI started {size} processes", plan, "Install mpi4py, so that Lightning sees MPI.")
    size = number(environ, "WORLD_SIZE") or 1
    if size not in (1, plan.world_size):
        return _alone(f"WORLD_SIZE is {size}", plan, "Set num_nodes, and give each node its own NODE_RANK.")
    nodes = number(environ, "SLURM_JOB_NUM_NODES") or 1
    if nodes > 1 and not _in_step(environ) and not _is_interactive(environ):
        return _alone(f"SLURM allocated {nodes} nodes", plan, _slurm_fix(plan, environ))
    return None


def _alone(evidence: str, plan: LaunchPlan, fix: str) -> Finding:
    return Finding(
        "launcher-ignored",
        f"{evidence}, but this process trains alone, as MEMBER: 1/{plan.world_size}",
        f"{fix} If they are meant to be separate runs, nothing is wrong.",
    )


def node_names(environ: Environ) -> tuple[str, ...]:
    """Expand a SLURM host list such as ``gpu[08-10,15],login``."""
    listing = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_NODELIST", "")
    return tuple(name for entry in re.findall(r"(?:[^,\s\[]|\[[^]]*])+", listing) for name in _expand(entry))


def _expand(entry: str) -> list[str]:
    match = re.fullmatch(r"(.*?)\[([\d,-]+)](.*)", entry)
    if not match:
        return [entry]
    numbers = [
        str(value).zfill(len(low))
        for low, high in re.findall(r"(\d+)(?:-(\d+))?", match[2])
        for value in range(int(low), int(high or low) + 1)
    ]
    return [f"{match[1]}{text}{rest}" for text in numbers for rest in _expand(match[3])]
