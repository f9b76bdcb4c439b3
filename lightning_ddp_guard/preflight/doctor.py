"""The checks behind ``ddp-guard doctor``: those of a real start-up, then a process group and one ``all_reduce``.

Each process runs its own checks and brings them to the roll call, so that rank 0 can show those of every host.
"""

import math
import os
from collections.abc import Callable, Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from msgspec import Struct, structs

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.compat.lightning.cluster import Launcher, slurm_master
from lightning_ddp_guard.preflight.checks import gpus, launcher
from lightning_ddp_guard.preflight.checks.launcher import number
from lightning_ddp_guard.preflight.network import interfaces, ports
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import (
    GPU_CHECK,
    CheckResult,
    CheckStatus,
    Library,
    Placement,
    PortRange,
    Problem,
)
from lightning_ddp_guard.preflight.rollcall.participant import RollCall, versions_in_use
from lightning_ddp_guard.preflight.rollcall.process_group import watching_init
from lightning_ddp_guard.preflight.rollcall.verdicts import by_host, name_hosts
from lightning_ddp_guard.records import Incident, JobEvent, group_by, name_ranks
from lightning_ddp_guard.reporting.terminal import say


class DoctorOptions(Struct, frozen=True):
    """What the job will ask for. None stands for whatever the launcher or the machine offers."""

    timeout: float
    port_range: PortRange | None = None
    gpu: bool | None = None
    devices: int | None = None
    num_nodes: int | None = None


class Doctor(Publisher):
    """One process's run of the checks. As the roll call's publisher, it turns incidents and warnings into checks.

    ``show`` is called once on rank 0, and on nodes that hear no rank 0. It is called before any rank returns, since
    launchers end the rest once one has failed.
    """

    def __init__(self, request: DoctorOptions, show: Callable[[list[CheckResult]], None]) -> None:
        gpu = _gpu(request)
        place = _placement(request, Library.NCCL if gpu.status is CheckStatus.OK else Library.GLOO)
        port_range = _port_range(place)
        own = [CheckResult("versions", CheckStatus.OK, versions_in_use()), _launcher(request, place), gpu, port_range]
        if port_range.status is CheckStatus.FAIL:
            place = structs.replace(place, port_range=None)  # so that the other checks can run
        self._call = RollCall(place, self, TIMING.doctor_warning, request.timeout, own)
        self._show: Callable[[list[CheckResult]], None] | None = show
        self._job_checks: list[CheckResult] = []
        self._step = "roll call"

    def run(self) -> bool:
        """Return whether no check failed, on any rank."""
        with self._call as call:
            if call.place.world_size == 1:
                self._job_checks.append(_interface())
                self._add(CheckStatus.SKIP, "one process: start it with srun or torchrun")
                self._show_once()
                return self._passed()
            try:
                call.run()
                self._add_roll_call()
                with watching_init(call):
                    return self._all_reduce()
            except GuardError:
                pass  # `report` has made a check of it
            except (RuntimeError, ValueError) as error:
                self._step = "process group"
                self._add(CheckStatus.FAIL, str(error).strip().partition("\n")[0])
                self._show_once()
        return False

    def report(self, incident: Incident, *, for_node: bool, for_job: bool) -> Incident:
        rows = [f"{name_ranks(row.ranks)}: {', '.join(filter(None, row.cells))}" for row in incident.rows[:8]]
        self._add(CheckStatus.FAIL, "\n".join([incident.summary, *rows]), incident.advice)
        if self._call.coordinator or (for_node and not self._call.ordered_to_stop):
            self._show_once()
        return incident

    def emit(self, event: JobEvent, *, for_node: bool, for_job: bool) -> None:
        if for_node:
            say(event.message)

    def warn(self, text: str) -> None:
        self._job_checks.append(CheckResult("versions", CheckStatus.WARN, text))

    def _add(self, status: CheckStatus, detail: str, fix: str = "") -> None:
        """Record the outcome of the step that is under way."""
        self._job_checks.append(CheckResult(self._step, status, detail, fix))

    def _add_roll_call(self) -> None:
        coordinator, place = self._call.coordinator, self._call.place
        if self._call.failure:
            self._add(CheckStatus.WARN, f"{self._call.failure}, so a job would go unguarded")
        if coordinator is None:
            return
        hosts = name_hosts(host[0].host for host in by_host(coordinator.members))
        self._add(CheckStatus.OK, f"{len(coordinator.members)} ranks on {hosts} met at {place.master}")
        self._step = "paths"
        if routes := name_hosts(f"{path.source.address} -> {path.target.address}" for path in coordinator.probed):
            self._add(CheckStatus.OK, f"open for {place.backend}: {routes}")
        else:
            self._add(CheckStatus.SKIP, "none between hosts")

    def _all_reduce(self) -> bool:
        self._step, place = "process group", self._call.place
        os.environ.update(MASTER_ADDR=place.master_address, MASTER_PORT=str(place.master_port))
        device = torch.device("cpu")
        if place.backend == Library.NCCL:
            device = torch.device("cuda", number(os.environ, "LOCAL_RANK", "SLURM_LOCALID") or 0)
            torch.cuda.set_device(device)
        backstop = timedelta(seconds=2 * self._call.waits.limit + 60)  # the watch, which can explain, ends it first
        dist.init_process_group(place.backend, rank=place.rank, world_size=place.world_size, timeout=backstop)

        def total(value: float) -> int:
            tensor = torch.tensor([float(value)], device=device)
            dist.all_reduce(tensor)
            return int(tensor.item())

        try:
            count = total(1)
            status = CheckStatus.OK if count == place.world_size else CheckStatus.FAIL
            self._add(status, f"{place.backend}: an all_reduce counted {count} of {place.world_size} ranks")
            if place.rank == 0:
                self._show_once()
            return total(not self._passed()) == 0  # this also holds the others until rank 0 has printed
        finally:
            dist.destroy_process_group()

    def _checks(self) -> list[CheckResult]:
        members = sorted(self._call.members, key=lambda member: member.rank)
        return merge((member.host, check) for member in members for check in member.checks) + self._job_checks

    def _passed(self) -> bool:
        return all(check.status is not CheckStatus.FAIL for check in self._checks())

    def _show_once(self) -> None:
        show, self._show = self._show, None
        if show:
            show(self._checks())


