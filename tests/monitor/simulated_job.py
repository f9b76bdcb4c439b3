"""A job that runs the shutdown machine with no process, thread or clock: a seed decides what happens when."""

import dataclasses
import math
import random
from dataclasses import dataclass, field

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.monitor.shutdown.machine import State, step
from lightning_ddp_guard.monitor.shutdown.vocabulary import SLOW_ACTIONS, Action, StopEvent, StopPhase

SHORT = dataclasses.replace(TIMING, rescue=15.0)
HORIZON = 200.0
NEVER = math.inf
_AFTER_THE_CALL = (StopPhase.CLOSED, StopPhase.LEAVING, StopPhase.STAYING, StopPhase.GONE)


@dataclass
class Node:
    notices: dict = field(default_factory=dict)
    printed: int = 0
    halted: bool = False


@dataclass
class Rank:
    number: int
    node: Node
    dies_at: float = NEVER
    freezes_at: float = NEVER
    signalled_at: float = NEVER
    raises_at: float = NEVER
    returns_at: float = NEVER  # by itself, as after a signal or an exception
    is_stuck: bool = False  # its main thread never comes back
    state: State = field(default_factory=State)
    claim: tuple | None = None  # a stop notice: (reporter, rescuer)
    task: tuple | None = None  # (action, when it ends)
    status: int | None = None  # if the guard ended it


