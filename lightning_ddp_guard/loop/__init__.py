"""The one owner of Lightning's loops.

Lightning's hooks are too few for the guard: a rank without batches runs none of them, none runs after an error, and
none can stand in for a step. So this package wraps methods of the loops, each once, and everybody else subscribes::

    with Scope(trainer) as scope:
        scope.subscribe(checker)        # a Subscriber, which overrides the events that it wants
        scope.position.batches_begun    # the one record of the place in the loop

``events`` lists the events and their order, ``dispatch`` sends them, and ``tracker`` tells the guard the position.
"""

from lightning_ddp_guard.loop.dispatch import Scope
from lightning_ddp_guard.loop.events import Instead, Order, Proceed, Span, Subscriber, points_of
from lightning_ddp_guard.loop.position import LoopPosition

__all__ = ["Instead", "LoopPosition", "Order", "Proceed", "Scope", "Span", "Subscriber", "points_of"]
