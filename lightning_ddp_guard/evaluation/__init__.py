"""Make an evaluation give the number that one process gives, or find out why it cannot.

A *pass* is one run of the evaluation loop over its loaders. During a Trainer call, ``passes`` follows each pass and
``epochs`` the end of each training epoch. They draw on ``data`` to audit the batches, and on ``syncing`` for the logged
values. ``repeats`` takes the sampler's padding out of a step that has left none of the ``traces``, and ``shares`` out
of what ``gather_all`` joins. ``settings``, ``texts`` and ``predictions`` each look for one fault.
"""