class Job:
    def __init__(self, seed, faulty=True):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.nodes = [Node() for _ in range(rng.choice((1, 1, 2, 3)))]
        per_node = rng.randint(1, 3)
        self.ranks = [Rank(n, self.nodes[n // per_node]) for n in range(per_node * len(self.nodes))]
        self.mailbox, self.informed = {}, set()
        self.fault_at = rng.uniform(0, 1) if faulty else NEVER
        self.store_lost_at = self._sometimes(0.25)
        self.rescuer = rng.choice([None, *range(len(self.ranks))])
        self.save_takes = rng.choice((0.1, 3.0, 10.0, NEVER))
        for rank in self.ranks:
            rank.signalled_at, rank.raises_at = self._sometimes(0.1), self._sometimes(0.1)
            rank.returns_at = min(rank.raises_at, rank.signalled_at + 5, NEVER if faulty else rng.uniform(0, 9))
            if faulty:
                rank.dies_at, rank.freezes_at = self._sometimes(0.15), self._sometimes(0.05)
                rank.is_stuck = rank.returns_at == NEVER and rng.random() < 0.2
        self.report = None  # the rank whose report is on disk
        self.writers, self.notified = set(), 0
        self.saved = False
        self.report_before_rescue = None  # until one begins
        self.releases = []  # for each rank that was let go: whether the report and the checkpoint existed

    def _sometimes(self, chance):
        return self.rng.choice((1, 2, 6)) * self.rng.random() if self.rng.random() < chance else NEVER

    def run(self):
        while self.now < HORIZON and (active := [rank for rank in self.ranks if self.runs(rank)]):
            self.now += self.rng.expovariate(8 * len(active))
            self._advance(self.rng.choice(active))
        return self

    # What ranks can see

    def is_gone(self, rank):
        return rank.state.phase is StopPhase.GONE or rank.dies_at <= self.now

    def runs(self, rank):
        return not self.is_gone(rank) and self.now < rank.freezes_at

    def peers(self, rank):
        return [other for other in self.ranks if other.node is rank.node and other is not rank]

    def _watches(self, rank):
        return not self.is_gone(rank) and rank.state.phase not in _AFTER_THE_CALL

    def _is_silent(self, rank):
        return self.now > rank.freezes_at + SHORT.silence

    def _leads(self, rank):
        return not any(p.number < rank.number and self._watches(p) and not self._is_silent(p) for p in self.peers(rank))

    def _has_mailbox(self, rank):
        return len(self.nodes) > 1 and self._leads(rank) and self.now < self.store_lost_at

    def _events(self, rank):
        notices, now, leads = rank.node.notices, self.now, self._leads(rank)
        reporter, rescuer = notices.get("stop", (None, None))
        store_lost = len(self.nodes) > 1 and leads and now > self.store_lost_at + 1
        neighbours = [each.number for each in (rank, *self.peers(rank))]
        released = rank.state.phase is StopPhase.RELEASED

        def is_lost(number):
            other = self.ranks[number]
            return self.is_gone(other) if other.node is rank.node else store_lost

        holds = {
            StopEvent.FAULT: leads and now > self.fault_at,
            StopEvent.SIGNAL: now > rank.signalled_at,
            StopEvent.RAISED: now > rank.raises_at,
            StopEvent.RETURNED: now > rank.returns_at or (released and not rank.is_stuck),
            StopEvent.EXITING: True,
            StopEvent.ENDED_WELL: min(rank.signalled_at, rank.raises_at) == NEVER and rank.returns_at < NEVER,
            StopEvent.STUCK: rank.is_stuck,
            StopEvent.TASK_DONE: rank.task is None,
            StopEvent.STOP: "stop" in notices,
            StopEvent.WRITTEN: "written" in notices,
            StopEvent.RESCUED: "rescued" in notices,
            StopEvent.END: "end" in notices,
            StopEvent.OVER: "over" in notices,
            StopEvent.LEADS_NODE: leads,
            StopEvent.REPORTS: reporter == rank.number,
            StopEvent.RESCUES: rescuer == rank.number,
            StopEvent.RESCUE_PLANNED: rescuer is not None,
            StopEvent.REPORTER_HERE: reporter in neighbours and not is_lost(reporter),
            StopEvent.REPORTER_LOST: reporter is not None and is_lost(reporter),
            StopEvent.RESCUER_LOST: rescuer is not None and is_lost(rescuer),
            StopEvent.PEER_DEAD: any(peer.dies_at <= now for peer in self.peers(rank)),
            StopEvent.NO_STORE: len(self.nodes) == 1 or store_lost,
            StopEvent.ALL_INFORMED: len(self.informed) == len(self.nodes),
            StopEvent.ALONE: not any(map(self._watches, self.peers(rank))),
        }
        return {event for event, it_holds in holds.items() if it_holds}

    # What they do

    def _advance(self, rank):
        if rank.task and self.now >= rank.task[1]:
            self._complete(rank, rank.task[0])
            rank.task = None
        while self.runs(rank):
            if self._has_mailbox(rank) and rank.state.phase not in _AFTER_THE_CALL:
                self._forward(rank)
            state, actions = step(rank.state, self._events(rank), self.now, SHORT)
            if state == rank.state:
                return
            for action in actions:
                self._perform(rank, action)
            rank.state = state
            if state.phase is StopPhase.RELEASED:
                self.releases.append((self.report is not None, self.saved))

    def _forward(self, rank):
        if rank.claim:
            self.mailbox.setdefault("stop", rank.claim)
        for topic in ("stop", "written", "rescued", "end"):
            if topic in rank.node.notices:
                self.mailbox.setdefault(topic, rank.node.notices[topic])
            elif topic in self.mailbox:
                rank.node.notices[topic] = self.mailbox[topic]
        if "end" in self.mailbox:
            self.informed.add(id(rank.node))

    def _perform(self, rank, action):
        node = rank.node
        if action is Action.SAVE_CHECKPOINT:
            self.report_before_rescue = self.report is not None
        if action in SLOW_ACTIONS:
            takes = self.save_takes if action is Action.SAVE_CHECKPOINT else self.rng.choice((0.0, 0.3, 2.0))
            rank.task = action, self.now + takes
        elif action is Action.CLAIM:
            rank.claim = rank.number, self.rescuer
        elif action is Action.HALT:
            node.notices.setdefault("stop", rank.claim)
            node.halted = True
        elif action is Action.PRINT and "printed" not in node.notices:
            node.notices["printed"] = True
            node.printed += 1
        elif action in (Action.POST_WRITTEN, Action.POST_RESCUED, Action.POST_END, Action.POST_OVER):
            node.notices[action.name.removeprefix("POST_").lower()] = True
        elif action is Action.KILL_SILENT:
            for peer in filter(self._is_silent, self.peers(rank)):
                peer.dies_at = self.now
        elif action is Action.EXIT:
            rank.status = 1

    def _complete(self, rank, action):
        is_reporter = rank.node.notices["stop"][0] == rank.number
        stands_in = action is Action.FINISH_REPORT and not is_reporter and self.report is None
        if action is Action.WRITE_REPORT or stands_in:
            self.report = rank.number
            self.writers.add(rank.number)
        if stands_in or (action is Action.FINISH_REPORT and is_reporter):
            self.notified += 1
        self.saved |= action is Action.SAVE_CHECKPOINT
