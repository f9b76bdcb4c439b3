"""The checks behind ``ddp-guard doctor``: those of a real start-up, with a table for a voice."""

import dataclasses
import math
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.compat.lightning.cluster import slurm_master
from lightning_ddp_guard.preflight import gpus, interfaces, launchers, ports, verdicts
from lightning_ddp_guard.preflight.forming import forming
from lightning_ddp_guard.preflight.launchers import number
from lightning_ddp_guard.preflight.records import Check, PortRange, Seat
from lightning_ddp_guard.preflight.rollcall import RollCall
from lightning_ddp_guard.preflight.versions import versions
from lightning_ddp_guard.preflight.voice import Voice
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.wording import name_ranks

_WARN_AFTER_S = 10.0


@dataclass(frozen=True)
class Request:
    """What the job will ask for. None stands for whatever the launcher or the machine offers."""

    timeout: float
    port_range: PortRange | None = None
    gpu: bool | None = None
    devices: int | None = None
    num_nodes: int | None = None


def check_up(request: Request, show: Callable[[list[Check]], None]) -> bool:
    """Run every check and return whether none failed. ``show`` is called on rank 0, and on nodes that hear no rank 0.

    It is called before any rank returns, since launchers end the rest once one has failed.
    """
    gpu = _gpu(request)
    seat = _seat(request, "nccl" if gpu.status == "ok" else "gloo")
    local = [Check("versions", "ok", versions()), _launcher(request, seat), gpu, _port_range(seat)]
    if local[-1].status == "fail":
        seat = dataclasses.replace(seat, port_range=None)
    table = _Table(show)
    with RollCall(seat, table, _WARN_AFTER_S, request.timeout, versions(), local) as call:
        table.call = call
        if seat.world_size == 1:
            table.checks += [_interface(), Check("roll call", "skip", "one process: start it with srun or torchrun")]
            table.show()
            return not table.failed
        try:
            call.run()
            table.add_roll_call()
            with forming(call):
                _connect(seat, table, request.timeout)
        except GuardError:
            return False
        except (RuntimeError, ValueError) as error:
            table.checks.append(Check("process group", "fail", str(error).strip().partition("\n")[0]))
            table.show()
    return not table.failed


def _connect(seat: Seat, table: "_Table", timeout: float) -> None:
    table.step = "process group"
    os.environ.update(MASTER_ADDR=seat.master_address, MASTER_PORT=str(seat.master_port))
    device = torch.device("cpu")
    if seat.backend == "nccl":
        device = torch.device("cuda", number(os.environ, "LOCAL_RANK", "SLURM_LOCALID") or 0)
        torch.cuda.set_device(device)
    backstop = timedelta(seconds=2 * timeout + 60)
    dist.init_process_group(seat.backend, rank=seat.rank, world_size=seat.world_size, timeout=backstop)
    try:
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        count = int(total.item())
        detail = f"{seat.backend}: an all_reduce counted {count} of {seat.world_size} ranks"
        table.checks.append(Check("process group", "ok" if count == seat.world_size else "fail", detail))
        if seat.rank == 0:
            table.show()
        failed = torch.tensor([float(table.failed)], device=device)
        dist.all_reduce(failed)  # also holds the others until rank 0 has printed
        table.others_failed = bool(failed.item())
    finally:
        dist.destroy_process_group()


class _Table(Voice):
    call: RollCall

    def __init__(self, show: Callable[[list[Check]], None]) -> None:
        self._show = show
        self._shown = False
        self.checks: list[Check] = []
        self.step = "roll call"
        self.others_failed = False

    @property
    def failed(self) -> bool:
        return self.others_failed or any(check.status == "fail" for check in self._all())

    def _all(self) -> list[Check]:
        members = self.call.leader.members if self.call.leader else []
        own = [
            dataclasses.replace(check, hosts=(member.host,))
            for member in sorted(members or [self.call.me], key=lambda member: member.rank)
            for check in member.checks
        ]
        return merge(own) + self.checks

    def show(self) -> None:
        if not self._shown:
            self._shown = True
            self._show(self._all())

    def add_roll_call(self) -> None:
        leader = self.call.leader
        if leader is None:
            return
        hosts = [host[0].host for host in verdicts.by_host(leader.members)]
        detail = f"{len(leader.members)} ranks on {verdicts.name_hosts(hosts)} met at {self.call.seat.master}"
        self.checks.append(Check("roll call", "ok", detail))
        routes = [f"{path.source.address} -> {path.target.address}" for path in leader.probed]
        detail = f"open for {self.call.seat.backend}: {verdicts.name_hosts(routes)}"
        self.checks.append(Check("paths", "ok", detail) if routes else Check("paths", "skip", "none between hosts"))

    def report(self, incident: Incident, *, for_node: bool, for_job: bool) -> Incident:
        rows = [f"{name_ranks(row.ranks)}: {', '.join(filter(None, row.cells))}" for row in incident.rows[:8]]
        self.checks.append(Check(self.step, "fail", "\n".join([incident.summary, *rows]), incident.advice))
        if self.call.leader or (for_node and not self.call.heard_rank_0):
            self.show()
        return incident

    def caution(self, text: str) -> None:
        self.checks.append(Check("versions", "warn", text))


