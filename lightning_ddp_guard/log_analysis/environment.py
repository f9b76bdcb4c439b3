"""Faults of the machine, the network and the launcher, as a log shows them. Each function is one rule."""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.failures import NAMED
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit
from lightning_ddp_guard.log_analysis.verdict import Verdict
from lightning_ddp_guard.records import if_known, plural
from lightning_ddp_guard.records.redaction import redact

_WANDB_PROJECT = "5288891"
_NO_SUCH_NAME = ("2", "3")  # getaddrinfo's EAI_NONAME and EAI_AGAIN


def guarded(evidence: Evidence) -> Verdict | None:
    """The log holds the guard's own message."""
    if (hit := evidence.first(Message.GUARDED)) is None:
        return None
    summary = "this job was guarded, and left a report that knows more than its log"
    command = f"ddp-guard explain {hit.values['folder']}"
    return Verdict("guarded", summary, meaning=[], advice=[command], cannot_tell=[], seen_at=hit.place)


def no_gpu(evidence: Evidence) -> Verdict | None:
    """No usable GPU. In a job that went on, the words were only a warning."""
    if (hit := evidence.lasting(Message.NO_GPU)) is None:
        return None
    summary = "the job asked for a GPU and found none that it could use"
    meaning = [
        "The usual causes: the job requested no GPU from the scheduler (--gres, --gpus), CUDA_VISIBLE_DEVICES is "
        "empty, torch is a CPU build, the driver is older than torch needs, or the container has no devices.",
    ]
    advice = ["Run `ddp-guard doctor` where the job runs, with the same allocation and launcher."]
    cannot_tell = ["What the node's driver, devices and variables were. The doctor checks each of them."]
    rows = tuple((example.text,) for example in evidence.examples(Message.NO_GPU)[:4])
    return Verdict("no-gpu", summary, meaning, advice, cannot_tell, hit.place, rows)


def unreachable_port(evidence: Evidence) -> Verdict | None:
    """The ranks met at the store, but gloo or NCCL could not connect them."""
    hits = evidence.examples(Message.NCCL_CONNECT, Message.GLOO_CONNECT)
    if not evidence.lasting(Message.NCCL_CONNECT, Message.GLOO_CONNECT):
        return None
    hits = [hit for hit in hits if "address" in hit.values] or hits
    hit = hits[0]
    backend = {Message.GLOO_CONNECT: "gloo", Message.NCCL_CONNECT: "NCCL"}[hit.kind]
    variable = f"{backend.upper()}_SOCKET_IFNAME"
    address, reason = hit.values.get("address", ""), hit.values.get("reason", "")
    meaning = [
        f"{backend} listens on ports that the kernel picks at random, so opening MASTER_PORT is not enough. "
        "A firewall between the nodes is the usual cause; the other is an address on a network that they do not share."
    ]
    advice = [
        "Open a range of ports between all nodes and keep the job inside it: GuardedDDP(port_range=(20000, 20100)).",
        f"If the address is on the wrong network, name the right interface in {variable}.",
        "`ddp-guard doctor` checks the nodes before a job does.",
    ]
    if address.startswith("127.") or address == "::1":
        meaning.insert(0, f"{address} is a loopback address, which no other node can reach.")
        advice.insert(0, f"On several nodes, take the host's name off that line of /etc/hosts, or set {variable}.")
    if hit.kind == Message.GLOO_CONNECT and "port" in hit.values:
        meaning.append(f"gloo prints ports with their two bytes swapped: its {hit.values['port']} is {_port(hit)}.")
    cannot_tell = ["Whether a firewall, a missing route or a peer that had already died turned the connection away."]
    targets = dict.fromkeys((_target(each), each.values.get("reason", "")) for each in hits)
    summary = f"{backend} could not connect to {_target(hit)}{if_known(': {}', reason)}"
    rows = tuple(targets)[:6] if len(targets) > 1 else ()
    return Verdict("unreachable-port", summary, meaning, advice, cannot_tell, hit.place, rows)


def rendezvous(evidence: Evidence) -> Verdict | None:
    """The ranks never met at the store."""
    if unresolved := _unresolved(evidence):
        return _of_kind("unknown-host", unresolved, unresolved.values["address"], "rendezvous")
    if hit := evidence.lasting(Message.STORE_CONNECT):
        if evidence.first(Message.C10D_RENDEZVOUS):
            unknown = ["Whether this is the endpoint's own node. That node's log settles which of the two it was."]
            return _of_kind("rendezvous-unserved", hit, _target(hit, otherwise=""), "rendezvous", unknown)
        summary = f"a rank could not reach the job's master at {_target(hit, otherwise='MASTER_ADDR')}"
    elif hit := evidence.lasting(Message.STORE_SHORT) or _agent_timeout(evidence):
        summary = "not all nodes joined torchrun's rendezvous in time"
        if hit.values:
            summary = f"only {hit.values['joined']} of {hit.values['size']} processes joined the job"
    else:
        return None
    meaning = [
        "The ranks first meet at MASTER_ADDR and MASTER_PORT. Some never started, were given another address or "
        "count, or were turned away by a firewall.",
    ]
    advice = [
        "Check that num_nodes and devices match what the launcher starts, and that MASTER_PORT is open: "
        "port_range covers the backend's ports, not this one.",
        "Check that MASTER_ADDR is the host name or address of the node on which rank 0 runs.",
        "`ddp-guard doctor` checks the launcher's settings, and GuardedDDP() names the ranks that are missing.",
    ]
    cannot_tell = ["Whether the missing processes ever ran: only their own logs can."]
    return Verdict("rendezvous", summary, meaning, advice, cannot_tell, hit.place)


