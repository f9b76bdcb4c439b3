"""``resume=True``: a restarted job finds its last sound checkpoint, and goes on as if it had never stopped.

``resumer`` ties the parts to one ``fit``.

Which checkpoint
    ``job`` says what makes two runs the same job, and ``index`` lists that job's checkpoints. ``launches`` leads a
    restart to the index, ``lease`` marks a living run, and ``ending`` removes a finished one. ``files`` looks whether
    a checkpoint is whole, ``choice`` picks one, and ``finding`` has the ranks do so together.
Where in it
    ``points`` notes each place from which training could go on, with the state of the ``loaders`` and the epoch's
    ``totals``. ``saving`` adds that to a checkpoint as ``saved`` lays it out, and ``restoring`` returns there.
    ``rows`` and ``stock_callbacks`` carry over what Lightning's loggers and callbacks would forget.
When the guard saves
    ``writer`` writes a checkpoint of the guard's own: for a ``rescue`` after a fault, at a ``preemption``, and when
    training ends. ``blocked_shards`` is for a sharded model whose collectives are blocked.
"""
