"""The strategy's part of the start-up checks, in the order in which Lightning gets to them.

1. ``GuardedDDP()``: the C helper for ``port_range``, and GPUs that were allocated but cannot be seen.
2. ``Trainer()``: the reasons behind the two errors that its constructor is about to raise.
3. A Trainer call, before any process is started: the launcher's variables against the Trainer's arguments.
4. ``setup_distributed``: the port range, the roll call, and a watch over ``init_process_group``.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.lightning.cluster import is_environment, launcher_of, lightning_version
from lightning_ddp_guard.compat.lightning.strategy import launches_workers
from lightning_ddp_guard.preflight import gpus, launchers, ports
from lightning_ddp_guard.preflight.clock import GRACE_S
from lightning_ddp_guard.preflight.forming import forming
from lightning_ddp_guard.preflight.launchers import number
from lightning_ddp_guard.preflight.records import Check, Seat, libraries
from lightning_ddp_guard.preflight.rollcall import RollCall
from lightning_ddp_guard.preflight.versions import versions
from lightning_ddp_guard.preflight.voice import Voice
from lightning_ddp_guard.records.incident import Incident

_STORELESS = ("mpi", "fake")


class StartupChecks:
    """It is pickled with the strategy. ``listener`` is told of an incident once for the job."""

    def __init__(
        self, strategy: Any, settings: Settings, default_limit: float, listener: Callable[[Incident], None]
    ) -> None:
        self._strategy, self._settings, self._default_limit, self._listener = (
            strategy,
            settings,
            default_limit,
            listener,
        )
        self._awaits_launch = True
        self._environment_chosen = strategy.cluster_environment is not None
        self._accelerator_asked = ""
        self._gpu_cause: gpus.Cause | None = None
        self._roll_called = False
        if settings.port_range:
            ports.helper(settings.port_range)
        if (gpus.allocated(os.environ) or self._asks_for_nccl()) and not torch.cuda.device_count():
            self._explain_gpus("a GPU is expected")
        # A plugins=[SLURMEnvironment()] raises before the Trainer's constructor is even entered.
        if "SUBMITIT_EXECUTOR" in os.environ and not self._environment_chosen:
            incident = launchers.tasks_per_node_unset(os.environ)
            if incident and not number(os.environ, "SLURM_LOCALID"):
                Voice("").caution(f"{incident.summary}. {incident.advice}")

    @contextlib.contextmanager
    def setting_up_device(self, report_dir: str) -> Iterator[None]:
        """Around ``setup_environment``: a GPU that fails before the roll call is explained to the other ranks too."""
        self._roll_called = False
        try:
            yield
        except Exception as error:
            if not self._roll_called and (incident := self._blame_gpus(error)):
                self._withdraw(incident, self._seat(), report_dir)
            raise

    @contextlib.contextmanager
    def making_process_group(self, report_dir: str) -> Iterator[None]:
        """Around ``setup_distributed``."""
        self._awaits_launch, self._roll_called = False, True
        with contextlib.ExitStack() as checks:
            if dist.is_available() and dist.is_initialized():
                self._confine_late()
            elif dist.is_available():
                self._strategy.set_world_ranks()
                self._find_idle_gpus()
                if (seat := self._seat()).backend not in _STORELESS:
                    call = checks.enter_context(self._roll_call(seat, report_dir))
                    call.start()
                    checks.enter_context(forming(call, self._blame_gpus))
            yield

    # The Trainer's constructor

    def trainer_being_built(self, arguments: Mapping[str, Any], report_dir: str) -> None:
        plugins = arguments.get("plugins")
        self._environment_chosen |= any(
            map(is_environment, plugins if isinstance(plugins, list | tuple) else [plugins])
        )
        accelerator = arguments.get("accelerator")
        self._accelerator_asked = accelerator if isinstance(accelerator, str) else type(accelerator).__name__
        if self._accelerator_asked in ("gpu", "cuda", "CUDAAccelerator") and not torch.backends.mps.is_available():
            devices, seen = arguments.get("devices"), torch.cuda.device_count()
            wanted = len(devices) if isinstance(devices, list) else int(str(devices)) if str(devices).isdecimal() else 1
            if seen < wanted or seen < (number(os.environ, "SLURM_NTASKS_PER_NODE") or 1):
                # Lightning raises next. Its error stands, since scripts catch it to fall back on the CPU.
                self._explain_gpus("the Trainer asks for GPUs")
        if not self._environment_chosen and (incident := launchers.tasks_per_node_unset(os.environ)):
            self._withdraw(incident, self._outside_seat(incident), report_dir, 0)

    # The launcher

    def before_launch(self, report_dir: str) -> None:
        is_first, self._awaits_launch = self._awaits_launch, False
        if not is_first or (dist.is_available() and dist.is_initialized()):
            return
        plan = launchers.Plan(
            launcher_of(self._strategy.cluster_environment),
            self._strategy.num_processes,
            self._strategy.num_nodes,
            chosen=self._environment_chosen,
            spawns=launches_workers(self._strategy),
        )
        if incident := launchers.contradiction(plan, os.environ):
            # Where the Trainer expects other nodes, they may have passed this check and be waiting.
            patience = 0 if plan.launcher != "lightning" else GRACE_S if plan.num_nodes > 1 else 1
            self._withdraw(incident, self._outside_seat(incident), report_dir, patience)
        if (finding := launchers.ignored(plan, os.environ)) and self._strategy.global_rank == 0:
            finding.warn()

    def _outside_seat(self, incident: Incident) -> Seat:
        """The place that the launcher meant for this process. With no MASTER_PORT there is nobody to tell."""
        port = number(os.environ, "MASTER_PORT")
        return Seat(
            incident.culprits[0],
            max(2, number(os.environ, "WORLD_SIZE") or 2) if port and port < 2**16 else 1,
            os.environ.get("MASTER_ADDR", "127.0.0.1"),
            port or number(os.environ, "SLURM_JOB_ID") or os.getpid(),
            backend="",
        )

    # The roll call

    def _seat(self) -> Seat:
        environment = self._strategy.cluster_environment
        assert environment is not None
        slurm = launcher_of(environment) == "slurm"
        return Seat(
            environment.global_rank(),
            environment.world_size(),
            environment.main_address,
            int(environment.main_port),
            str(self._strategy._get_process_group_backend()),
            per_node=max(1, self._strategy.num_processes),
            port_range=self._settings.port_range,
            node_names=launchers.node_names(os.environ) if slurm else (),
            lacks_srun=slurm and launchers.lacks_srun(os.environ),
        )

    def _roll_call(self, seat: Seat, report_dir: str) -> RollCall:
        cause = self._gpu_cause
        return RollCall(
            seat,
            Voice(report_dir, self._listener),
            self._settings.warn_after,
            self._settings.limit("startup") or self._default_limit,
            versions(lightning_version(self._strategy)),
            [Check("gpu", "warn", *cause)] if cause else [],
        )

    def _withdraw(self, incident: Incident, seat: Seat, report_dir: str, patience: float = GRACE_S) -> NoReturn:
        with self._roll_call(seat, report_dir) as call:
            call.withdraw(incident, patience)

    # Ports

    def _confine_late(self) -> None:
        chosen = self._settings.port_range
        if chosen and not ports.is_confined(chosen):
            ports.confine(chosen)
            if self._strategy.global_rank == 0:
                Voice("").caution(
                    f"The process group was made before the Trainer call, so port_range {ports.name_range(chosen)} "
                    "covers only the listeners that open from now on. Under Ray, pass it to GuardedTorchConfig."
                )

    # GPUs

    def _asks_for_nccl(self) -> bool:
        return libraries(self._strategy._process_group_backend or "") == ("nccl",)

    def _diagnose_gpus(self) -> gpus.Cause | None:
        if self._gpu_cause is None and (found := gpus.causes(gpus.examine(), os.environ)):
            self._gpu_cause = gpus.together(found)
        return self._gpu_cause

    def _explain_gpus(self, expectation: str) -> None:
        if self._gpu_cause or number(os.environ, "LOCAL_RANK", "SLURM_LOCALID"):
            return
        if cause := self._diagnose_gpus():
            Voice("").caution(f"ddp-guard: on {socket.gethostname()} {expectation}, but {cause.summary}. {cause.fix}")

    def _blame_gpus(self, error: Exception) -> Incident | None:
        on_gpu = any(device.type == "cuda" for device in self._strategy.parallel_devices or ())
        wanted = (on_gpu or self._asks_for_nccl()) and not isinstance(error, GuardError)
        return gpus.blame(error, self._strategy.global_rank) if wanted else None

    def _find_idle_gpus(self) -> None:
        if self._strategy.global_rank != 0:
            return
        given, on_cpu = gpus.allocated(os.environ), self._strategy.root_device.type == "cpu"
        if not given and on_cpu and self._accelerator_asked == "auto" and not gpus.hidden(os.environ):
            given = len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
        # Under another launcher, such as Ray, the node's other GPUs are not this Trainer's to use.
        if given and launcher_of(self._strategy.cluster_environment) != "other":
            cause = self._diagnose_gpus() if on_cpu and not torch.cuda.device_count() else None
            if finding := gpus.unused(given, 0 if on_cpu else self._strategy.num_processes, cause):
                finding.warn()
