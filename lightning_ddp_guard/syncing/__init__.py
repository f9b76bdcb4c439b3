"""Logged values and torchmetrics states, synced between the ranks by name.

Lightning and torchmetrics sync by position: each value is a collective of its own, and every rank must make the same
ones in the same order. Here each rank sends all that it has in one ``exchange``, and every rank then does the same
arithmetic on what arrived. So the ranks may log different names, and a rank may have had no data at all.

``logged_values`` and ``metrics`` do the exchanging. ``columns``, ``reduction``, ``metric_states`` and ``rules`` are
pure functions of what was exchanged. The package serves evaluation and training alike.
``uses`` and ``code_scan`` read the user's bytecode, from which ``metric_rules`` judges a metric's ``compute``.
"""
