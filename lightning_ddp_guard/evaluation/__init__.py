"""Make an evaluation give the number that one process gives, or find out why it cannot.

A *pass* is one run of the evaluation loop over its loaders. During a Trainer call, ``passes`` follows each pass and
``epochs`` the end of each training epoch. They draw on ``data`` to audit the batches, on ``padding`` to withhold the
samples that a sampler repeats, on ``scoring`` for what the script computes by itself, and on the ``syncing`` package
for the logged values. What they find goes to the ``reporter``.
"""
