"""Does the script score one rank's share of the data as if it were the whole?

A script that keeps its outputs and scores them by itself gives the ranks nothing to compare, so its source is read.
``flow`` follows the batches from the steps to where they are logged, printed or saved. ``values`` and ``operations``
say what it knows of each expression. ``script`` runs it over the hooks, and ``rules`` joins what it found with what the
ranks really logged. None of the user's code is run, and what cannot be followed gives no finding.
"""
