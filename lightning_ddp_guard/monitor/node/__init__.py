"""The ranks of one host: the status that they share in memory, which of them are alive, and which one leads."""

from lightning_ddp_guard.monitor.node.liveness import Liveness
from lightning_ddp_guard.monitor.node.memory import SharedMemory, Topic, fence
from lightning_ddp_guard.monitor.node.ranks import LocalRank, Node
from lightning_ddp_guard.monitor.node.reports import NodeReport, RankObservation
from lightning_ddp_guard.monitor.node.status import GENERATION_SHIFT, UNSET, CallState, Place, index_of, optional