def merge(checks: Iterable[tuple[str, CheckResult]]) -> list[CheckResult]:
    """From each host's checks: one line for the hosts that say the same, and the lines of one name together."""
    alike = group_by(checks, lambda pair: pair[1])
    lines = [structs.replace(check, hosts=tuple(dict(pairs))) for check, pairs in alike.items()]
    return [line for named in group_by(lines, lambda line: line.name).values() for line in named]


def _placement(request: DoctorOptions, backend: Library) -> Placement:
    """Where this process stands, read from the launcher's variables as Lightning would."""
    environ = os.environ
    if launcher.detect(environ) is Launcher.SLURM and "SLURM_PROCID" in environ:
        rank, size = number(environ, "SLURM_PROCID") or 0, number(environ, "SLURM_NTASKS") or 1
        per_node = math.ceil(size / (number(environ, "SLURM_NNODES") or 1))
        names, lacks_srun = launcher.node_names(environ), launcher.lacks_srun(environ)
        return Placement(rank, size, *slurm_master(), str(backend), per_node, request.port_range, names, lacks_srun)
    address, port = environ.get("MASTER_ADDR", "127.0.0.1"), number(environ, "MASTER_PORT") or 0
    rank, per_node = number(environ, "RANK", "NODE_RANK") or 0, number(environ, "LOCAL_WORLD_SIZE") or 1
    size = 1
    if port and "RANK" in environ:
        size = number(environ, "WORLD_SIZE") or 1
    elif port:  # with no launcher, one doctor runs on each node, as one script would
        size = request.num_nodes or 1
    return Placement(rank, size, address, port, str(backend), per_node, request.port_range)


def _launcher(request: DoctorOptions, place: Placement) -> CheckResult:
    kind = launcher.detect(os.environ)
    devices = request.devices or place.per_node
    plan = launcher.LaunchPlan(kind, devices, request.num_nodes or max(1, place.world_size // place.per_node))
    if fault := launcher.tasks_per_node_unset(os.environ) or launcher.contradiction(plan, os.environ):
        return CheckResult("launcher", CheckStatus.FAIL, fault.summary, fault.advice)
    if finding := launcher.ignored(plan, os.environ):
        return CheckResult("launcher", CheckStatus.WARN, finding.summary, finding.fix)
    name = {Launcher.SLURM: "SLURM", Launcher.TORCHRUN: "torchrun"}.get(kind, "no launcher")
    return CheckResult("launcher", CheckStatus.OK, f"{name}: fits Trainer({plan})")


def _gpu(request: DoctorOptions) -> CheckResult:
    if request.gpu is False:
        return CheckResult(GPU_CHECK, CheckStatus.SKIP, "not wanted")
    machine = gpus.examine()
    cause = gpus.diagnose(machine, os.environ)
    if cause is None:
        if machine.count >= (request.devices or 1):
            return CheckResult(GPU_CHECK, CheckStatus.OK, f"{machine.count} visible")
        cause = Problem(f"{machine.count} of {request.devices} GPUs are visible", "Ask for more, or use fewer.")
    if request.gpu or gpus.allocated(os.environ):
        return CheckResult(GPU_CHECK, CheckStatus.FAIL, *cause)
    return CheckResult(GPU_CHECK, CheckStatus.SKIP, f"none was asked for (--gpu), and {cause.summary}")


def _port_range(place: Placement) -> CheckResult:
    if place.port_range is None:
        return CheckResult("port range", CheckStatus.SKIP, "none is set: the backend takes any port")
    if fault := ports.apply(place) or ports.shortage(place, place.per_node):
        return CheckResult("port range", CheckStatus.FAIL, fault.summary, fault.advice)
    return CheckResult("port range", CheckStatus.OK, f"{ports.name_range(place.port_range)} has room")


def _interface() -> CheckResult:
    found = interfaces.local_interfaces()
    gloo = interfaces.choose_gloo(os.environ, found, route="")
    nccl = interfaces.choose_nccl(interfaces.nccl_settings(), found, route="")
    for choice in (gloo, nccl):
        if choice.error:
            return CheckResult("interface", CheckStatus.FAIL, choice.error, interfaces.offer(choice.library, found))
    address = gloo.address or interfaces.host_address() or "127.0.0.1"
    detail = f"gloo would listen on {address}, NCCL on {nccl.address or 'the address in NCCL_COMM_ID'}"
    if interfaces.is_loopback(address) and not gloo.address:
        detail += "; with several hosts the guard moves gloo to the interface that reaches the master"
    return CheckResult("interface", CheckStatus.OK, detail)
