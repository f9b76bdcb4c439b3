"""Logged values and torchmetrics states, synced between the ranks by name.

Lightning and torchmetrics sync by position: each value is a collective of its own, and every rank must make the same
ones in the same order. Here each rank sends all that it has in one ``exchange``, and every rank then does the same
arithmetic, ``reduce_ranks``, on what arrived. So the ranks may log different names, and a rank may have had no data.

``logged_values`` follows a value from ``self.log`` to its result, and ``columns`` is the form in which it travels.
``metrics`` does the same for a metric's states. ``rules`` makes the findings on both, and ``replicas`` that on models
which have drifted apart. ``copies`` knows the ranks that count once.
"""
