"""What the layers pass to each other: incidents, rank states, findings, and the names that they agree on.

The records are plain frozen dataclasses, which msgspec validates as they are read (``codec``, ``reading``). They are
not msgspec's own structs because users hold them, as ``GuardError.incident``, and because offline mode imports them in
child processes, which may be another Python with no msgspec.
"""

from lightning_ddp_guard.records.codec import decode, encode
from lightning_ddp_guard.records.findings import CODES, Finding
from lightning_ddp_guard.records.incident import Incident, JobEvent, Location, Row, Snapshot
from lightning_ddp_guard.records.names import (
    SECOND_BACKEND,
    STAGES,
    STRATEGY_CALLERS,
    Caller,
    Checking,
    EventKind,
    Kind,
    Name,
    PlainStep,
    Stage,
    Status,
)
from lightning_ddp_guard.records.state import Call, Facts, Frame, Pace, RankState
from lightning_ddp_guard.records.tables import align, group_by
from lightning_ddp_guard.records.wording import if_known, join_known, name_position, name_ranks, name_site, plural
