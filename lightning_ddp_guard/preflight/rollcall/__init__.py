"""The roll call: the ranks meet on the master's port before the backend does, where every wait can be explained.

Every process is a ``participant``. Rank 0 is also the ``coordinator``: it waits until all have checked in to the
rendezvous, and then sends each of them orders: listen, probe, and at last go or stop. After "go", ``process_group``
watches over ``init_process_group``. A fault at any point becomes one of the ``verdicts``, and ``shutdown`` ends the job
with it.
"""
