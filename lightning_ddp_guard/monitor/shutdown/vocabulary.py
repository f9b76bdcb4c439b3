"""The phases, events and actions of a stop. ``machine`` has the rules that connect them.

The *reporter* is the rank whose verdict came first. The *rescuer* is the rank that it chose to write the checkpoint;
for a sharded model, every rank is one.
Ranks tell each other how far the stop has got with five *notices*: ``stop`` (the verdict), ``written`` (the report is
on disk), ``rescued`` (what became of the checkpoint), ``end`` (the report is final) and, within a node, ``over`` (the
node has printed all).
"""

from enum import Enum, auto


class StopPhase(Enum):
    """Where one rank is in a stop.

    The reporter goes
        WATCHING > CLAIMING > COLLECTING > WRITING > [SAVING or AWAITING_RESCUE] > CONCLUDING > INFORMING > RELEASED.
    Any other rank goes
        WATCHING > HALTED > [SAVING] > FOLLOWING > AWAITING_NODE > [INFORMING, if it leads its node] > RELEASED.
    A node leader that loses the reporter takes its place, at AWAITING_RESCUE or CONCLUDING.
    With no verdict a rank goes
        WATCHING > [DOUBTING] > STANDING_ASIDE > CLOSED after a signal, and WATCHING > [LINGERING] > CLOSED otherwise.
    Every rank ends
        RELEASED > GONE if its main thread is stuck, and [RELEASED >] CLOSED > LEAVING > [STAYING] > GONE if not.
    """

    WATCHING = auto()
    DOUBTING = auto()  # a signal has followed the death of a peer, so it may be the launcher's answer to that
    STANDING_ASIDE = auto()  # a signal has asked the job to end, which is Lightning's to handle
    LINGERING = auto()  # this rank has raised, and stays so that the others can tell whether they wait for it
    CLAIMING = auto()
    COLLECTING = auto()
    WRITING = auto()
    SAVING = auto()
    AWAITING_RESCUE = auto()
    CONCLUDING = auto()
    HALTED = auto()  # by another rank's verdict. The rescuer waits here for the report, since a rescue may freeze it
    FOLLOWING = auto()
    AWAITING_NODE = auto()
    INFORMING = auto()  # the store may live on this node, so the other nodes must read the end before it goes
    RELEASED = auto()  # the main thread may raise GuardError
    CLOSED = auto()  # the guarded call is over
    LEAVING = auto()  # the process is exiting, which would make a launcher kill the peers before they can report
    STAYING = auto()  # the same, while a stop is under way
    GONE = auto()


class StopEvent(Enum):
    """What has happened. The machine is given every event that holds, on each step, so none can be missed."""

    # On this rank
    FAULT = auto()  # it has a verdict of its own
    SIGNAL = auto()
    RAISED = auto()
    BACKEND_ERROR = auto()  # what it raised is the backend's report of a lost peer
    MAY_RESCUE = auto()  # it could write a checkpoint, on a backend that blocks the devices of the ranks that wait
    RETURNED = auto()  # its guarded call is over, with or without an error
    EXITING = auto()
    ENDED_WELL = auto()  # it would exit with status 0
    STUCK = auto()  # it is a culprit, and its main thread waits neither for the stop nor for a peer
    TASK_DONE = auto()  # the slow action that it began last has ended
    OVERDUE = auto()  # the deadline of its phase has passed

    # Notices that have reached it
    STOP = auto()
    WRITTEN = auto()
    RESCUED = auto()
    END = auto()
    OVER = auto()

    # Roles
    LEADS_NODE = auto()
    REPORTS = auto()
    RESCUES = auto()
    RESCUE_PLANNED = auto()
    REPORTER_HERE = auto()  # the reporter is a living rank of this node

    # The others
    PEER_DEAD = auto()
    REPORTER_LOST = auto()  # dead, or beyond a lost store
    RESCUER_LOST = auto()
    NO_STORE = auto()  # it is lost, or there is one node and so no need for it
    ALL_ENDED = auto()  # every rank has raised or returned, so no verdict is to come
    ALL_INFORMED = auto()  # every node has read the end
    ALONE = auto()  # no peer on this node still watches


class Action(Enum):
    """What the machine asks for. A slow action runs on a thread of its own, and ends in ``StopEvent.TASK_DONE``."""

    CLAIM = auto()  # offer this rank's verdict to the job, unless another's is there
    HALT = auto()  # take the first verdict as the job's, and have the ranks of this node start nothing new
    COLLECT_STACKS = auto()
    PRINT = auto()  # the message, unless this node has printed it. The reporter also announces it to the outlets
    WRITE_REPORT = auto()
    POST_WRITTEN = auto()  # also by a rank that stands in for a lost reporter: the rescuer is to wait no longer
    SAVE_CHECKPOINT = auto()
    POST_RESCUED = auto()
    FINISH_REPORT = auto()  # see that it is on disk, with the rescue's outcome, and that the outlets are done
    POST_END = auto()
    PRINT_ENDING = auto()
    KILL_SILENT = auto()  # the ranks of this node that can neither raise nor exit by themselves
    POST_OVER = auto()
    ARM_TIMER = auto()  # that ends the process, and needs no interpreter to do so
    EXIT = auto()  # at once, with status 1


SLOW_ACTIONS = (Action.COLLECT_STACKS, Action.WRITE_REPORT, Action.SAVE_CHECKPOINT, Action.FINISH_REPORT)