def merge(checks: Iterable[Check]) -> list[Check]:
    """One line for the hosts that say the same, and lines of one name together."""
    hosts: dict[str, dict[Check, dict[str, None]]] = {}
    for check in checks:
        alike = hosts.setdefault(check.name, {}).setdefault(dataclasses.replace(check, hosts=()), {})
        alike.update(dict.fromkeys(check.hosts))
    return [dataclasses.replace(check, hosts=tuple(on)) for named in hosts.values() for check, on in named.items()]


def _seat(request: Request, backend: str) -> Seat:
    environ = os.environ
    if launchers.detect(environ) == "slurm" and "SLURM_PROCID" in environ:
        tasks = number(environ, "SLURM_NTASKS") or 1
        per_node = math.ceil(tasks / (number(environ, "SLURM_NNODES") or 1))
        rank, names = number(environ, "SLURM_PROCID") or 0, launchers.node_names(environ)
        return Seat(
            rank, tasks, *slurm_master(), backend, per_node, request.port_range, names, launchers.lacks_srun(environ)
        )
    # With no launcher, one doctor runs on each node, as one script would.
    size = number(environ, "WORLD_SIZE") if "RANK" in environ else request.num_nodes
    port = number(environ, "MASTER_PORT")
    return Seat(
        number(environ, "RANK", "NODE_RANK") or 0,
        size if size and port else 1,
        environ.get("MASTER_ADDR", "127.0.0.1"),
        port or 0,
        backend,
        number(environ, "LOCAL_WORLD_SIZE") or 1,
        request.port_range,
    )


def _launcher(request: Request, seat: Seat) -> Check:
    kind = launchers.detect(os.environ)
    devices = request.devices or seat.per_node
    plan = launchers.Plan(kind, devices, request.num_nodes or max(1, seat.world_size // seat.per_node))
    if fault := launchers.tasks_per_node_unset(os.environ) or launchers.contradiction(plan, os.environ):
        return Check("launcher", "fail", fault.summary, fault.advice)
    if finding := launchers.ignored(plan, os.environ):
        return Check("launcher", "warn", finding.summary, finding.fix)
    name = {"slurm": "SLURM", "torchrun": "torchrun"}.get(kind, "no launcher")
    return Check("launcher", "ok", f"{name}: fits Trainer({plan})")


def _gpu(request: Request) -> Check:
    if request.gpu is False:
        return Check("gpu", "skip", "not wanted")
    machine = gpus.examine()
    found = gpus.causes(machine, os.environ)
    if not found and machine.count < (request.devices or 1):
        found = [gpus.Cause(f"{machine.count} of {request.devices} GPUs are visible", "Ask for more, or use fewer.")]
    if not found:
        return Check("gpu", "ok", f"{machine.count} visible")
    cause = gpus.together(found)
    if request.gpu or gpus.allocated(os.environ):
        return Check("gpu", "fail", *cause)
    return Check("gpu", "skip", f"none was asked for (--gpu), and {cause.summary}")


def _port_range(seat: Seat) -> Check:
    if seat.port_range is None:
        return Check("port range", "skip", "none is set: the backend takes any port")
    if fault := ports.apply(seat) or ports.shortage(seat, seat.per_node, socket.gethostname()):
        return Check("port range", "fail", fault.summary, fault.advice)
    return Check("port range", "ok", f"{ports.name_range(seat.port_range)} has room")


def _interface() -> Check:
    found = interfaces.local_interfaces()
    choices = [
        interfaces.choose_gloo(os.environ, found, "", ""),
        interfaces.choose_nccl(interfaces.nccl_settings(), found, ""),
    ]
    for choice in choices:
        if choice.error:
            return Check("interface", "fail", choice.error, interfaces.offer(choice.library, found))
    gloo = choices[0].address or interfaces.host_address() or "127.0.0.1"
    detail = f"gloo would listen on {gloo}, NCCL on {choices[1].address or 'the address in NCCL_COMM_ID'}"
    if interfaces.is_loopback(gloo) and not choices[0].address:
        detail += "; with several hosts the guard moves gloo to the interface that reaches the master"
    return Check("interface", "ok", detail)
