"""The strategy's part of the start-up checks, in the order in which Lightning gets to them.

1. ``GuardedDDP()``: the C helper for ``port_range``, and GPUs that were allocated but cannot be seen.
2. ``Trainer()``: the reasons behind the two errors that its constructor is about to raise.
3. A Trainer call, before any process is started: the launcher's variables against the Trainer's arguments.
4. ``setup_distributed``: the port range, the roll call, and a watch over ``init_process_group``.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import GuardError, warn_user
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning import cluster
from lightning_ddp_guard.compat.lightning.strategy import STARTUP_CHECKS, backend_of, launches_workers
from lightning_ddp_guard.preflight.checks import gpus, launcher
from lightning_ddp_guard.preflight.checks.launcher import number
from lightning_ddp_guard.preflight.network import ports
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import (
    GPU_CHECK,
    CheckResult,
    CheckStatus,
    Library,
    Placement,
    Problem,
    libraries,
)
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.preflight.rollcall.process_group import watching_init
from lightning_ddp_guard.records import Incident, Stage
from lightning_ddp_guard.records.wording import printable
from lightning_ddp_guard.reporting.events import emit_finding
from lightning_ddp_guard.reporting.folder import next_run_folder

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy

_STORELESS = ("mpi", "fake")  # backends that meet without a store, and so have no roll call


class StartupChecks:
    """One strategy's checks, and pickled with it."""

    def __init__(self, strategy: "DDPStrategy", settings: Settings, default_limit: float) -> None:
        self._strategy, self._settings = strategy, settings
        self._limit = settings.limit(Stage.STARTUP) or default_limit
        self._available = self._awaits_launch = STARTUP_CHECKS.is_available(strategy)
        self._environment_chosen = strategy.cluster_environment is not None
        self._accelerator_asked = ""
        self._gpu_cause: Problem | None = None
        self._roll_called = False
        if settings.port_range:
            ports.helper(settings.port_range)
        if (gpus.allocated(os.environ) or self._asks_for_nccl()) and not torch.cuda.device_count():
            self._explain_gpus("a GPU is expected")
        # A plugins=[SLURMEnvironment()] raises before the Trainer's constructor is even entered.
        if "SUBMITIT_EXECUTOR" in os.environ and not self._environment_chosen:
            incident = launcher.tasks_per_node_unset(os.environ)
            if incident and not number(os.environ, "SLURM_LOCALID"):
                warn_user(printable(f"{incident.summary}. {incident.advice}"))

    def trainer_being_built(self, arguments: Mapping[str, Any], report_dir: str) -> None:
        """In the Trainer's constructor, which was given ``arguments``."""
        plugins, accelerator = arguments.get("plugins"), arguments.get("accelerator")
        if not isinstance(plugins, list | tuple):
            plugins = [plugins]
        self._environment_chosen |= any(map(cluster.is_environment, plugins))
        self._accelerator_asked = accelerator if isinstance(accelerator, str) else type(accelerator).__name__
        if self._accelerator_asked in ("gpu", "cuda", "CUDAAccelerator") and not torch.backends.mps.is_available():
            needed = max(gpus.requested(arguments.get("devices")), number(os.environ, "SLURM_NTASKS_PER_NODE") or 1)
            if torch.cuda.device_count() < needed:
                # Lightning raises next. Its error stands, since scripts catch it to fall back on the CPU.
                self._explain_gpus("the Trainer asks for GPUs")
        if not self._environment_chosen and (incident := launcher.tasks_per_node_unset(os.environ)):
            self._roll_call(_launched_as(incident), report_dir).withdraw(incident, patience=0)

    def before_launch(self, report_dir: str) -> None:
        """As the first Trainer call begins. Later calls find the variables as Lightning has rewritten them."""
        is_first, self._awaits_launch, strategy = self._awaits_launch, False, self._strategy
        if not is_first or (dist.is_available() and dist.is_initialized()):
            return
        spawns = launches_workers(strategy)
        plan = launcher.LaunchPlan(
            self._launcher(), strategy.num_processes, strategy.num_nodes, self._environment_chosen, spawns
        )
        if incident := launcher.contradiction(plan, os.environ):
            patience = 0.0  # torchrun and SLURM give every process the same counts, so each finds the fault by itself
            if plan.launcher is cluster.Launcher.LIGHTNING:
                # Where the Trainer expects other nodes, they may have passed this check and be waiting.
                patience = TIMING.startup_grace if plan.num_nodes > 1 else TIMING.lone_grace
            self._roll_call(_launched_as(incident), report_dir).withdraw(incident, patience)
        if (finding := launcher.ignored(plan, os.environ)) and strategy.global_rank == 0:
            emit_finding(finding, next_run_folder(report_dir))

    @contextlib.contextmanager
    def setting_up_device(self, report_dir: str) -> Iterator[None]:
        """Around ``setup_environment``: a GPU that fails before the roll call is explained to the other ranks too."""
        self._roll_called = False
        try:
            yield
        except Exception as error:
            if self._available and not self._roll_called and (incident := self._blame_gpus(error)):
                self._roll_call(self._placement(), report_dir).withdraw(incident)
            raise

    @contextlib.contextmanager
    def making_process_group(self, report_dir: str) -> Iterator[None]:
        """Around ``setup_distributed``."""
        self._awaits_launch, self._roll_called = False, True
        with contextlib.ExitStack() as checks:
            if self._available and dist.is_available() and dist.is_initialized():
                self._confine_late()
            elif self._available and dist.is_available():
                self._strategy.set_world_ranks()
                self._find_idle_gpus(report_dir)
                if (place := self._placement()).backend not in _STORELESS:
                    call = checks.enter_context(self._roll_call(place, report_dir))
                    call.run()
                    checks.enter_context(watching_init(call, self._blame_gpus))
            yield

    # The roll call

    def _launcher(self) -> cluster.Launcher:
        return cluster.launcher_of(self._strategy.cluster_environment)

    def _placement(self) -> Placement:
        environment, slurm = self._strategy.cluster_environment, self._launcher() is cluster.Launcher.SLURM
        assert environment is not None
        return Placement(
            environment.global_rank(),
            environment.world_size(),
            environment.main_address,
            int(environment.main_port),
            backend_of(self._strategy),
            per_node=max(1, self._strategy.num_processes),
            port_range=self._settings.port_range,
            node_names=launcher.node_names(os.environ) if slurm else (),
            lacks_srun=slurm and launcher.lacks_srun(os.environ),
        )

    def _roll_call(self, place: Placement, report_dir: str) -> RollCall:
        checks = [CheckResult(GPU_CHECK, CheckStatus.WARN, *self._gpu_cause)] if self._gpu_cause else []
        return RollCall(place, Publisher(report_dir), self._settings.warn_after, self._limit, checks)

    def _confine_late(self) -> None:
        chosen = self._settings.port_range
        if chosen and not ports.is_confined(chosen):
            ports.confine(chosen)
            if self._strategy.global_rank == 0:
                warn_user(
                    f"The process group was made before the Trainer call, so port_range {ports.name_range(chosen)} "
                    "covers only the listeners that open from now on. Under Ray, pass it to GuardedTorchConfig."
                )

    # GPUs

    def _asks_for_nccl(self) -> bool:
        return libraries(getattr(self._strategy, "process_group_backend", None) or "") == (Library.NCCL,)

    def _explain_gpus(self, expectation: str) -> None:
        """Warn once, on the first process of each node."""
        if self._gpu_cause or number(os.environ, "LOCAL_RANK", "SLURM_LOCALID"):
            return
        self._gpu_cause = cause = gpus.diagnose(gpus.examine(), os.environ)
        if cause:
            text = f"ddp-guard: on {socket.gethostname()} {expectation}, but {cause.summary}. {cause.fix}"
            warn_user(printable(text))

    def _blame_gpus(self, error: Exception) -> Incident | None:
        on_gpu = any(device.type == "cuda" for device in self._strategy.parallel_devices or ())
        if isinstance(error, GuardError) or not (on_gpu or self._asks_for_nccl()):
            return None
        return gpus.blame(error, self._strategy.global_rank)

    def _find_idle_gpus(self, report_dir: str) -> None:
        # Under another launcher, such as Ray, the node's other GPUs are not this Trainer's to use.
        if self._strategy.global_rank != 0 or self._launcher() is cluster.Launcher.OTHER:
            return
        given, on_cpu = gpus.allocated(os.environ), self._strategy.root_device.type == "cpu"
        if not given and on_cpu and self._accelerator_asked == "auto":
            given = gpus.listed(os.environ)
        cause = None
        if given and on_cpu and not torch.cuda.device_count():
            self._gpu_cause = cause = self._gpu_cause or gpus.diagnose(gpus.examine(), os.environ)
        if finding := gpus.unused(given, 0 if on_cpu else self._strategy.num_processes, cause):
            emit_finding(finding, next_run_folder(report_dir))


def _launched_as(incident: Incident) -> Placement:
    """The place that the launcher meant for the process that has found ``incident``."""
    rank, address = incident.culprits[0], os.environ.get("MASTER_ADDR", "127.0.0.1")
    port = number(os.environ, "MASTER_PORT")
    if port and port < 2**16:
        return Placement(rank, max(2, number(os.environ, "WORLD_SIZE") or 2), address, port, backend="")
    # There is nobody to tell. The port then only tells jobs apart, so that each node of a job prints once.
    return Placement(rank, 1, address, port or number(os.environ, "SLURM_JOB_ID") or os.getpid(), backend="")