def _agent_timeout(evidence: Evidence) -> Hit | None:
    """With a fixed master, torchrun has no error of its own for nodes that stay away: its store times out."""
    return evidence.lasting(Message.STORE_TIMEOUT) if evidence.lasting(Message.AGENT_JOINING) else None


def _unresolved(evidence: Evidence) -> Hit | None:
    """The warning of a name that was not found. Healthy jobs print it too, so the job must have got no further."""
    hit = next(iter(evidence.latest(Message.UNRESOLVED)), None)
    if hit is None or hit.values["code"] not in _NO_SUCH_NAME:
        return None
    failed = evidence.lasting(Message.STORE_CONNECT)
    if failed and failed.values.get("address") == hit.values["address"]:
        return hit
    return hit if evidence.rows_after(hit.at) <= 1 and not evidence.ended_well else None


def _of_kind(name: str, hit: Hit, detail: str, shown_as: str = "", cannot_tell: Sequence[str] = ()) -> Verdict:
    """A verdict whose cause is a row of the table."""
    kind = NAMED[name]
    summary = kind.headline + if_known(" ({})", detail)
    return Verdict(shown_as or name, summary, [kind.meaning], [kind.fix], [*cannot_tell], hit.place, cause=name)


def not_started(evidence: Evidence) -> Verdict | None:
    """A command was refused. A batch script goes on after that, so the job must have got no further."""
    ran = evidence.took_steps or any(run.ranks for run in evidence.runs.values())
    for hit in evidence.latest(Message.NOT_STARTED):
        if not evidence.went_on(hit.at) and (evidence.exits or not ran):
            return _of_kind("not-started", hit, redact(hit.sentence)[:200])
    return None


def terminated(evidence: Evidence) -> Verdict | None:
    """A rank was told to stop, in a job of which nothing worse is known."""
    if (hit := evidence.lasting(Message.SIGTERM)) is None or evidence.ended_well:
        return None
    return _of_kind("cancelled", hit, "SIGTERM")


def single_process(evidence: Evidence) -> Verdict | None:
    """Lightning announced a world of one. For one process with one GPU, nothing suggests that more were meant."""
    alone = sum(run.alone for run in evidence.runs.values())
    if alone == 0 or (alone == 1 and evidence.first(Message.ONE_GPU)):
        return None
    members = evidence.examples(Message.MEMBER)
    hit = next((hit for hit in members if hit.values["size"] == "1"), members[0])
    who = plural(alone, "a process", f"each of {alone} processes")
    summary = f"{who} formed a group of one (MEMBER: 1/1), so nothing was distributed"
    meaning = [
        "That is right for a job on one device. If it was given more, each task trained alone on all the data, "
        "and no gradient or metric was shared.",
    ]
    advice = [
        "Set Trainer(devices=..., num_nodes=...) to what the launcher starts. Under SLURM use `srun python ...` "
        "with --ntasks-per-node equal to devices, and not `srun bash -c`.",
        "`ddp-guard doctor` compares the launcher's settings, and GuardedDDP() warns of tasks that train alone.",
    ]
    cannot_tell = ["How many processes were intended."]
    return Verdict("single-process", summary, meaning, advice, cannot_tell, hit.place)


def sentry_retries(evidence: Evidence) -> Verdict | None:
    if (hit := evidence.first(Message.SENTRY)) is None:
        return None
    count = sum(run.counts[Message.SENTRY] for run in evidence.runs.values())
    wandb = any(each.values["project"] == _WANDB_PROJECT for each in evidence.examples(Message.SENTRY))
    meaning = [
        "An error reporter is trying to reach Sentry from a node that has no route to it. The retries run in the "
        "background: they do not change training or validation, and do not explain a hang or a wrong number."
    ]
    if wandb:
        meaning.append(
            f"Project {_WANDB_PROJECT} is wandb's own error reporting. WANDB_MODE=offline does not stop it; "
            "WANDB_ERROR_REPORTING=false does."
        )
    summary = f"Sentry could not be reached ({count} failed {plural(count, 'attempt', 'attempts')})"
    advice = ["Use GuardedDDP(offline=True), or go_offline() in any script: reports are then kept on disk."]
    cannot_tell = [] if wandb else ["Which library made the Sentry client."]
    return Verdict("sentry-retries", summary, meaning, advice, cannot_tell, hit.place)


def _port(hit: Hit) -> int:
    """The true port: gloo prints it in network byte order."""
    port = int(hit.values["port"])
    if hit.kind == Message.GLOO_CONNECT:
        return (port & 0xFF) << 8 | port >> 8
    return port


def _target(hit: Hit, otherwise: str = "another rank") -> str:
    return f"{hit.values['address']} port {_port(hit)}" if "address" in hit.values else otherwise
