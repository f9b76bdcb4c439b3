"""What a roll call's answers, or the lack of them, mean. Each verdict is a pure function that gives an incident."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from lightning_ddp_guard.preflight.records import GPU_CHECK, Member, Placement, libraries, startup_incident, states
from lightning_ddp_guard.records import Incident, RankState, Row, Stage, Status, group_by, name_ranks

_SRUN = (
    "SLURM counts several tasks, but this process belongs to no job step: a batch script runs once, on the first "
    "node. Put srun before the command: `srun python train.py`."
)


def _group(members: Iterable[Member], key: Callable[[Member], str]) -> dict[str, list[Member]]:
    """Members by ``key``, lowest ranks first."""
    return group_by(sorted(members, key=lambda member: member.rank), key)


def by_host(members: Iterable[Member]) -> list[list[Member]]:
    """The members of each host, rank 0's host first."""
    return list(_group(members, lambda member: f"{member.host} {member.network}").values())


def name_hosts(names: Iterable[str], most: int = 4) -> str:
    distinct = list(dict.fromkeys(names))
    if len(distinct) > most:
        return f"{', '.join(distinct[:most])} and {len(distinct) - most} more"
    return ", ".join(distinct)


def _rows(members: Iterable[Member], key: Callable[[Member], str]) -> list[Row]:
    return [
        Row(tuple(member.rank for member in alike), (name_hosts(member.host for member in alike), value))
        for value, alike in _group(members, key).items()
    ]


def _minority(members: Sequence[Member], key: Callable[[Member], str]) -> list[int]:
    """The ranks outside a clear majority, or all of them if there is none."""
    (common, count), *_ = Counter(map(key, members)).most_common()
    return [member.rank for member in members if key(member) != common or 2 * count <= len(members)]


def conflict(members: Sequence[Member]) -> Incident | None:
    """What rules out a start, however many more ranks arrive."""
    faults = (member.fault for member in members if member.fault)
    return next(faults, None) or _sizes_differ(members) or _claimed_twice(members) or _backends_differ(members)


def _sizes_differ(members: Sequence[Member]) -> Incident | None:
    def size(member: Member) -> str:
        return f"world size {member.world_size}"

    sizes = sorted({member.world_size for member in members})
    if len(sizes) < 2:
        return None
    return startup_incident(
        _minority(members, size),
        f"the ranks disagree on the size of the job: {' or '.join(map(str, sizes))}",
        "Give every node the same num_nodes and the same number of devices; devices='auto' counts each node's own. "
        "If these are two jobs, give each its own MASTER_PORT.",
        _rows(members, size),
    )


def _claimed_twice(members: Sequence[Member]) -> Incident | None:
    claims = Counter(member.rank for member in members)
    twins = sorted((member for member in members if claims[member.rank] > 1), key=lambda member: member.rank)
    if not twins:
        return None
    ranks = {member.rank for member in twins}
    return startup_incident(
        ranks,
        f"{name_ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} claimed twice, "
        f"on {name_hosts(member.host for member in twins)}",
        "Give each node its own NODE_RANK, from 0 up (--node-rank for torchrun, $SLURM_NODEID in a shell that srun "
        "starts), and each process on a node its own LOCAL_RANK. If these are two jobs, give each its own MASTER_PORT.",
        [Row((member.rank,), (member.host, member.address, f"pid {member.pid}")) for member in twins],
    )


def _backends_differ(members: Sequence[Member]) -> Incident | None:
    def backend(member: Member) -> str:
        return " and ".join(libraries(member.backend)) or "another backend"

    kinds = _group(members, backend)
    if len(kinds) < 2:
        return None
    causes = {
        f"On {member.host}: {check.detail}. {check.fix}": None
        for member in members
        for check in member.checks
        if check.name == GPU_CHECK and check.fix
    }
    advice = "With accelerator='auto', a node whose GPUs are unusable falls back on the CPU. Name the accelerator."
    return startup_incident(
        _minority(members, backend),
        f"the ranks chose different backends: {', '.join(kinds)}",
        "\n".join([advice, *list(causes)[:3]]),
        _rows(members, backend),
    )


def versions_differ(members: Sequence[Member]) -> str:
    """A warning, or ""."""
    rows = _rows(members, lambda member: member.versions)
    if len(rows) < 2:
        return ""
    listing = "; ".join(f"{row.cells[1]} on {row.cells[0]} ({name_ranks(row.ranks)})" for row in rows)
    return f"The ranks run different versions: {listing}. Their collectives may not pair: install the same everywhere."


