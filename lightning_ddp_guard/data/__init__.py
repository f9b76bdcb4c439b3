"""The loaders of both kinds of loop: what they are, their padding, and the audits of what the ranks read.

``evaluation_audit`` and ``training_audit`` gather the evidence, each at its own moments. Both describe a loader with
``loaders``, compare the ranks' datasets with ``datasets``, seek repeated data with ``checksums``, and get their
findings from ``rules``.
"""