def absent(place: Placement, members: Sequence[Member]) -> Incident:
    """Name the ranks that have not answered, and their hosts as far as anybody knows them."""
    missing = sorted(set(range(place.world_size)) - {member.rank for member in members})
    names = dict(enumerate(place.node_names)) | {member.rank // place.per_node: member.host for member in members}
    hosts, ranks = defaultdict(list), list(states(members))
    for rank in missing:
        node = rank // place.per_node
        hosts[names.get(node, f"node {node}")].append(rank)
        ranks.append(RankState(rank, names.get(node, ""), 0, Status.ABSENT, Stage.STARTUP))
    summary = f"{name_ranks(missing)} ({name_hosts(hosts)}) {'has' if len(missing) == 1 else 'have'} not joined the job"
    advice = (
        "Look at the log of an absent rank: it may have died or never started, or still be busy before the Trainer "
        f"call. It must reach {place.master} (MASTER_ADDR and MASTER_PORT) through any firewall, and have its own "
        "NODE_RANK. If it is only slow, raise stage_timeouts['startup']."
    )
    if place.lacks_srun and len(members) == 1:
        summary, advice = f"{summary}: it was started without srun", _SRUN
    rows = [Row(tuple(alike), (host, Status.ABSENT)) for host, alike in hosts.items()]
    incident = startup_incident(missing, summary, advice, rows + _rows(members, lambda member: Status.WAITING))
    return dataclasses.replace(incident, ranks=tuple(sorted(ranks, key=lambda state: state.rank)))


def fell_silent(members: Sequence[Member], tokens: Collection[str]) -> Incident:
    """``tokens`` are those of the members that no longer answer."""
    silent = [member for member in members if member.token in tokens]
    ranks = [member.rank for member in silent]
    return startup_incident(
        ranks,
        f"{name_ranks(ranks)} ({name_hosts(member.host for member in silent)}) joined the job, then fell silent",
        "The process was killed or frozen, or its host was cut off. Look at its log, and at dmesg on its host.",
        _rows(members, lambda member: Status.SILENT if member.token in tokens else Status.WAITING),
        members,
    )


def master_unreachable(place: Placement, me: Member, why: str, refused: bool) -> Incident:
    """``refused`` says that the master's host is up, and nothing listens on the port."""
    node = f" ({place.node_names[0]})" if place.node_names else ""
    summary = f"rank 0{node} cannot be reached at {place.master} from {me.host}: {why}"
    if place.rank == 0:
        summary = f"rank 0 ({me.host}) cannot reach its own port at MASTER_ADDR, {place.master}: {why}"
        advice = (
            "Rank 0 must run on the host that MASTER_ADDR names. If this is another node, give it its own NODE_RANK, "
            "which is 0 when unset. Otherwise correct MASTER_ADDR."
        )
    elif refused:
        advice = (
            "Look at the log of rank 0: it may have died or never started, or still be busy before the Trainer call. "
            "Check that MASTER_ADDR names its host and that MASTER_PORT is the same everywhere."
        )
    else:
        advice = (
            "Check that MASTER_ADDR names the host of rank 0, that the host is up, and that the firewall lets "
            f"TCP port {place.master_port} through. port_range does not move MASTER_PORT: choose an open one."
        )
    return startup_incident([0], summary, advice)


def master_silent(place: Placement, how: str) -> Incident:
    advice = "Look at the log of rank 0. If an earlier job still holds that port, end it or choose another MASTER_PORT."
    return startup_incident([0], f"rank 0 ({place.master}) {how}", advice)


def came_late(place: Placement, me: Member) -> Incident:
    return startup_incident(
        [place.rank],
        f"the job at {place.master} has already started, so rank {place.rank} on {me.host} is claimed twice",
        "Give each node its own NODE_RANK. If that is another job, or what is left of an earlier one, end it or choose "
        "another MASTER_PORT.",
    )


def port_taken(place: Placement, me: Member, holder: str) -> Incident:
    return startup_incident(
        [place.rank],
        f"MASTER_PORT {place.master_port} is already in use on {me.host}" + (f", by {holder}" if holder else ""),
        "End what is left of an earlier job, or choose another MASTER_PORT. If the holder belongs to this job, rank 0 "
        "is claimed twice: give each process its own NODE_RANK and LOCAL_RANK.",
    )


def raised(me: Member, error: Exception) -> Incident:
    reason = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    summary = f"rank {me.rank} ({me.host}) could not make the process group: {reason}"
    return startup_incident([me.rank], summary, "Its log has the traceback.", members=[me])


def not_connected(place: Placement, members: Sequence[Member], accounted: Collection[int]) -> Incident:
    """``accounted`` holds the ranks that are alive in ``init_process_group``, or through it."""
    if silent := {member.token for member in members if member.rank not in accounted}:
        return fell_silent(members, silent)
    return startup_incident(
        range(place.world_size),
        f"every rank joined, but {place.backend} does not finish connecting them",
        "Only some pairs of hosts were probed, on one port each: check the firewall between all of them, and over "
        "the whole of port_range. For NCCL, run with NCCL_DEBUG=INFO.",
        members=members,
    )
